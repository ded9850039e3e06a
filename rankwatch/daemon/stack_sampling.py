"""Samples stacks ahead of a death at which the probes could not read one."""

import time
from collections.abc import Callable, Iterable

from rankwatch.daemon.background import Background
from rankwatch.model.events import Event
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources.base import Insight
from rankwatch.sources.python.py_spy import sample_stacks
from rankwatch.tracking.headroom import Ceiling

# The share of one core that sampling may take.
RELAXED_SHARE = 0.003
LOW_MEMORY_SHARE = 0.03
_LONGEST_PAUSE_ON_LOW_MEMORY = 5.0
_STARTED = SECOND // 2
# py-spy fails now and then on a stack that changes under it, and always where ptrace is denied.
_MAX_FAILURES = 4


class StackSampling:
    def __init__(
        self,
        insight: Insight | None,
        background: Background,
        apply: Callable[[Iterable[Event]], None],
    ) -> None:
        self._insight = insight
        self._background = background
        self._apply = apply
        self._busy = False
        self._finished = self._cost = 0.0
        self._failures: dict[ProcessKey, int] = {}

    def on_beat(self, jobs: list[tuple[JobEvidence, list[Ceiling]]]) -> None:
        if self._busy:
            return
        wanting = [
            (short, rank)
            for job, ceilings in jobs
            if time.time_ns() - job.started > _STARTED
            for short in [any(each.is_low or each.is_approaching for each in ceilings)]
            for rank in job.with_role("rank")
            if rank.alive and rank.process.is_interpreter and self._needs_samples(rank, short)
        ]
        self._failures = {rank.key: self._failures.get(rank.key, 0) for _, rank in wanting}
        wanting = [each for each in wanting if self._failures[each[1].key] < _MAX_FAILURES]
        if not wanting:
            return
        short, rank = max(wanting, key=lambda each: (each[0], _urgency(*each)))
        # A young job changes quickly, and is the likeliest to fail.
        youngest = (time.time_ns() - max(job.started for job, _ in jobs)) / SECOND
        pause = min(self._cost / RELAXED_SHARE, max(youngest / 4, self._cost / LOW_MEMORY_SHARE))
        if short or not rank.sampled_stacks:
            pause = min(self._cost / LOW_MEMORY_SHARE, _LONGEST_PAUSE_ON_LOW_MEMORY)
        if time.monotonic() - self._finished >= pause:
            self._busy = True
            self._background.spawn(self._sample(rank.key))

    def _needs_samples(self, rank: Member, short_of_memory: bool) -> bool:
        """The probes cannot read frames that are in swap."""
        can_swap = rank.surroundings and rank.surroundings.host.swap_total
        readable = self._insight and self._insight.reads_stacks_of(rank.key)
        return not readable or bool(short_of_memory and can_swap)

    async def _sample(self, key: ProcessKey) -> None:
        start = time.monotonic()
        try:
            sampled = await self._background.start(sample_stacks, key)
            self._failures[key] = 0 if sampled else self._failures.get(key, 0) + 1
            self._apply([sampled] if sampled else [])
        finally:
            self._finished = time.monotonic()
            self._busy, self._cost = False, self._finished - start


def _urgency(short_of_memory: bool, rank: Member) -> float:
    """The OOM killer takes the largest."""
    age = time.monotonic_ns() - (rank.sampled_stacks[0].time if rank.sampled_stacks else 0)
    size = rank.memory.anon + rank.memory.swap if rank.memory else 1
    return float(age * size if short_of_memory else age)
