"""Decides at each fork and exec what a process is: launcher, rank, wrapper or worker."""

from rankwatch.model.events import Executed, Forked, GroupFormed
from rankwatch.model.evidence import JobEvidence, Member, RankValues, Seat, SeatRecord
from rankwatch.model.process import SLURM_STEP_DAEMON, Process, ProcessKey
from rankwatch.tracking import late_ranks, steps
from rankwatch.tracking.discovery import add_candidate, starts_other_work
from rankwatch.tracking.grouping import Grouping, attempt_for, completes
from rankwatch.tracking.launchers import (
    JOB_OF_ONE,
    SLURM_JOB,
    first_rank_launches,
    frameworks,
    rank_values,
    supervises,
)
from rankwatch.tracking.registry import Command, Registry
from rankwatch.tracking.requests import Inspect, Place, ProbeGroups, Recall, Save, Unwatch, Watch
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
        self._withdraw(root.key)
        inherited = self._registry.seated(relay)
        if inherited and not inherited[0].discovered:
            job, wrapper = inherited
            wrapper.process.program = "rankwatch"
            if root.key not in job.members:
                self._registry.add(job, Member(root, "worker", wrapper.seat))
        else:
            if forked := self._registry.seated(root.key):
                self._unseat(*forked)
            job = self._registry.found_job(None, root, root.uid)
            self._add_rank(job, Member(root, "rank", Seat(JOB_OF_ONE, 0, root.key), arguments))
        command.jobs.append(job)

    def forked(self, event: Forked) -> None:
        if self._registry.memberships(event.process.key):
            return
        if parent := self._registry.seated(event.parent):
            job, member = parent
            worker = Member(event.process, "worker", member.seat, member.command, member.key)
            self._registry.add(job, worker, already_watched=True)
            if "torch" in job.frameworks and late_ranks.may_form_unnamed_group(job, worker):
                self._registry.requests.append(ProbeGroups(worker.key))
            return
        # A process that has forked one set of ranks can fork another.
        for job, member in self._registry.memberships(event.parent):
            if job.launcher == "spawn" and not self._registry.memberships(event.process.key):
                child = Member(event.process, "rank", None, member.command, member.key)
                add_candidate(self._registry, child, [member.process])
                self._registry.requests.append(ProbeGroups(child.key))

    def noticed(self, process: Process) -> None:
        if not self._registry.memberships(process.key):
            add_candidate(self._registry, Member(process, "rank"), [])

    def executed(self, event: Executed) -> None:
        key = event.process.key
        if any(not member.alive for _, member in self._registry.memberships(key)):
            return  # an adoption scan that was overtaken by the exit
        self._withdraw(key)
        memberships = self._registry.memberships(key)
        for job, member in memberships:
            member.process, member.command = event.process, event.command
            self._registry.requests.append(Inspect(job, member))

        parent = event.ancestors[0].key if event.ancestors else None
        own = self._registry.seated(key)
        inherited = own or (self._registry.seated(parent) if parent else None)
        newcomer = Member(event.process, "worker", None, event.command, parent)
        seat = inherited[1].seat if inherited else None
        found = rank_values(event.variables)
        if values := next((each for each in found if not _was_inherited(each, seat)), None):
            if own or not memberships:
                self._seat_by_variables(event, newcomer, values, found)
            return
        is_holder = own and own[1].role == "rank"
        if inherited and inherited[0].discovered and not is_holder and starts_other_work(newcomer):
            if own:
                self._registry.remove(*own)
            inherited, memberships = None, self._registry.memberships(key)
        if not inherited:
            if event.process.is_interpreter and not memberships:
                add_candidate(self._registry, newcomer, event.ancestors)
                for job, _ in self._registry.memberships(key):
                    job.slurm_job = event.variables.get(SLURM_JOB)
            self._unwatch_needless_parent(event)
            return
        job, member = inherited
        if not own:
            if memberships:
                return
            member = newcomer.replace(seat=seat)
            self._registry.add(job, member)
        _note_variables(job, event.variables)
        if member.role == "rank":
            self._rank_changed(job, member)
        elif event.process.is_interpreter and (
            member.role == "wrapper" or self._is_started_by_wrapper(job, event.ancestors)
        ):
            member.is_step = True
            self.hand_over(job, steps.after_exec(job, member))

    def group_formed(self, event: GroupFormed) -> None:
        """Only a process's first group counts, which is the world."""
        known = self._registry.seated(event.key) or self._registry.candidacy(event.key)
        if not known or not 0 <= event.rank < event.size or event.size == 1:
            return
        job, member = known
        if not member.alive or not late_ranks.may_form_unnamed_group(job, member):
            return
        values = late_ranks.values_from_group(self._registry, job, member, event)
        member.joined_group = True
        if not values:
            return
        together = late_ranks.spawned_together(job, member, values)
        self._seat_late(job, member, values.replace(local_rank=values.rank if together else None))
        for number, sibling in enumerate(together):
            known = self._registry.seated(sibling.key) or self._registry.candidacy(sibling.key)
            if known and sibling is not member:
                self._seat_late(*known, values.replace(rank=number, local_rank=number))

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
        if job.ended:  # it is no longer left behind
            self._registry.requests.append(Save(job))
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
            for rank in job.with_role("rank") if job.discovered else ():
                if rank.alive:
                    self._registry.requests += [Watch(rank.key, True), Inspect(job, rank)]
        launcher = job.launcher_member
        if launcher:
            self._withdraw(launcher.key)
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

    def _withdraw(self, key: ProcessKey) -> None:
        if candidacy := self._registry.candidacy(key):
            self._registry.discard(candidacy[0])

    def _seat_by_variables(
        self, event: Executed, rank: Member, values: RankValues, found: list[RankValues]
    ) -> None:
        if first_rank_launches(values.launcher) and values.local_rank and event.ancestors:
            self._seat_launching_rank(event.ancestors, values, event.command)
        job = self._seat(event, rank, values, [each for each in found if each is not values])
        _note_variables(job, event.variables)
        self._unwatch_needless_parent(event)

    def _seat_launching_rank(
        self, lineage: list[Process], child: RankValues, command: list[str]
    ) -> None:
        parent = lineage[0]
        known = self._registry.seated(parent.key) or self._registry.candidacy(parent.key)
        values = child.replace(rank=0, local_rank=0)
        if known and known[0].launcher != child.launcher and parent.is_interpreter:
            self._seat_late(*known, values)
        elif not known and parent.is_interpreter:
            event = Executed(parent, lineage[1:], command, {})
            self._seat(event, Member(parent, "rank", None, command), values, [], late=True)

    def _seat_late(self, old: JobEvidence, member: Member, values: RankValues) -> None:
        """It keeps its workers, and what has been recorded of it."""
        assert member.seat
        ancestors = late_ranks.ancestors_of(self._registry, old, member)
        event = Executed(member.process, ancestors, member.command, {})
        record = old.record_of(member) if member.role == "rank" else SeatRecord()
        outer = [member.seat.values, *member.seat.outer]
        workers = late_ranks.descendants_of(self._registry, old, member)
        for worker in workers:
            self._registry.remove(old, worker)
        self._withdraw(member.key)
        job = self._seat(event, member, values, outer, late=True)
        job.seats[member.key].history = record.history
        job.frameworks = sorted({*job.frameworks, *old.frameworks})
        job.slurm_job = job.slurm_job or old.slurm_job
        for worker in workers:
            self._registry.add(job, worker.replace(seat=job.members[member.key].seat))

    def _seat(
        self,
        event: Executed,
        rank: Member,
        values: RankValues,
        outer: list[RankValues],
        late: bool = False,
    ) -> JobEvidence:
        process = event.process
        candidates = self._grouping.launcher_candidates(event, values)
        command = self._enclosing_command(event)
        if previous := self._registry.seated(process.key):
            self._unseat(*previous)

        above = event.ancestors if first_rank_launches(values.launcher) else candidates
        parent = self._registry.seated(above[0].key) if above else None
        if parent and parent[0].launcher == values.launcher and completes(parent[0], values):
            job = parent[0]  # a rank that also launches
        else:
            job = self._grouping.job_for(process, values, candidates)
        if not job.seats:
            self._note_where_it_started(job, event, values)
            job.tentative &= not late
        job.launcher_owns_job |= supervises(values.launcher)
        if command and self._registry.command_of(job) is None:
            command.jobs.append(job)

        seat = Seat(values, attempt_for(job, values), process.key, outer, late)
        self._add_rank(job, rank.replace(role="rank", seat=seat, is_step=False))
        self.confirm(job)
        return job

    def _note_where_it_started(self, job: JobEvidence, first: Executed, values: RankValues) -> None:
        seated = (self._registry.seated(each.key) for each in first.ancestors)
        hosts = [pair for pair in seated if pair]
        # The launcher's own job of one is about to give way to this.
        launcher = job.launcher_member
        around = [
            outer
            for outer, host in hosts
            if not (launcher and host.key == launcher.key == (host.seat and host.seat.first))
        ]
        job.within = next((outer.id for outer in around or [each for each, _ in hosts]), None)
        job.inside_interpreter = any(
            host.process.is_interpreter and (values.world_size == 1 or not outer.discovered)
            for outer, host in hosts
        )
        nested = any(
            supervises(outer.launcher) and outer.launcher == job.launcher for outer, _ in hosts
        )
        certain = supervises(job.launcher) and not nested
        job.tentative = not certain and first.process.key not in self._registry.commands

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
            if member.role == "rank" and member.process.is_interpreter:
                self._set_workers_free(job, member)

    def _set_workers_free(self, job: JobEvidence, launcher: Member) -> None:
        """Those of a process that spawns ranks may be about to become ranks too."""
        for worker in job.with_role("worker"):
            unattached = worker.alive and not self._registry.memberships(worker.key)
            if unattached and worker.process.is_interpreter:
                add_candidate(self._registry, worker, [launcher.process, *job.ancestors])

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
            needed = parent.key in relays or parent.program == SLURM_STEP_DAEMON
            if not self._registry.memberships(parent.key) and not needed:
                self._registry.requests.append(Unwatch(parent.key))


def _was_inherited(values: RankValues, seat: Seat | None) -> bool:
    """A script may set RANK or the rendezvous variables for itself, so those do not count."""
    if not seat:
        return False
    for known in (seat.values, *seat.outer):
        same_size = known.world_size == values.world_size
        if known.launcher == values.launcher and first_rank_launches(known.launcher):
            return same_size and known.local_rank == values.local_rank
        if known.launcher == values.launcher and known.rank == values.rank:
            return supervises(known.launcher) or same_size
    own = seat.values
    restated = (own.rank, own.world_size) == (values.rank, values.world_size) or (
        first_rank_launches(values.launcher) and own.local_rank == values.local_rank
    )
    return bool(own.launcher) and not supervises(values.launcher) and restated


def _note_variables(job: JobEvidence, variables: dict[str, str]) -> None:
    job.frameworks = sorted(frameworks(variables).union(job.frameworks))
    job.slurm_job = variables.get(SLURM_JOB, job.slurm_job)


def _worth_keeping(worker: Member) -> tuple[bool, bool, int]:
    assert worker.exit
    told = worker.exit.signal or (worker.output and worker.output.traceback)
    return bool(worker.oom_kill), bool(told), worker.exit.time or 0
