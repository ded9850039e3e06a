"""What is recorded of how a job's ranks spend their time, and the figures that follow from it."""

import math
from collections.abc import Mapping, Sequence
from operator import truediv
from typing import NamedTuple, TypeVar

from rankwatch.model.averages import mean, median
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.record import Record
from rankwatch.model.report import Frame

K = TypeVar("K", int, str)

# What a rank's threads are found doing. The first means for its peers, or for its GPU.
WAITING, RUNNING, SLEEPING = "waiting", "running", "sleeping"
STORAGE, NETWORK, PAGING, STOPPED, COLLECTING = "storage", "network", "paging", "stopped", "gc"

# The kinds of profile.
LATE_RANKS, SLOW_GPU, UNEVEN, WHOLE_JOB, THIS_NODE = "ranks", "gpu", "uneven", "whole", "node"
# The least share of the job's time that is reported. Steps always vary a little.
LEAST_LOSS = {LATE_RANKS: 0.1, SLOW_GPU: 0.12, UNEVEN: 0.15, WHOLE_JOB: 0.2}

# Below this, too few rounds show whether the ranks wait at the same moments.
_LEAST_ASLEEP = 0.3


class RankTime(NamedTuple):
    waiting: float  # a share of the interval
    asleep: float  # the part of the interval in which it waited without spinning
    clock: float | None = None  # of its GPU in MHz, while that is busy
    utilization: float | None = None


class Count(NamedTuple):
    """Steps or collectives, and the time from the one before them to the last."""

    number: int = 0
    time: int = 0


class Activity(Record):
    state: str
    phase: str | None = None
    frames: list[Frame] = []  # the user's own, innermost first; else the innermost of all
    is_transfer: bool = False  # it sends or receives, as the stages of a pipeline do


class Rival(Record):
    """A process that ran on a rank's cores."""

    pid: int
    name: str
    share: float  # of a core


class CpuUse(Record):
    """Shares are of the interval."""

    running: float  # its script's threads
    delayed: float  # they were ready to run, and had no core
    runnable: float  # how many of its and its workers' threads wanted a core, on average
    threads: int  # how many of those were busy
    cores: int
    throttled: float = 0.0  # the share of its cgroup's periods in which that was stopped
    cgroup: str | None = None
    quota: float | None = None  # in cores
    read_bytes: int = 0  # from storage, by it and its workers
    swap: int = 0
    rival: Rival | None = None


class Details(Record):
    """What a profile adds to an interval. A sample is an index into `activities`."""

    activities: list[Activity]
    samples: dict[int, list[int]]  # by rank, in the order of time
    workers: list[int]  # of the first of those ranks
    cpu: dict[int, CpuUse]
    throttling: list[str] = []  # of that rank's GPU


class Interval(Record):
    start: int
    end: int
    rounds: int  # each samples every rank once
    ranks: dict[int, RankTime]
    all_asleep: float  # the share of rounds in which every rank waited asleep
    steps: Count = Count()
    calls: Count = Count()
    details: Details | None = None
    is_rough: bool = False  # the memory of a rank could not be read, so its waits are guessed

    @property
    def waits(self) -> dict[int, float]:
        return {rank: each.waiting for rank, each in self.ranks.items()}

    @property
    def has_advanced(self) -> bool:
        return bool(self.steps.number or self.calls.number)

    def step_seconds(self, unit: str | None) -> float | None:
        count = self.steps if unit == "step" else self.calls
        return count.time / count.number / SECOND if count.number and count.time > 0 else None


class Profile(Record):
    """A closer look at a job that may be slow, with the stacks of one rank and of a peer."""

    kind: str
    ranks: list[int]  # the suspects; the first is sampled
    peer: int | None
    since: int
    pid: int | None = None
    unit: str | None = None
    usual: float | None = None  # seconds for a unit, before
    usual_waiting: float | None = None
    is_pipeline: bool = False
    intervals: list[Interval] = []


