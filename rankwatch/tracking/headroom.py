"""How close a job is to each of its memory limits, and so how often it is worth sampling."""

import math
from collections.abc import Sequence

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.history import CgroupSample, HostSample
from rankwatch.model.process import SECOND
from rankwatch.model.record import Record

LOW = 0.25  # of a limit, still free
FASTEST = 0.1
# A short job deserves a history too.
_YOUNG_SAMPLES = 20
_SAMPLES_BEFORE_THE_LIMIT = 20
_SOON = 120  # seconds
_IMMINENT = 30


class Ceiling(Record):
    cgroup: str | None  # None for the host
    limit: int
    history: Sequence[CgroupSample] | Sequence[HostSample]

    @property
    def room(self) -> int:
        return max(self.limit - self.history[-1].held, 0)

    @property
    def seconds_left(self) -> float:
        """At the fastest growth over the last few samples."""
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


def ceilings(job: JobEvidence) -> list[Ceiling]:
    found: dict[str | None, Ceiling] = {}
    for member in job.with_role("rank"):
        if not member.alive or not (around := member.surroundings):
            continue
        if None not in found:
            found[None] = Ceiling(
                None, around.host.total + around.host.swap_total, job.host_history
            )
        for group in around.limits:
            history = job.cgroup_histories.get(group.path)
            if group.path not in found and group.limit and history:
                found[group.path] = Ceiling(group.path, group.limit, history)
    return list(found.values())


def sampling_interval(job_ceilings: list[Ceiling], relaxed: float) -> float:
    interval = relaxed
    for ceiling in job_ceilings:
        if len(ceiling.history) < _YOUNG_SAMPLES or ceiling.room < 0.1 * ceiling.limit:
            interval = min(interval, relaxed / 4)
        elif ceiling.is_low:
            interval = min(interval, relaxed / 2)
        interval = min(interval, ceiling.seconds_left / _SAMPLES_BEFORE_THE_LIMIT)
    return max(interval, FASTEST)
