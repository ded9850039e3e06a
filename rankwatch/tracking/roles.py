"""Decides at each fork and exec what a process is: launcher, rank, wrapper or worker."""

import time

from rankwatch.model.events import Executed, Forked, GroupFormed
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, RankValues
from rankwatch.model.lookup import REGISTERED
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.text import is_multiprocessing, is_notebook_kernel, script_of
from rankwatch.tracking import ranks_without_env, wrappers
from rankwatch.tracking.clusters import note_slurm_variables
from rankwatch.tracking.job_detection import add_candidate, starts_other_work
from rankwatch.tracking.launchers import (
    JOB_OF_ONE,
    first_rank_launches,
    frameworks,
    rank_values,
    supervises,
)
from rankwatch.tracking.rank_slots import RankSlots
from rankwatch.tracking.registry import Command, Registry
from rankwatch.tracking.requests import Inspect, InspectFork, ProbeGroups, Save, Unwatch

MAX_DEAD_WORKERS = 32
MAX_OUTER_VALUES = 16


class Roles:
    """Gives each new process its role in a job."""

    def __init__(self, registry: Registry, top: ProcessKey | None) -> None:
        self._registry = registry
        self.slots = RankSlots(registry, top)

    def begin_command(self, root: Process, relay: ProcessKey, arguments: list[str]) -> None:
        """Track the command of a `run`: a job of one until it turns out to be a launcher."""
        command = self._registry.commands[root.key] = Command(root.key, relay, root)
        self.slots.withdraw(root.key)
        inherited = self._registry.in_slot(relay)
        if inherited and not inherited[0].discovered and inherited[0].uid == root.uid:
            job, wrapper = inherited
            wrapper.process.program = "rankwatch"
            if root.key not in job.members:
                self._registry.add(job, Member(root, "worker", wrapper.seat))
        else:
            if forked := self._registry.in_slot(root.key):
                self.slots.unassign(*forked)
            job = self._registry.create_job(None, root, root.uid)
            self.slots.add_rank(
                job, Member(root, "rank", RankSlot(JOB_OF_ONE, 0, root.key), arguments)
            )
        command.add(job)

    def forked(self, event: Forked) -> None:
        """Make the child a worker of its parent's slot, or a candidate for a spawned rank."""
        if self._registry.memberships(event.process.key):
            return
        for job, _ in self._registry.memberships(event.parent):
            event.process.container = job.container
        if parent := self._registry.in_slot(event.parent):
            job, member = parent
            worker = Member(event.process, "worker", member.seat, member.command, member.key)
            self._registry.add(job, worker, already_watched=True)
            self._registry.requests.append(InspectFork(event.process, member.key))
            if "torch" in job.frameworks and ranks_without_env.may_form_unnamed_group(job, worker):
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
        """Decide again what a process is, now that it runs a new program."""
        key = event.process.key
        if any(not member.alive for _, member in self._registry.memberships(key)):
            return  # an adoption scan that was overtaken by the exit
        if event.only_forked and key in self._registry.commands:
            return  # still a copy of `run`, whose name would stay if the exec were missed
        self.slots.withdraw(key)
        memberships = self._registry.memberships(key)
        # Reading /proc gives this event for a process that has only forked, too.
        relative = self._registry.in_slot(event.ancestors[0].key) if event.ancestors else None
        is_fork = relative and relative[1].command == event.command
        for job, member in memberships:
            member.process, member.command = event.process, event.command
            self._registry.requests.append(Inspect(job, member))

        parent = event.ancestors[0].key if event.ancestors else None
        own = self._registry.in_slot(key)
        inherited = own or relative
        newcomer = Member(event.process, "worker", None, event.command, parent)
        slot = inherited[1].seat if inherited else None
        found = rank_values(event)
        if slot and slot.values.launcher == REGISTERED and slot.first == key:
            # Its launcher's word counts, also for the workers that inherit these variables.
            slot.outer += [values for values in found if values not in slot.outer]
            del slot.outer[:-MAX_OUTER_VALUES]
        if values := next((values for values in found if not _was_inherited(values, slot)), None):
            if own or not memberships:
                self._assign_by_variables(event, newcomer, values, found)
            return
        is_rank = own and own[1].role == "rank"
        is_kernel = is_notebook_kernel(event.command)
        command = self.slots.enclosing_command(event) if is_kernel else None
        if (
            inherited
            and not (is_rank or is_fork)
            and (is_kernel or (inherited[0].discovered and starts_other_work(newcomer)))
        ):
            if own:
                self._registry.remove(*own)
            inherited, memberships = None, self._registry.memberships(key)
        if not inherited:
            if event.process.is_interpreter and not memberships:
                add_candidate(self._registry, newcomer, event.ancestors)
                for job, _ in self._registry.memberships(key):
                    note_slurm_variables(job, event.variables)
                    if command:
                        command.add(job)
            self._unwatch_needless_parent(event)
            return
        job, member = inherited
        if not own:
            if memberships:
                return
            member = newcomer.replace(seat=slot)
            self._registry.add(job, member)
        _note_variables(job, event.variables)
        if relative and event.process.is_interpreter and not is_fork:
            relative[1].last_child_at = job.started_at(member)
        if member.role == "rank":
            self.slots.rank_changed(job, member)
        elif event.process.is_interpreter and (
            member.role == "wrapper" or (not is_fork and self._is_started_by_wrapper(job, event))
        ):
            member.is_step = True
            member.executed_at = time.monotonic_ns() if member.role == "wrapper" else None
            self.hand_over(job, wrappers.after_exec(job, member))

    def group_formed(self, event: GroupFormed) -> None:
        """Number a rank by its process group. Only the first counts, which is the world."""
        known = self._registry.in_slot(event.key) or self._registry.as_candidate(event.key)
        if not known or not 0 <= event.rank < event.size or event.size == 1:
            return
        job, member = known
        if not member.alive or not ranks_without_env.may_form_unnamed_group(job, member):
            return
        values = ranks_without_env.values_from_group(self._registry, job, member, event)
        member.joined_group = True
        if not values:
            return
        together = ranks_without_env.spawned_together(job, member, values)
        self.slots.assign_late(
            job, member, values.replace(local_rank=values.rank if together else None)
        )
        for number, sibling in enumerate(together):
            known = self._registry.in_slot(sibling.key) or self._registry.as_candidate(sibling.key)
            if known and sibling is not member:
                self.slots.assign_late(*known, values.replace(rank=number, local_rank=number))

    def hand_over(self, job: JobEvidence, successor: Member | None) -> None:
        if not successor or successor.role == "rank":
            return
        previous = next(member for member in job.seated(successor.seat) if member.role == "rank")
        is_above = job.descends(successor, previous)
        previous.role = "wrapper" if previous.process.is_wrapper or is_above else "worker"
        successor.role = "rank"
        if previous.role == "worker" and previous.exit:
            self.keep_or_drop_worker(job, previous)
        self.slots.rank_changed(job, successor)

    def keep_or_drop_worker(self, job: JobEvidence, worker: Member) -> None:
        """Keep a dead worker only if it failed or was a step, and only so many for each rank."""
        if job.ended:  # it is no longer left behind
            self._registry.requests.append(Save(job))
        if not worker.exit or not (worker.exit.status or worker.is_step):
            self._registry.remove(job, worker)
            return
        family = list(job.seated(worker.seat))
        dead = [member for member in family if member.role == "worker" and not member.alive]
        if len(dead) > MAX_DEAD_WORKERS:
            # Once the rank is dead, what led to its death must not be pushed out.
            rank_lives = any(member.role == "rank" and member.alive for member in family)
            self._registry.remove(job, min(dead, key=_worth_keeping) if rank_lives else worker)
        has_failed = worker.exit.signal or (worker.is_step and worker.exit.status != 0)
        if has_failed and worker.key in job.members:
            self._registry.requests.append(Save(job))

    def _is_started_by_wrapper(self, job: JobEvidence, event: Executed) -> bool:
        """Whether only wrappers are above it. A Python may be one, unless it has begun to train."""
        inside = [job.members[above.key] for above in event.ancestors if above.key in job.members]
        in_slot = [member for member in inside if member.seat]
        is_a_program = script_of(event.command) and not is_multiprocessing(event.command)
        python_may_wrap = is_a_program and not job.frameworks and not job.launcher
        return bool(in_slot) and all(
            member.process.is_wrapper or (python_may_wrap and not member.progress)
            for member in in_slot
        )

    def _assign_by_variables(
        self, event: Executed, rank: Member, values: RankValues, found: list[RankValues]
    ) -> None:
        for parent in event.ancestors[:1]:  # it may be rank 0, whose cgroup the probes do not give
            parent.container = parent.container or event.process.container
        # Variables that a process sets for itself say nothing of another user's.
        has_own_parent = any(ancestor.uid == event.process.uid for ancestor in event.ancestors[:1])
        if first_rank_launches(values.launcher) and values.local_rank and has_own_parent:
            self.slots.assign_launching_rank(event.ancestors, values, event.command)
        job = self.slots.assign(
            event, rank, values, [candidate for candidate in found if candidate is not values]
        )
        _note_variables(job, event.variables)
        self._unwatch_needless_parent(event)

    def _unwatch_needless_parent(self, event: Executed) -> None:
        """Unwatch a parent that the probe watches only because its child had a rank variable."""
        relays = {command.relay for command in self._registry.commands.values()}
        for parent in event.ancestors[:1]:
            needed = parent.key in relays or parent.is_slurm
            if not self._registry.memberships(parent.key) and not needed:
                self._registry.requests.append(Unwatch(parent.key))


