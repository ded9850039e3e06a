"""Decides at each fork and exec what a process is: launcher, rank, wrapper or worker."""

from rankwatch.model.events import Executed, Forked
from rankwatch.model.evidence import JobEvidence, Member, RankValues, Seat
from rankwatch.model.process import Process, ProcessKey
from rankwatch.tracking.launchers import JOB_OF_ONE, rank_values, supervises
from rankwatch.tracking.registry import Command, Registry
from rankwatch.tracking.requests import Describe, Save, Unwatch

_SERVICE_MANAGERS = ("systemd", "init", "containerd-shim", "conmon", "runc", "crun", "sshd")


class Roles:
    def __init__(self, registry: Registry, top: ProcessKey | None) -> None:
        self._registry = registry
        self._top = top  # nothing above it is looked at

    def begin_command(self, root: Process, relay: ProcessKey, arguments: list[str]) -> None:
        """A command is a job of one until it turns out to be a launcher."""
        command = self._registry.commands[root.key] = Command(root.key, relay)
        if inherited := self._registry.seated(relay):
            job, wrapper = inherited
            wrapper.process.program = "rankwatch"
            if root.key not in job.members:
                self._registry.add(job, Member(root, "worker", wrapper.seat))
        else:
            job = self._registry.found_job(None, root, root.uid)
            self._registry.add(job, Member(root, "rank", Seat(JOB_OF_ONE, 0, root.key), arguments))
        command.jobs.append(job)

    def forked(self, event: Forked) -> None:
        parent = self._registry.seated(event.parent)
        if parent and not self._registry.memberships(event.process.key):
            job, member = parent
            worker = Member(event.process, "worker", member.seat, member.command)
            self._registry.add(job, worker, already_watched=True)

    def executed(self, event: Executed) -> None:
        key = event.process.key
        memberships = self._registry.memberships(key)
        if any(not member.alive for _, member in memberships):
            return  # an adoption scan that was overtaken by the exit
        for _, member in memberships:
            member.process, member.command = event.process, event.command

        own = self._registry.seated(key)
        inherited = own or (
            self._registry.seated(event.ancestors[0].key) if event.ancestors else None
        )
        values = rank_values(event.variables)
        if values and not (inherited and inherited[1].seat and inherited[1].seat.values == values):
            if own or not memberships:
                self._seat_new_rank(event, values)
            return
        if not inherited:
            # The probe watches the parent of whatever has a rank variable, valid or not.
            if event.ancestors and not self._is_needed(event.ancestors[0].key):
                self._registry.requests.append(Unwatch(event.ancestors[0].key))
            return
        job, member = inherited
        if not own:
            if memberships:
                return
            member = Member(event.process, "worker", member.seat, event.command)
            self._registry.add(job, member)
        if member.role != "rank" and event.process.is_interpreter:
            self._offer_rank(job, member, event.ancestors)

    def _offer_rank(self, job: JobEvidence, interpreter: Member, ancestors: list[Process]) -> None:
        """A wrapper yields to the interpreter it starts, and a finished one to the next."""
        if interpreter.role == "worker" and not (ancestors and ancestors[0].is_wrapper):
            return
        holder = next((each for each in job.seated(interpreter.seat) if each.role == "rank"), None)
        if not holder:
            return
        if holder.alive:
            if not holder.process.is_wrapper:
                return
            holder.role = "wrapper"
        else:
            lineage = {interpreter.key, *(each.key for each in ancestors)}
            if not any(each.key in lineage and each.alive for each in job.with_role("wrapper")):
                return
            self._registry.remove(job, holder)
        interpreter.role = "rank"
        self._registry.requests.append(Save(job))

    def _seat_new_rank(self, event: Executed, values: RankValues) -> None:
        process = event.process
        candidates = self._launcher_candidates(event, values)
        command = self._enclosing_command(event)
        if previous := self._registry.seated(process.key):
            self._unseat(*previous)

        parent = self._registry.seated(candidates[0].key) if candidates else None
        if parent and parent[0].launcher == values.launcher and self._has_room(parent[0], values):
            job = parent[0]  # a rank that also launches
        else:
            job = self._job_for(process, values, candidates)
        job.launcher_owns_job |= supervises(values.launcher)
        if command and self._registry.command_of(job) is None:
            command.jobs.append(job)

        seat = Seat(values, _attempt_for(job, values), process.key)
        self._registry.add(job, Member(process, "rank", seat, event.command))
        self._registry.requests.append(Save(job))
        if event.ancestors and not self._is_needed(event.ancestors[0].key):
            self._registry.requests.append(Unwatch(event.ancestors[0].key))

    def _job_for(self, rank: Process, values: RankValues, candidates: list[Process]) -> JobEvidence:
        jobs = [
            job
            for job in self._registry.jobs.values()
            if job.uid == rank.uid and job.launcher == values.launcher and not job.ended
        ]
        for candidate in candidates:
            for job in jobs:
                if candidate.key in job.launcher_candidates and self._has_room(job, values):
                    self._set_launcher(job, candidate)
                    return job
        if not candidates:
            for job in jobs:
                if not job.launcher_candidates and _completes(job, values):
                    return job

        founder = candidates[0] if candidates and supervises(values.launcher) else rank
        job = self._registry.found_job(values.launcher, founder, rank.uid)
        job.launcher_candidates = [each.key for each in candidates]
        if candidates:
            self._set_launcher(job, candidates[0])
        return job

    def _has_room(self, job: JobEvidence, values: RankValues) -> bool:
        return supervises(values.launcher) or _completes(job, values)

    def _launcher_candidates(self, event: Executed, values: RankValues) -> list[Process]:
        """The parent and, since ranks may each be started through a shell, what is above those."""
        candidates: list[Process] = []
        below = event.process
        for ancestor in event.ancestors:
            at_boundary = below.key == self._top or below.key in self._registry.commands
            is_manager = ancestor.program.startswith(_SERVICE_MANAGERS) or (
                ancestor.key.pid == 1 and not ancestor.is_interpreter and not ancestor.is_shell
            )
            if at_boundary or is_manager or not ancestor.key.pid:
                break
            if ancestor.uid != event.process.uid:
                break
            candidates.append(ancestor)
            if supervises(values.launcher) or not ancestor.is_wrapper:
                break
            below = ancestor
        return candidates

    def _set_launcher(self, job: JobEvidence, process: Process) -> None:
        if process.key in job.members:
            return
        if previous := job.launcher_member:
            self._registry.remove(job, previous)
        del job.launcher_candidates[: job.launcher_candidates.index(process.key)]
        job.launcher_owns_job |= process.key in self._registry.commands

        launcher = Member(process, "launcher")
        if known := self._registry.memberships(process.key):
            launcher = known[0][1].replace(role="launcher", seat=None)
            launcher.signals = list(launcher.signals)
        self._registry.add(job, launcher)
        if not launcher.command:
            self._registry.requests.append(Describe(process.key))
        seated = self._registry.seated(process.key)
        # A shell goes on to run other things, so it keeps its seat unless the job is all it does.
        if seated and (not process.is_shell or process.key in self._registry.commands):
            self._unseat(*seated)

    def _unseat(self, job: JobEvidence, member: Member) -> None:
        """What was taken for a rank or a worker belongs to another job."""
        self._registry.remove(job, member)
        if member.role == "rank":
            wrappers = [each for each in job.seated(member.seat) if each.role == "wrapper"]
            if wrappers:
                wrappers[-1].role = "rank"
        if member.role != "worker" and not any(
            each.role == "rank" and (each.alive or job.launcher) for each in job.members.values()
        ):
            self._registry.discard(job)

    def _enclosing_command(self, event: Executed) -> Command | None:
        for process in (event.process, *event.ancestors):
            if command := self._registry.commands.get(process.key):
                return command
            for job, _ in self._registry.memberships(process.key):
                if command := self._registry.command_of(job):
                    return command
        return None

    def _is_needed(self, key: ProcessKey) -> bool:
        relays = (command.relay for command in self._registry.commands.values())
        return bool(self._registry.memberships(key)) or key in relays


def _current_seats(job: JobEvidence) -> list[Seat]:
    attempt = job.attempt
    seats = (member.seat for member in job.with_role("rank"))
    return [seat for seat in seats if seat and seat.attempt == attempt]


def _completes(job: JobEvidence, values: RankValues) -> bool:
    """Whether the job's current attempt still lacks this very rank."""
    return all(
        seat.values.rank != values.rank
        and seat.values.world_size == values.world_size
        and seat.values.restarts == values.restarts
        and seat.values.rendezvous == values.rendezvous
        for seat in _current_seats(job)
    )


def _attempt_for(job: JobEvidence, values: RankValues) -> int:
    # A change of membership restarts the ranks without raising the launcher's own count.
    return max(values.restarts, job.attempt + (not _completes(job, values)))
