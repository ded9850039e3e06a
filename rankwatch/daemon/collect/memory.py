"""Decides what to measure when: cheap figures on a tick, costly ones within a share of the time."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterable
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

from rankwatch.daemon.threads import SLOW_READ_DEADLINE, Background
from rankwatch.model.events import Event
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.job_events import Apply, MemoryHoldersFound
from rankwatch.model.memory import MemoryHolders
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources.base import ProcessInspector
from rankwatch.sources.memory.holders import find_holders
from rankwatch.sources.memory.sampler import Sampler, mapped_files, measure_workers
from rankwatch.tracking.job_detection import is_own_script
from rankwatch.tracking.memory_warning import MemoryLimit

T = TypeVar("T")
# A uid, and a read of one of that user's processes.
_Read: TypeAlias = tuple[int, Callable[[], Event | None]]

# The share of one core that each kind of costly reading may take.
RELAXED_SHARE = 0.0005
LOW_MEMORY_SHARE = 0.01
# What a rank may take or give back before its mappings are read again.
NOTABLE_CHANGE = 0.1
# A Python that has shown no sign of being a job is looked at seldom, in case it starts to train.
_DORMANT_INTERVAL = 10.0
_SMALL_TOOL_INTERVAL = 5.0
_CANDIDATE_INTERVAL = 1.0
_DORMANT_AFTER = 60 * SECOND
_SMALLEST_WITH_A_FRAMEWORK = 64 << 20
_PROCESSES_AT_FULL_RATE = 250
_MOST_SLOWED = 3


def is_dormant(job: JobEvidence) -> bool:
    return job.is_candidate and time.time_ns() - job.started > _DORMANT_AFTER


def pause_for(jobs: Collection[JobEvidence], interval: float) -> float:
    """Return the seconds until the next tick: more than `interval` while nothing is a job."""
    if all(map(is_dormant, jobs)):
        return _DORMANT_INTERVAL
    if all(is_dormant(job) or _is_small_tool(job) for job in jobs):
        return max(interval, _SMALL_TOOL_INTERVAL)
    return interval


def usual_interval(jobs: Iterable[JobEvidence], configured: float) -> float:
    """Return the seconds between samples while memory is plentiful: more on a crowded node."""
    sampled = sum(
        member.alive and member.role != "worker"
        for job in jobs
        if not job.tentative
        for member in job.members.values()
    )
    return configured * min(max(sampled / _PROCESSES_AT_FULL_RATE, 1), _MOST_SLOWED)


def _is_small_tool(job: JobEvidence) -> bool:
    return job.is_candidate and all(
        member.memory
        and member.memory.rss < _SMALLEST_WITH_A_FRAMEWORK
        and not is_own_script(member.command)
        for member in job.members.values()
    )


def _is_due(job: JobEvidence, member: Member) -> bool:
    if not job.is_candidate or not member.memory or member.doomed_at:
        return member.role != "worker" or member.is_step
    interval = _DORMANT_INTERVAL if is_dormant(job) else _CANDIDATE_INTERVAL
    return time.monotonic_ns() - member.memory.time >= 0.9 * interval * SECOND


class _CpuBudget:
    """Runs one round of a costly reading at a time, and pauses in proportion to its CPU time."""

    def __init__(self, shortest_pause: float) -> None:
        self._shortest_pause = shortest_pause
        self._finished = self._cost = 0.0
        self._is_running = False

    def is_due(self, urgent: bool) -> bool:
        pause = self._cost / (LOW_MEMORY_SHARE if urgent else RELAXED_SHARE)
        rested = time.monotonic() - self._finished >= max(pause, self._shortest_pause)
        return rested and not self._is_running

    def start(self, background: Background, work: Coroutine[Any, Any, None]) -> None:
        self._is_running, self._cost = True, 0.0
        background.spawn(work).add_done_callback(self._finish)

    def charge(self, read: Callable[[], T]) -> T:
        """Call `read`, and add its CPU time to the round's. Blocks."""
        start = time.thread_time()
        try:
            return read()
        finally:
            self._cost += time.thread_time() - start

    def _finish(self, _: object) -> None:
        self._is_running, self._finished = False, time.monotonic()


