"""Moves a process into its slot in a job, and out of the job that it was taken to be in."""

from rankwatch.model.events import Executed
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, RankValues, SlotRecord
from rankwatch.model.process import Process, ProcessKey
from rankwatch.tracking import ranks_without_env
from rankwatch.tracking.clusters import copy_slurm_ids
from rankwatch.tracking.helpers import note_hosted, note_start
from rankwatch.tracking.job_detection import (
    Grouping,
    add_candidate,
    attempt_for,
    completes,
    has_proved_itself,
)
from rankwatch.tracking.launchers import (
    first_rank_launches,
    supervises,
)
from rankwatch.tracking.registry import Command, Registry
from rankwatch.tracking.requests import Adopt, FindEarlierDeaths, Inspect, PlaceRank, Save, Watch

MAX_ATTEMPTS = 10


class RankSlots:
    """Assigns processes to the rank slots of jobs."""

    def __init__(self, registry: Registry, top: ProcessKey | None) -> None:
        self._registry = registry
        self.grouping = Grouping(registry, top)

    def confirm(self, job: JobEvidence, now: int = 0) -> None:
        """Make a tentative job real once it has proved itself; its launcher leaves other jobs."""
        if job.tentative and not has_proved_itself(job, now):
            return
        if job.tentative:
            job.tentative = False
            if not job.discovered:
                note_hosted(self._registry, job)
            self._registry.requests += [PlaceRank(job, rank) for rank in job.with_role("rank")]
            self._registry.requests += [FindEarlierDeaths(job), Save(job)]
            for rank in job.with_role("rank") if job.discovered else ():
                if rank.alive:
                    self._registry.requests += [
                        Watch(rank.key, True),
                        Inspect(job, rank),
                        Adopt(rank.key),
                    ]
        launcher = job.launcher_member
        if launcher:
            self.withdraw(launcher.key)
        in_slot = self._registry.in_slot(launcher.key) if launcher else None
        # A shell goes on to run other things, so it keeps its slot unless the job is all it does.
        if (
            launcher
            and in_slot
            and (not launcher.process.is_shell or launcher.key in self._registry.commands)
        ):
            self.unassign(*in_slot)

    def withdraw(self, key: ProcessKey) -> None:
        if candidate := self._registry.as_candidate(key):
            self._registry.discard(candidate[0])

    def assign(
        self,
        event: Executed,
        rank: Member,
        values: RankValues,
        outer: list[RankValues],
        late: bool = False,
        job: JobEvidence | None = None,
    ) -> JobEvidence:
        """Make it a rank of `job`, or else of the job that its values and ancestors point to."""
        process = event.process
        candidates = self.grouping.launcher_candidates(event, values)
        command = self.enclosing_command(event)
        if previous := self._registry.in_slot(process.key):
            self.unassign(*previous)

        above = event.ancestors if first_rank_launches(values.launcher) else candidates
        parent = self._registry.in_slot(above[0].key) if above else None
        is_alike = parent and (parent[0].uid, parent[0].launcher) == (process.uid, values.launcher)
        if parent and is_alike and completes(parent[0], values):
            job = job or parent[0]  # a rank that also launches
        job = job or self.grouping.job_for(process, values, candidates)
        if not job.seats:
            self._note_where_it_started(job, event, values)
            job.tentative &= not late
            note_start(self._registry, job, event.ancestors)
            note_hosted(self._registry, job)
        job.launcher_owns_job |= supervises(values.launcher)
        if command and self._registry.command_of(job) is None:
            command.add(job)

        slot = RankSlot(values, attempt_for(job, values), process.key, outer, late)
        self.add_rank(job, rank.replace(role="rank", seat=slot, is_step=False))
        self.confirm(job)
        return job

    def assign_late(self, old: JobEvidence, member: Member, values: RankValues) -> None:
        """Make a running process a rank. It keeps its workers, and what was recorded of it."""
        assert member.seat
        ancestors = ranks_without_env.ancestors_of(self._registry, old, member)
        event = Executed(member.process, ancestors, member.command, {})
        record = old.record_of(member) if member.role == "rank" else SlotRecord()
        outer = [member.seat.values, *member.seat.outer]
        workers = ranks_without_env.descendants_of(self._registry, old, member)
        for worker in workers:
            self._registry.remove(old, worker)
        self.withdraw(member.key)
        job = self.assign(event, member, values, outer, late=True)
        job.seats[member.key].history = record.history
        job.frameworks = sorted({*job.frameworks, *old.frameworks})
        copy_slurm_ids(old, job)
        for worker in workers:
            self._registry.add(job, worker.replace(seat=job.members[member.key].seat))

    def assign_launching_rank(
        self, lineage: list[Process], child: RankValues, command: list[str]
    ) -> None:
        """Make rank 0 of the process that has started the other ranks, as in Lightning."""
        parent = lineage[0]
        known = self._registry.in_slot(parent.key) or self._registry.as_candidate(parent.key)
        values = child.replace(rank=0, local_rank=0)
        if known and known[0].launcher != child.launcher and parent.is_interpreter:
            self.assign_late(*known, values)
        elif not known and parent.is_interpreter:
            event = Executed(parent, lineage[1:], command, {})
            self.assign(event, Member(parent, "rank", None, command), values, [], late=True)

    def add_rank(self, job: JobEvidence, rank: Member) -> None:
        assert rank.seat
        self._registry.add(job, rank)
        job.seats[rank.key] = SlotRecord()
        # A job that restarts without end keeps only its latest attempts.
        oldest = rank.seat.attempt - MAX_ATTEMPTS
        for member in [
            member for member in job.members.values() if member.seat and not member.alive
        ]:
            if member.seat and member.seat.attempt <= oldest:
                self._registry.remove(job, member)
                job.seats.pop(member.key, None)
        self.rank_changed(job, rank)

    def rank_changed(self, job: JobEvidence, rank: Member) -> None:
        if job.tentative:
            self.confirm(job)
        else:
            self._registry.requests += [PlaceRank(job, rank), FindEarlierDeaths(job), Save(job)]

    def unassign(self, job: JobEvidence, member: Member) -> None:
        """Remove a process that was taken for a rank or a worker, but belongs to another job."""
        self._registry.remove(job, member)
        if member.role == "rank":
            wrappers = [other for other in job.seated(member.seat) if other.role == "wrapper"]
            if wrappers:
                wrappers[-1].role = "rank"
        if member.role != "worker" and not any(
            other.role == "rank" and (other.alive or job.launcher) for other in job.members.values()
        ):
            self._registry.discard(job)
            self._release_workers(job, member)

    def _note_where_it_started(self, job: JobEvidence, first: Executed, values: RankValues) -> None:
        in_slot = (self._registry.in_slot(ancestor.key) for ancestor in first.ancestors)
        hosts = [pair for pair in in_slot if pair]
        # The launcher's own job of one is about to give way to this.
        launcher = job.launcher_member
        around = [
            outer
            for outer, host in hosts
            if not (launcher and host.key == launcher.key == (host.seat and host.seat.first))
        ]
        job.within = next((outer.id for outer in around or [outer for outer, _ in hosts]), None)
        job.inside_interpreter = any(
            host.process.is_interpreter and (values.world_size == 1 or not outer.discovered)
            for outer, host in hosts
        )
        nested = any(
            supervises(outer.launcher) and outer.launcher == job.launcher for outer, _ in hosts
        )
        certain = supervises(job.launcher) and not nested
        job.tentative = not certain and first.process.key not in self._registry.commands

    def _release_workers(self, job: JobEvidence, launcher: Member) -> None:
        """Make candidates of the workers of a process that starts ranks: ranks or helpers."""
        for worker in job.with_role("worker"):
            unattached = worker.alive and not self._registry.memberships(worker.key)
            if unattached and worker.process.is_interpreter:
                add_candidate(self._registry, worker, [launcher.process, *job.ancestors])

    def enclosing_command(self, event: Executed) -> Command | None:
        for process in (event.process, *event.ancestors):
            if command := self._registry.commands.get(process.key):
                return command
            for job, _ in self._registry.memberships(process.key):
                if command := self._registry.command_of(job):
                    return command
        return None
