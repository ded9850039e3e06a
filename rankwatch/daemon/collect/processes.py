"""Reads a job's processes for their interpreters, their output, their users and what they leave."""

import asyncio
import time
from collections.abc import Collection, Iterable

from rankwatch.daemon.collect.memory import is_dormant
from rankwatch.daemon.threads import SLOW_READ_DEADLINE, Background
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.job_events import (
    Apply,
    FaultNamed,
    LeftoversFound,
    SharedMemorySeen,
    UserNamed,
)
from rankwatch.model.process import Process, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.base import ProcessInspector
from rankwatch.sources.memory.holders import files_made, shared_memory_device
from rankwatch.sources.native_code import name_code

# The loader maps a shared libpython some time after the exec.
_SOON_AND_AGAIN = (0.002, 0.008, 0.03, 0.1, 0.4, 2.0)
# For a program of another name, which is seldom a Python.
_ONCE = (0.5,)
# Most forks only precede an exec.
_TIME_TO_EXECUTE = 0.03
_PROGRESS_INTERVAL = 5.0
_MAX_NEIGHBOURS = 8

_REMEMBERED = 4096


class ProcessCollector:
    """Prepares the probes for each new process, and reads what a dead one has left."""

    def __init__(
        self,
        inspector: ProcessInspector | None,
        background: Background,
        apply: Apply,
        system_calls: bool,
    ) -> None:
        self._system_calls = system_calls
        self.call_probes = inspector.call_probe_kind if inspector and system_calls else None
        self._inspector = inspector
        self._background = background
        self._apply = apply
        self._finding_shared_memory: set[str] = set()  # job ids
        self._progress_read = 0.0
        self._forks: dict[ProcessKey, tuple[Process, ProcessKey | None]] = {}  # with their parents

    def inspect(self, job: JobEvidence, member: Member, embeds_python: bool) -> None:
        """Prepare for a process that runs a new program: find its interpreter and its /dev/shm."""
        is_rank = member.role == "rank" and not job.is_candidate
        if is_rank and not job.shared_memory_device and job.id not in self._finding_shared_memory:
            self._finding_shared_memory.add(job.id)
            self._background.spawn(self._find_shared_memory(job, member.key))
        if not self._inspector or not member.alive:
            return
        self._inspector.follow_system_calls(self._system_calls)
        runs_python = member.process.is_interpreter or embeds_python
        # Also in a tentative job, which may prove itself only by being killed.
        if is_rank or (runs_python and member.is_step):
            self._inspector.give_priority(member.key)
        self._forks.pop(member.key, None)
        if runs_python:
            self._background.spawn(self._find_interpreter(self._inspector, member, _SOON_AND_AGAIN))
        elif is_rank and not member.process.is_wrapper:
            self._background.spawn(self._find_interpreter(self._inspector, member, _ONCE))

    def inspect_fork(self, child: Process, parent: ProcessKey | None = None) -> None:
        """Find a child's interpreter, unless the probes could pass on its parent's."""
        inspector = self._inspector
        if not inspector or not child.is_interpreter or inspector.reads_stacks_of(child.key):
            return
        if not (parent and inspector.inherit_stacks(parent, child.key)):
            if not self._forks:  # one task for many, since a job can fork in a storm
                self._background.spawn(self._inspect_forks(inspector))
            self._forks[child.key] = child, parent

    def give_priority(self, job: JobEvidence, rank: Member) -> None:
        for member in (rank, job.launcher_member):
            if self._inspector and member and member.alive:
                self._inspector.give_priority(member.key)

    def probe_groups(self, uid: int, key: ProcessKey) -> None:
        if self._inspector:
            probe = self._inspector.probe_groups
            self._background.spawn(
                self._background.read(uid, probe, key, deadline=SLOW_READ_DEADLINE)
            )

    def read_output(self, keys: Iterable[ProcessKey]) -> None:
        if self._inspector:
            self._apply(list(filter(None, map(self._inspector.output, keys))))

    def on_tick(self, jobs: Collection[JobEvidence]) -> None:
        if not self._inspector:
            return
        self._inspector.follow_system_calls(self._system_calls and not all(map(is_dormant, jobs)))
        # An evaluation's own bar can push the last training step out of what the probes keep.
        if time.monotonic() - self._progress_read >= _PROGRESS_INTERVAL:
            self._progress_read = time.monotonic()
            for job in [job for job in jobs if not job.tentative]:
                self.read_recent_output(job, for_progress=True)

    def read_recent_output(self, job: JobEvidence, for_progress: bool = False) -> None:
        """Read stuck ranks' errors, and the step of the first rank and (for Megatron) the last."""
        ranks = [rank for rank in job.with_role("rank") if rank.alive and not rank.doomed_at]
        ranks.sort(key=lambda rank: rank.seat.values.rank if rank.seat else 0)
        ends = {rank.key for rank in ranks[:1] + ranks[-1:]}
        steps = [step for step in job.programs if step.alive and step.role != "rank"]
        for rank in (*ranks, *steps[-_MAX_NEIGHBOURS:]) if self._inspector else ():
            reports = for_progress and (rank.key in ends or rank.role != "rank")
            if self._inspector and (event := self._inspector.peek(rank.key, reports)):
                self._apply([event])

    def name_faults(self, job: JobEvidence, member: Member) -> None:
        async def name_each() -> None:
            for trap in [sent.trap for sent in member.signals if sent.trap][-2:]:
                if trap.library:
                    arguments = (trap.library, job.uid or member.process.uid, _living(job))
                    code = await self._background.read(job.uid, name_code, *arguments)
                    self._apply([FaultNamed(job, trap, code)])

        self._background.spawn(name_each(), lookup=True)

    def list_leftovers(self, job: JobEvidence) -> None:
        async def find(device: int) -> None:
            arguments = (job.uid, job.started, device, _living(job))
            if files := await self._background.read(job.uid, files_made, *arguments):
                self._apply([LeftoversFound(job, files)])

        if job.shared_memory_device:
            self._background.spawn(find(job.shared_memory_device), lookup=True)

    async def _inspect_forks(self, inspector: ProcessInspector) -> None:
        await asyncio.sleep(_TIME_TO_EXECUTE)
        while self._forks:
            key, (child, _) = next(iter(self._forks.items()))
            found = proc.stat(key.pid)
            if found and found.key == key and found.only_forked and not found.exited:
                await self._background.read(child.uid, inspector.prepare_stacks, key)
            self._forks.pop(key, None)

    def _pass_on_interpreter(self, inspector: ProcessInspector, parent: ProcessKey) -> None:
        """Give it to the forks that were made before it was found."""
        for key in [key for key, (_, its) in self._forks.items() if its == parent]:
            inspector.inherit_stacks(parent, key)
            del self._forks[key]

    async def _find_interpreter(
        self, inspector: ProcessInspector, member: Member, pauses: tuple[float, ...]
    ) -> None:
        process = member.process
        for pause in pauses:
            await asyncio.sleep(pause)
            if not member.alive or member.process is not process:
                return
            # A read that ran out of time may never have got a thread.
            if await self._background.read(process.uid, inspector.prepare_stacks, member.key):
                self._pass_on_interpreter(inspector, member.key)
                return

    async def _find_shared_memory(self, job: JobEvidence, key: ProcessKey) -> None:
        try:
            if device := await self._background.read(job.uid, shared_memory_device, key.pid):
                self._apply([SharedMemorySeen(job, device)])
        finally:
            self._finding_shared_memory.discard(job.id)


def _living(job: JobEvidence) -> list[int]:
    members = [key.pid for key, member in job.members.items() if member.alive]
    return [*members[:_MAX_NEIGHBOURS], *(ancestor.key.pid for ancestor in job.ancestors[:2])]


class UserNames:
    """Looks up users' names, which can mean a slow directory server."""

    def __init__(self, background: Background, apply: Apply) -> None:
        self._background = background
        self._apply = apply
        self._names: dict[int, asyncio.Future[str]] = {}

    def look_up(self, job: JobEvidence, uid: int) -> None:
        """Report the user's name. The number stands in for it until the directory answers."""
        if uid in job.user_names:
            return
        if uid not in self._names:
            if len(self._names) >= _REMEMBERED:
                del self._names[next(iter(self._names))]
            self._names[uid] = self._background.start(proc.user_name, uid)
        name = self._names[uid]
        self._apply([UserNamed(job, uid, name.result() if name.done() else str(uid))])

        async def report_later() -> None:
            self._apply([UserNamed(job, uid, await name)])

        if not name.done():
            self._background.spawn(report_later(), lookup=True)