class MemoryCollector:
    """Measures the memory of jobs, and finds who else holds memory when it is short."""

    def __init__(
        self,
        background: Background,
        apply: Apply,
        read_events: Callable[[], object],
        inspector: ProcessInspector | None = None,
    ) -> None:
        self._list_memory = inspector.memory if inspector else None
        self._background = background
        self._apply = apply
        self._read_events = read_events
        self._sampler = Sampler(self._list_memory)
        self._newcomers: set[ProcessKey] = set()
        self._mappings, self._holders = _CpuBudget(0), _CpuBudget(2)
        # By whether shared pages are counted, which is slow and must not hold up the sizes.
        self._workers = {False: _CpuBudget(0), True: _CpuBudget(0)}
        self._workers_read: dict[bool, dict[ProcessKey, float]] = {False: {}, True: {}}
        self._size_when_mapped: dict[ProcessKey, int] = {}
        self._explaining: set[str] = set()

    def measure_soon(self, key: ProcessKey) -> None:
        """Measure a new process before the next tick, since it can die within its first second."""
        if not self._newcomers:
            self._background.spawn(self._measure_newcomers(), lookup=True)
        self._newcomers.add(key)

    def explain_kill(self, job: JobEvidence) -> None:
        """Measure the survivors and the other holders of memory before they are gone too."""

        async def explain() -> None:
            try:
                await self.measure([job])
                if holders := await self._background.read(job.uid, self._holder_finder(job)):
                    self._apply([MemoryHoldersFound(job, holders, after_kill=True)])
            finally:
                self._explaining.discard(job.id)

        if job.id not in self._explaining:
            self._explaining.add(job.id)
            self._background.spawn(explain(), lookup=True)

    async def measure(self, jobs: Iterable[JobEvidence]) -> set[ProcessKey]:
        """Sample the processes that are due. Return those that could not be read."""
        keys = {
            member.key
            for job in jobs
            for member in job.members.values()
            if member.alive and _is_due(job, member)
        }
        measured = await self._background.sample(self._sampler.sample, list(keys)) or []
        self._apply_readings(measured)
        return keys.difference(event.key for event in measured)

    def measure_details(
        self, jobs: list[tuple[JobEvidence, list[MemoryLimit]]], candidates: list[JobEvidence]
    ) -> None:
        """Start the costly readings that are due, first for the jobs that are short of memory."""
        short = [job for job, limits in jobs if any(limit.is_low for limit in limits)]
        # Growth from a small start shows no limit as low until it is too late.
        hurried = short or [
            job for job, limits in jobs if any(limit.is_approaching for limit in limits)
        ]
        ranks = [
            (job, rank)
            for job in hurried or [job for job, _ in jobs]
            for rank in job.with_role("rank")
            if rank.alive and rank.memory
        ]
        for exactly, budget in self._workers.items():
            if ranks and budget.is_due(bool(hurried)):
                self._measure_workers(ranks, exactly)
        if self._mappings.is_due(bool(hurried)):
            large = [
                member
                for job in candidates
                for member in job.members.values()
                if member.memory and member.memory.rss >= _SMALLEST_WITH_A_FRAMEWORK
            ]
            self._read_mappings([rank for _, rank in ranks] + large)
        if short and self._holders.is_due(urgent=True):
            job = min(short, key=lambda job: job.censuses[-1].time if job.censuses else 0)
            self._holders.start(self._background, self._find_holders(job))

    def _apply_readings(self, events: Iterable[Event]) -> None:
        self._read_events()  # pending exits come first, since readings are by pid
        self._apply(events)

    async def _measure_newcomers(self) -> None:
        keys, self._newcomers = list(self._newcomers), set()
        self._apply_readings(await self._background.sample(self._sampler.sample, keys, True) or [])

    def _measure_workers(self, ranks: list[tuple[JobEvidence, Member]], exactly: bool) -> None:
        """Measure the workers of the ranks whose last such reading is the oldest."""
        earlier = self._workers_read[exactly]
        read = self._workers_read[exactly] = {
            rank.key: earlier.get(rank.key, 0) for _, rank in ranks
        }
        reads: list[_Read] = []
        list_memory = self._list_memory and cache(self._list_memory)  # once for the round
        living = defaultdict(list)
        for job in {job.id: job for job, _ in ranks}.values():
            for worker in job.with_role("worker"):
                if worker.alive and worker.seat:
                    living[worker.seat.first].append(worker.key)
        for job, rank in sorted(ranks, key=lambda pair: read[pair[1].key]):
            record = job.record_of(rank)
            workers = living[rank.seat.first] if rank.seat else []
            read[rank.key] = time.monotonic()
            if exactly:
                is_wanted = bool(workers) and not (record.placement and record.placement.placed)
            else:
                is_wanted = bool(workers or (record.workers and record.workers.count))
            if is_wanted:
                measure = partial(measure_workers, rank.key, workers, exactly, list_memory)
                reads.append((job.uid, measure))
            if len(reads) >= (1 if exactly else 8):
                break
        self._start_reads(self._workers[exactly], reads)

    def _read_mappings(self, ranks: list[Member]) -> None:
        known = {rank.key: self._size_when_mapped.get(rank.key, 0) for rank in ranks}
        sizes = {rank.key: rank.memory.rss for rank in ranks if rank.memory}
        unread = {rank.key for rank in ranks if rank.is_unread}
        changed = [
            key
            for key, size in sizes.items()
            if abs(size - known[key]) > NOTABLE_CHANGE * size and key not in unread
        ]
        changed = sorted(changed, key=lambda key: known[key] - sizes[key])[:4]
        self._size_when_mapped = known | {key: sizes[key] for key in changed}
        uids = {rank.key: rank.process.uid for rank in ranks}
        reads: list[_Read] = [(uids[key], partial(mapped_files, key)) for key in changed]
        self._start_reads(self._mappings, reads)

    def _holder_finder(self, job: JobEvidence) -> Callable[[], MemoryHolders]:
        living = [
            key.pid for key, member in job.members.items() if member.alive and not member.doomed_at
        ]
        around = (member.surroundings for member in job.members.values())
        limited = list(
            {group.path for surroundings in around if surroundings for group in surroundings.limits}
        )

        def find() -> MemoryHolders:
            listed = self._list_memory() if self._list_memory else None
            return find_holders(living, job.uid, limited, self._sampler.cgroups, listed)

        return find

    async def _find_holders(self, job: JobEvidence) -> None:
        find = partial(self._holders.charge, self._holder_finder(job))
        if holders := await self._background.read(job.uid, find, deadline=SLOW_READ_DEADLINE):
            self._apply([MemoryHoldersFound(job, holders, after_kill=False)])

    def _start_reads(self, budget: _CpuBudget, reads: list[_Read]) -> None:
        async def read_each() -> None:
            for uid, read in reads:
                if event := await self._background.read_slowly(uid, partial(budget.charge, read)):
                    self._apply_readings([event])

        if reads:
            budget.start(self._background, read_each())
