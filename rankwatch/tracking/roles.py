"""Decides at each fork and exec what a process is: launcher, rank, wrapper or worker."""

from rankwatch.model.events import Executed, Forked
from rankwatch.model.evidence import JobEvidence, Member, RankValues, Seat, SeatRecord
from rankwatch.model.process import Process, ProcessKey
from rankwatch.tracking import steps
from rankwatch.tracking.grouping import Grouping, attempt_for, completes
from rankwatch.tracking.launchers import JOB_OF_ONE, frameworks, rank_values, supervises
from rankwatch.tracking.registry import Command, Registry
from rankwatch.tracking.requests import Place, Recall, Save, Unwatch
from rankwatch.tracking.standing import has_proved_itself

MAX_ATTEMPTS = 10
MAX_DEAD_WORKERS = 32


class Roles:
    def __init__(self, registry: Registry, top: ProcessKey | None) -> None:
        self._registry = registry
        self._grouping = Grouping(registry, top)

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
            self._add_rank(job, Member(root, "rank", Seat(JOB_OF_ONE, 0, root.key), arguments))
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
        if values and not (inherited and _is_same_rank(inherited[1], values)):
            if own or not memberships:
                self._seat_new_rank(event, values)
            return
        if not inherited:
            self._unwatch_needless_parent(event)
            return
        job, member = inherited
        if not own:
            if memberships:
                return
            member = Member(event.process, "worker", member.seat, event.command)
            self._registry.add(job, member)
        job.frameworks = sorted(frameworks(event.variables).union(job.frameworks))
        if member.role == "rank":
            self._rank_changed(job, member)
        elif event.process.is_interpreter and (
            member.role == "wrapper" or self._is_started_by_wrapper(job, event.ancestors)
        ):
            member.is_step = True
            self.hand_over(job, steps.after_exec(job, member))

    def hand_over(self, job: JobEvidence, successor: Member | None) -> None:
        if not successor or successor.role == "rank":
            return
        holder = next(each for each in job.seated(successor.seat) if each.role == "rank")
        holder.role = "wrapper" if holder.process.is_wrapper else "worker"
        successor.role = "rank"
        if holder.role == "worker" and holder.exit:
            self.keep_or_drop_worker(job, holder)
        self._rank_changed(job, successor)

    def keep_or_drop_worker(self, job: JobEvidence, worker: Member) -> None:
        if not (worker.exit and worker.exit.status):
            self._registry.remove(job, worker)
            return
        family = list(job.seated(worker.seat))
        dead = [each for each in family if each.role == "worker" and not each.alive]
        if len(dead) > MAX_DEAD_WORKERS:
            # Once the rank is dead, what led to its death must not be pushed out.
            rank_lives = any(each.role == "rank" and each.alive for each in family)
            self._registry.remove(job, min(dead, key=_worth_keeping) if rank_lives else worker)
        if worker.exit.signal and worker.key in job.members:
            self._registry.requests.append(Save(job))

    def confirm(self, job: JobEvidence, now: int = 0) -> None:
        """Once it is a real job, its launcher is no longer a rank or worker of another."""
        if job.tentative and not has_proved_itself(job, now):
            return
        if job.tentative:
            job.tentative = False
            self._registry.requests += [Place(job, each) for each in job.with_role("rank")]
            self._registry.requests += [Recall(job), Save(job)]
        launcher = job.launcher_member
        seated = self._registry.seated(launcher.key) if launcher else None
        # A shell goes on to run other things, so it keeps its seat unless the job is all it does.
        if (
            launcher
            and seated
            and (not launcher.process.is_shell or launcher.key in self._registry.commands)
        ):
            self._unseat(*seated)

    def _is_started_by_wrapper(self, job: JobEvidence, ancestors: list[Process]) -> bool:
        """Not by a shell that an interpreter started."""
        inside = [job.members[each.key] for each in ancestors if each.key in job.members]
        seated = [each for each in inside if each.seat]
        return bool(seated) and all(each.process.is_wrapper for each in seated)

    def _seat_new_rank(self, event: Executed, values: RankValues) -> None:
        process = event.process
        candidates = self._grouping.launcher_candidates(event, values)
        command = self._enclosing_command(event)
        if previous := self._registry.seated(process.key):
            self._unseat(*previous)

        parent = self._registry.seated(candidates[0].key) if candidates else None
        if parent and parent[0].launcher == values.launcher and completes(parent[0], values):
            job = parent[0]  # a rank that also launches
        else:
            job = self._grouping.job_for(process, values, candidates)
        if not job.seats:
            self._note_where_it_started(job, event)
        job.launcher_owns_job |= supervises(values.launcher)
        if command and self._registry.command_of(job) is None:
            command.jobs.append(job)

        seat = Seat(values, attempt_for(job, values), process.key)
        self._add_rank(job, Member(process, "rank", seat, event.command))
        job.frameworks = sorted(frameworks(event.variables).union(job.frameworks))
        self.confirm(job)
        self._unwatch_needless_parent(event)

    def _note_where_it_started(self, job: JobEvidence, first_rank: Executed) -> None:
        seated = (self._registry.seated(each.key) for each in first_rank.ancestors)
        hosts = [pair for pair in seated if pair]
        job.within = hosts[0][0].id if hosts else None
        job.inside_interpreter = any(host.process.is_interpreter for _, host in hosts)
        nested = any(supervises(outer.launcher) for outer, _ in hosts)
        certain = supervises(job.launcher) and not nested
        job.tentative = not certain and first_rank.process.key not in self._registry.commands

    def _add_rank(self, job: JobEvidence, rank: Member) -> None:
        assert rank.seat
        self._registry.add(job, rank)
        job.seats[rank.key] = SeatRecord()
        # A job that restarts without end keeps only its latest attempts.
        oldest = rank.seat.attempt - MAX_ATTEMPTS
        for member in [each for each in job.members.values() if each.seat and not each.alive]:
            if member.seat and member.seat.attempt <= oldest:
                self._registry.remove(job, member)
                job.seats.pop(member.key, None)
        self._rank_changed(job, rank)

    def _rank_changed(self, job: JobEvidence, rank: Member) -> None:
        if job.tentative:
            self.confirm(job)
        else:
            self._registry.requests += [Place(job, rank), Recall(job), Save(job)]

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

    def _unwatch_needless_parent(self, event: Executed) -> None:
        """The probe watches the parent of whatever has a rank variable, valid or not."""
        relays = {command.relay for command in self._registry.commands.values()}
        for parent in event.ancestors[:1]:
            if not self._registry.memberships(parent.key) and parent.key not in relays:
                self._registry.requests.append(Unwatch(parent.key))


def _is_same_rank(member: Member, values: RankValues) -> bool:
    """A script may change the rendezvous variables for itself, so they do not count."""
    own = member.seat and member.seat.values
    if not own or (own.launcher, own.rank) != (values.launcher, values.rank):
        return False
    return supervises(own.launcher) or own.world_size == values.world_size


def _worth_keeping(worker: Member) -> tuple[bool, bool, int]:
    assert worker.exit
    return bool(worker.oom_kill), bool(worker.exit.signal), worker.exit.time or 0
