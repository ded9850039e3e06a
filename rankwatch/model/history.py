"""Histories of memory, which stay small because their samples thin out with age."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from rankwatch.model.process import SECOND

RECENT = 60 * SECOND
# Thinning takes a pass over the history, so it is done once in so many samples.
_THIN_EVERY = 32


class RankSample(NamedTuple):
    time: int
    anon: int
    file: int
    shmem: int
    swap: int
    workers: int | None

    @property
    def held(self) -> int:
        """Without file pages, which the kernel can drop."""
        return self.anon + self.shmem + self.swap + (self.workers or 0)


class CgroupSample(NamedTuple):
    time: int
    held: int
    usage: int
    page_cache: int
    dirty: int | None
    pressure: float | None
    peak: int | None


class HostSample(NamedTuple):
    time: int
    held: int
    available: int
    page_cache: int
    swap: int


Sample = TypeVar("Sample", RankSample, CgroupSample, HostSample)


def extend(history: list[Sample], sample: Sample) -> None:
    """At most about 500 samples, however long the run and however fast the sampling."""
    if history and sample.time <= history[-1].time:
        return
    history.append(sample)
    if len(history) % _THIN_EVERY == 0:
        history[:] = thinned(history, detail=60)


def thinned(history: Sequence[Sample], detail: int) -> list[Sample]:
    """Neighbours end up about age/detail apart in the last minute, and five times that before.

    No gap grows beyond about 2/detail of the whole run.
    """
    if len(history) <= detail:
        return list(history)
    end = history[-1].time
    widest = (end - history[0].time) // detail
    kept = [history[0]]
    for sample in history[1:]:
        age = end - sample.time
        gap = age // detail if age <= RECENT else 5 * age // detail
        if sample.time - kept[-1].time >= min(gap, widest):
            kept.append(sample)
    return kept


def excerpt(history: Sequence[Sample], count: int) -> list[Sample]:
    """At most `count` samples: half spread over the whole run, half over its last minute."""
    if len(history) <= count:
        return list(history)
    first, last = history[0].time, history[-1].time
    split = max(last - RECENT, (first + last) // 2)
    half = count // 2
    wanted = [first + (split - first) * step // half for step in range(half)]
    wanted += [split + (last - split) * step // (half - 1) for step in range(half)]
    times = [sample.time for sample in history]
    return [history[index] for index in sorted({bisect_left(times, time) for time in wanted})]