def _was_inherited(values: RankValues, slot: RankSlot | None) -> bool:
    """Whether the values are the slot's own. A script may set RANK or MASTER_ADDR for itself."""
    if not slot:
        return False
    if slot.values.launcher == REGISTERED and values in slot.outer:
        return True
    for known in (slot.values, *slot.outer):
        same_size = known.world_size == values.world_size
        if known.launcher == values.launcher and first_rank_launches(known.launcher):
            return same_size and known.local_rank == values.local_rank
        if known.launcher == values.launcher and known.rank == values.rank:
            return supervises(known.launcher) or same_size
    own = slot.values
    restated = (own.rank, own.world_size) == (values.rank, values.world_size) or (
        first_rank_launches(values.launcher) and own.local_rank == values.local_rank
    )
    return bool(own.launcher) and not supervises(values.launcher) and restated


def _note_variables(job: JobEvidence, variables: dict[str, str]) -> None:
    job.frameworks = sorted(frameworks(variables).union(job.frameworks))
    note_slurm_variables(job, variables)


def _worth_keeping(worker: Member) -> tuple[bool, bool, int]:
    assert worker.exit
    told = worker.exit.signal or worker.progress or (worker.output and worker.output.traceback)
    return bool(worker.oom_kill), bool(told), worker.exit.time or 0
