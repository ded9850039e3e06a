"""Measures how close a job is to each memory limit, and warns when it is steadily nearing one."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.history import CgroupSample, HostSample, RankSample
from rankwatch.model.memory import LOADING_RATE
from rankwatch.model.messages import msg, plural
from rankwatch.model.process import SECOND
from rankwatch.model.record import Record
from rankwatch.model.report import MemoryWarning
from rankwatch.model.text import duration, name_cgroup, rank_list, size, timestamp

LOW = 0.25  # of a limit, still free
FASTEST = 0.1
# A short job deserves a history too.
_YOUNG_SAMPLES = 20
_SAMPLES_BEFORE_THE_LIMIT = 20
_SOON = 120  # seconds
_IMMINENT = 30

Samples = Sequence[RankSample] | Sequence[CgroupSample] | Sequence[HostSample]

# Seconds. Growth counts as steady when each third of one of these shows it.
WINDOWS = (7200, 1800, 600, 180, 60, 20, 6)
STEADY = 0.6  # the slowest third's growth against the fastest's
LEVELLING_OFF = 0.85  # each third's growth against the one before
# Until then a ramp is most likely the model being loaded, unless it has nearly filled the limit.
START_UP = 300
NEARLY_FULL = 0.8
FULL = 0.95  # the same, for a ramp as fast as loading is
QUIET_AFTER_A_WARNING = 600 * SECOND
MAX_WARNINGS = 8


class MemoryLimit(Record):
    """A limit that a job is under, with the history of its use."""

    cgroup: str | None  # None for the host
    limit: int
    history: Sequence[CgroupSample] | Sequence[HostSample]

    @property
    def room(self) -> int:
        return max(self.limit - self.history[-1].held, 0)

    @property
    def seconds_left(self) -> float:
        """The time until it is reached, at the fastest growth over the last few samples."""
        latest = self.history[-1]
        rates = [
            (latest.held - earlier.held) / (latest.time - earlier.time) * SECOND
            for earlier in self.history[-4:-1]
        ]
        rate = max(rates, default=0)
        return self.room / rate if rate > 0 else math.inf

    @property
    def is_approaching(self) -> bool:
        return self.seconds_left < _SOON

    @property
    def is_imminent(self) -> bool:
        return self.seconds_left < _IMMINENT

    @property
    def is_low(self) -> bool:
        return self.room < LOW * self.limit


def memory_limits(job: JobEvidence) -> list[MemoryLimit]:
    """Return the host's limit and those of the cgroups above the job's living ranks."""
    found: dict[str | None, MemoryLimit] = {}
    for member in job.with_role("rank"):
        if not member.alive or not (around := member.surroundings):
            continue
        if None not in found:
            found[None] = MemoryLimit(
                None, around.host.total + around.host.swap_total, job.host_history
            )
        for group in around.limits:
            history = job.cgroup_histories.get(group.path)
            if group.path not in found and group.limit and history:
                found[group.path] = MemoryLimit(group.path, group.limit, history)
    return list(found.values())


def sampling_interval(limits: list[MemoryLimit], relaxed: float) -> float:
    interval = relaxed
    for limit in limits:
        if len(limit.history) < _YOUNG_SAMPLES or limit.room < 0.1 * limit.limit:
            interval = min(interval, relaxed / 4)
        elif limit.is_low:
            interval = min(interval, relaxed / 2)
        interval = min(interval, limit.seconds_left / _SAMPLES_BEFORE_THE_LIMIT)
    return max(interval, FASTEST)


def warn(job: JobEvidence, limits: list[MemoryLimit], horizon: float) -> MemoryWarning | None:
    """Add a warning to the job and return it, if there is a new one to give."""
    for limit in sorted(limits, key=lambda limit: limit.room):
        now = limit.history[-1].time + job.node.clock_offset
        if not (trend := _steady_growth(limit, horizon)):
            continue
        if job.warnings and job.warnings[-1].time > timestamp(now - QUIET_AFTER_A_WARNING):
            return None
        warning = _describe(job, limit, *trend, timestamp(now))
        job.warnings = [*job.warnings, warning][-MAX_WARNINGS:]
        return warning
    return None


def _steady_growth(limit: MemoryLimit, horizon: float) -> tuple[int, float] | None:
    """Return the window that shows steady growth, and its rate in bytes a second."""
    history = limit.history
    latest = history[-1]
    age = (latest.time - history[0].time) / SECOND
    nearly_full = latest.held >= NEARLY_FULL * limit.limit
    if age < START_UP and not nearly_full:
        return None
    for window in WINDOWS:
        if window > age:
            continue
        levels = [_level(history, window * (3 - third) / 3) for third in range(4)]
        steps = [later - earlier for earlier, later in pairwise(levels)]
        if all(0 < later < LEVELLING_OFF * earlier for earlier, later in pairwise(steps)):
            return None
        if min(steps) <= 0 or min(steps) < STEADY * max(steps):
            continue
        rate = 3 * sorted(steps)[1] / window
        if age < START_UP and rate >= LOADING_RATE and latest.held < FULL * limit.limit:
            continue
        # A trend is trusted no further ahead than it has lasted.
        if limit.room / rate > min(horizon, window * (2 if nearly_full else 1)):
            continue
        # A level that it has come back from before is a part of its rhythm.
        if latest.held >= max(sample.held for sample in history):
            return window, rate
    return None


def _level(history: Samples, seconds_ago: float, end: int | None = None) -> float:
    time = (end or history[-1].time) - seconds_ago * SECOND
    index = bisect_right(history, time, key=lambda sample: sample.time)
    if index in (0, len(history)):
        return history[min(index, len(history) - 1)].held
    before, after = history[index - 1], history[index]
    return before.held + (after.held - before.held) * (time - before.time) / (
        after.time - before.time
    )


def _describe(
    job: JobEvidence, limit: MemoryLimit, window: int, rate: float, time: str
) -> MemoryWarning:
    end = limit.history[-1].time
    growth = {
        member.seat.values.rank: _level(history, 0) - _level(history, window, end)
        for member in job.with_role("rank")
        if member.seat and member.alive and (history := job.record_of(member).history)
    }
    most = max(growth.values(), default=0)
    growing = [rank for rank, grown in growth.items() if grown >= most / 3]
    total = size(limit.limit)
    if limit.cgroup:
        name = msg(
            "the {size} memory limit of {cgroup}", size=total, cgroup=name_cgroup(limit.cgroup)
        )
    else:
        name = msg("the host's {size} of memory", size=total)
    left = limit.room / rate
    values = {"limit": name, "duration": duration(max(left, 1)), "size": size(rate * 60)}
    if sum(growth.values()) < rate * window / 2:
        growing = []
        summary = msg(
            "At this rate, memory outside the job's ranks fills {limit} in about {duration} "
            "({size} a minute).",
            **values,
        )
    else:
        summary = plural(
            len(growing),
            "At this rate {ranks} reaches {limit} in about {duration} ({size} a minute).",
            "At this rate {ranks} reach {limit} in about {duration} ({size} a minute).",
            ranks=rank_list(growing) if job.launcher else msg("the job"),
            **values,
        )
    rank = growing[0] if len(growing) == 1 else None
    return MemoryWarning(time, summary, rank, limit.limit, limit.cgroup, round(left, 1))