class PaceRecord(Record):
    """Of one attempt of a job."""

    keys: dict[int, ProcessKey]  # by rank
    history: list[Interval] = []  # older ones are merged
    is_pipeline: bool = False
    node_profile: Profile | None = None  # for a comparison with other nodes

    @property
    def unit(self) -> str | None:
        """What the pace is counted in: printed steps if there are any."""
        if any(each.steps.number for each in self.history):
            return "step"
        return "collective" if any(each.calls.number for each in self.history) else None


class Slowdown(Record):
    """The latest profile that showed the job to be slow."""

    profile: Profile
    until: int | None = None


def merged(intervals: Sequence[Interval]) -> Interval:
    """Return one interval that stands for these, without their details."""
    spans = [each.end - each.start for each in intervals]

    def over_time(values: Sequence[float | None]) -> float | None:
        known = [
            (got * span, span) for got, span in zip(values, spans, strict=True) if got is not None
        ]
        return round(truediv(*map(sum, zip(*known, strict=True))), 3) if known else None

    def of_rank(rank: int) -> RankTime:
        columns = zip(*(each.ranks[rank] for each in intervals), strict=True)
        waiting, asleep, clock, utilization = map(over_time, columns)
        return RankTime(waiting or 0.0, asleep or 0.0, clock, utilization)

    return Interval(
        intervals[0].start,
        intervals[-1].end,
        sum(each.rounds for each in intervals),
        {rank: of_rank(rank) for rank in intervals[0].ranks},
        over_time([each.all_asleep for each in intervals]) or 0.0,
        Count(*map(sum, zip(*(each.steps for each in intervals), strict=True))),
        Count(*map(sum, zip(*(each.calls for each in intervals), strict=True))),
        is_rough=any(each.is_rough for each in intervals),
    )


def halves(intervals: Sequence[Interval]) -> tuple[Interval, Interval]:
    middle = len(intervals) // 2
    return merged(intervals[:middle]), merged(intervals[middle:])


def lowest(values: Mapping[K, float]) -> list[K]:
    """Return those below the widest gap in the lower half, the lowest first."""
    order = sorted(values, key=values.__getitem__)
    gaps = {n: values[order[n]] - values[order[n - 1]] for n in range(1, len(order) // 2 + 1)}
    return order[: max(gaps, key=gaps.__getitem__, default=0)]


def gap(values: Mapping[K, float], low: Sequence[K]) -> float:
    """Return how far these lie below the middle one of the others."""
    own = [values[key] for key in low if key in values]
    others = [value for key, value in values.items() if key not in low]
    return median(others) - mean(own) if own and others else 0.0


def gap_error(interval: Interval, late: Sequence[int]) -> float:
    """Return the standard error of `gap`, were the ranks all alike."""
    share, others = mean(interval.waits.values()), max(len(interval.ranks) - len(late), 1)
    variance = share * (1 - share) * (1 / max(len(late), 1) + 1 / others)
    return math.sqrt(variance / max(interval.rounds, 1))


def clocks(interval: Interval) -> dict[int, float]:
    """Return each busy GPU's clock, as a share of the fastest."""
    known = {rank: each.clock for rank, each in interval.ranks.items() if each.clock}
    return {rank: clock / max(known.values()) for rank, clock in known.items()}


def unevenness(interval: Interval) -> float:
    """Return the share of time in which a rank waits while another still works."""
    asleep = math.prod(
        each.asleep / each.waiting for each in interval.ranks.values() if each.waiting
    )
    if asleep < _LEAST_ASLEEP:
        return 0.0
    return mean(interval.waits.values()) - interval.all_asleep / asleep


def loss(profile: Profile, interval: Interval) -> float:
    """Return the share of the interval that was lost in the way that the profile suspects."""
    if profile.kind == LATE_RANKS:
        return gap(interval.waits, profile.ranks)
    if profile.kind == SLOW_GPU:
        return gap(clocks(interval), profile.ranks)
    if profile.kind == UNEVEN:
        return unevenness(interval)
    now = interval.step_seconds(profile.unit)
    return 1 - profile.usual / now if now and profile.usual else 0.0
