"""Records a job's pace, and decides when it is profiled and when it has recovered."""

import math
from collections.abc import Collection, Iterator

from rankwatch.model import job_events
from rankwatch.model.averages import mean
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.gpus import Gpu
from rankwatch.model.pace import (
    LATE_RANKS,
    LEAST_LOSS,
    SLOW_GPU,
    THIS_NODE,
    UNEVEN,
    WHOLE_JOB,
    Count,
    Interval,
    PaceRecord,
    Profile,
    RankTime,
    Slowdown,
    clocks,
    gap_error,
    halves,
    loss,
    lowest,
    merged,
)
from rankwatch.model.record import Record
from rankwatch.tracking.requests import AnnounceRecovery, Request, ReviewProfile, SaveDetails

# All of these count intervals.
_HISTORY, _UNMERGED = 48, 16
_WINDOWS = (4, 8, 16)
_PROFILE, _LONGEST_PROFILE = 4, 16
_RECOVERY = 8
_BASELINE = 5
_UNTIL_THE_NEXT_PROFILE = 75  # of a slowdown that is known, and twice that of this node
# Profiles are dear, so a job earns one interval of them in so many, and can save up a few.
_EARNS_ONE_IN, _MOST_SAVED = 15, 16.0

_STEPS_IN_A_PROFILE = 4
_STANDARD_ERRORS = 2.3
# As shares of the least loss that is reported.
_SUSPICIOUS, _GONE = 0.7, 0.4
_BUSY_GPU = 50
_NAMING_RANKS = (LATE_RANKS, SLOW_GPU)


class _Watch(Record):
    """What is not worth saving of one job."""

    profile: Profile | None = None  # the one that is being taken
    saved_up: float = _MOST_SAVED
    since_profile: int = 0
    since_slow: int = 0
    until_node_profile: int = _PROFILE
    step: tuple[int, int, int | None] | None = None  # its number, time and total
    call: tuple[int, int, int | None] | None = None


class Paces:
    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def keep_only(self, job_ids: Collection[str]) -> None:
        for job_id in self._watches.keys() - job_ids:
            del self._watches[job_id]

    def profile_of(self, job_id: str) -> Profile | None:
        """Return the profile that the job's next interval is for."""
        return self._watches[job_id].profile if job_id in self._watches else None

    def record(self, event: job_events.PaceSampled | job_events.FoundSlow) -> list[Request]:
        job = event.job
        if isinstance(event, job_events.FoundSlow):
            job.slowdown = Slowdown(event.profile)
            self._watches[job.id].since_slow = 0
            return [SaveDetails(job)]
        if not job.pace or job.pace.keys != event.keys:
            self._watches.pop(job.id, None)
            if not event.interval:
                return []
            job.pace = PaceRecord(event.keys)
            if job.slowdown:  # of an earlier attempt
                job.slowdown.until = job.slowdown.until or event.interval.start
        pace, watch = job.pace, self._watches.setdefault(job.id, _Watch())
        if not event.interval:
            watch.profile, watch.since_profile = None, 0
            return []
        interval = _completed(job, pace, watch, event.interval)
        _extend(pace.history, interval.replace(details=None))
        watch.saved_up = min(watch.saved_up + 1 / _EARNS_ONE_IN, _MOST_SAVED)
        watch.since_profile, watch.since_slow = watch.since_profile + 1, watch.since_slow + 1
        watch.until_node_profile -= 1
        if watch.profile:
            return _go_on(job, pace, watch, watch.profile, interval)
        if watch.saved_up >= _PROFILE:
            watch.profile = _worth_a_profile(job, pace, watch)
        return _check_recovery(job, pace, watch)


def _completed(job: JobEvidence, pace: PaceRecord, watch: _Watch, interval: Interval) -> Interval:
    """Add what the job's other evidence says of the interval: steps, collectives and GPUs."""
    ranks = {number: job.members[key] for number, key in sorted(pace.keys.items())}
    earlier_step, earlier_call = watch.step, watch.call
    printed = next((rank.progress for rank in ranks.values() if rank.progress), None)
    watch.step = (printed.step, printed.time, printed.total) if printed else None
    beats = [rank.heartbeat for rank in ranks.values() if rank.heartbeat and rank.heartbeat.used]
    pace.is_pipeline |= any(each.transfers for beat in beats for each in beat.used)
    watch.call = None
    for beat in beats[:1]:
        calls = sum(each.count + each.transfers for each in beat.used)
        watch.call = calls, max(each.time for each in beat.used), beat.blind_until
    if watch.profile and (details := interval.details):
        gpus = _gpus(ranks[watch.profile.ranks[0]])
        details.throttling = [name for gpu in gpus for name in gpu.throttling]
        for number, use in details.cpu.items():
            use.swap = memory.swap if (memory := ranks[number].memory) else 0
    return interval.replace(
        ranks={n: _with_gpu(each, ranks[n], interval) for n, each in interval.ranks.items()},
        steps=_advance(earlier_step, watch.step),
        calls=_advance(earlier_call, watch.call),
    )


def _gpus(rank: Member) -> list[Gpu]:
    return rank.gpu_sample.gpus[:1] if rank.gpu_sample else []


def _with_gpu(time: RankTime, rank: Member, interval: Interval) -> RankTime:
    is_fresh = rank.gpu_sample and rank.gpu_sample.time >= 2 * interval.start - interval.end
    for gpu in _gpus(rank) if is_fresh else ():
        # One that others use too, or that is split, says nothing of this rank.
        is_its_own = gpu.instance is None and len(gpu.others) <= 1
        clock = gpu.clock if (gpu.utilization or 0) >= _BUSY_GPU else None
        return time._replace(clock=clock, utilization=gpu.utilization if is_its_own else None)
    return time


def _advance(
    before: tuple[int, int, int | None] | None, now: tuple[int, int, int | None] | None
) -> Count:
    """Nothing is known across a new progress bar, or a time in which calls were not counted."""
    if before and now and now[0] > before[0] and now[2] == before[2]:
        return Count(now[0] - before[0], now[1] - before[1])
    return Count()


def _extend(history: list[Interval], interval: Interval) -> None:
    history.append(interval)
    if len(history) > _HISTORY:

        def coarseness(at: int) -> float:
            """Older intervals may be longer."""
            start = history[at].start
            return (history[at + 1].end - start) / math.sqrt(interval.end - start)

        at = min(range(len(history) - _UNMERGED - 1), key=coarseness)
        history[at : at + 2] = [merged(history[at : at + 2])]


def _worth_a_profile(job: JobEvidence, pace: PaceRecord, watch: _Watch) -> Profile | None:
    known = job.slowdown.profile if job.slowdown and not job.slowdown.until else None
    sizes = {min(size, watch.since_profile) for size in _WINDOWS if watch.since_profile >= _PROFILE}
    # The longest changes slowly.
    sizes -= {max(_WINDOWS)} if watch.since_profile % _PROFILE else set()
    windows = [(each, merged(each)) for each in (pace.history[-size:] for size in sorted(sizes))]
    # Once the job is slow, each later kind follows from it.
    for kind in (LATE_RANKS, SLOW_GPU, UNEVEN, WHOLE_JOB):
        is_known = bool(known and known.kind == kind)
        for profile in filter(None, (_suspicion(kind, pace, *window) for window in windows)):
            if not known or not is_known:
                return profile
            if kind in _NAMING_RANKS and profile.ranks[0] not in known.ranks:
                return profile
            if watch.since_profile >= _UNTIL_THE_NEXT_PROFILE:
                before = {
                    name: getattr(known, name) for name in ("since", "usual", "usual_waiting")
                }
                return profile.replace(**before)
        if is_known:
            break
    if job.spans_nodes and watch.until_node_profile <= 0:
        watch.until_node_profile = 2 * _UNTIL_THE_NEXT_PROFILE
        waits = pace.history[-1].waits
        return Profile(THIS_NODE, [max(waits)], None, pace.history[-1].end)
    return None


def _suspicion(
    kind: str, pace: PaceRecord, window: list[Interval], whole: Interval
) -> Profile | None:
    """Return the profile to take, if both halves of the window show a loss of that kind."""
    ranks = lowest(clocks(whole) if kind == SLOW_GPU else whole.waits)
    if (not ranks and kind != WHOLE_JOB) or (kind == UNEVEN and pace.is_pipeline):
        return None
    others = sorted(whole.waits.keys() - ranks, key=whole.waits.__getitem__)
    profile = Profile(kind, ranks or others, others[len(others) // 2] if ranks else None, 0)
    profile.unit, least = pace.unit, _SUSPICIOUS * LEAST_LOSS[kind]
    if kind == WHOLE_JOB:
        profile.usual = _usual(pace.history[: -len(window)], profile.unit)
        least = LEAST_LOSS[kind]
    elif kind == LATE_RANKS:
        least = max(least, _STANDARD_ERRORS * gap_error(whole, ranks))
    if loss(profile, whole) < least:
        return None
    steady = least if kind == WHOLE_JOB else least / 4
    if any(loss(profile, half) < steady for half in halves(window)):
        return None
    key = pace.keys[profile.ranks[0]]
    profile.since, profile.pid = _onset(profile, pace.history, least), key.pid
    before = [each for each in pace.history if each.end <= profile.since]
    if before:
        earlier = merged(before)
        profile.usual_waiting = mean(earlier.waits.values())
        if kind == LATE_RANKS and loss(profile, earlier) < least / 2:
            profile.usual = _usual(before, profile.unit)
    return profile


def _usual(earlier: list[Interval], unit: str | None) -> float | None:
    """Return the median pace over the earlier time."""
    paced = sorted(
        (seconds, (each.steps if unit == "step" else each.calls).time)
        for each in earlier
        if (seconds := each.step_seconds(unit))
    )
    left = sum(time for _, time in paced) / 2
    for seconds, time in paced if len(paced) >= _BASELINE else ():
        if (left := left - time) <= 0:
            return seconds
    return None


def _onset(profile: Profile, history: list[Interval], least: float) -> int:
    """Return the start of the stretch up to now in which the loss has most exceeded `least`."""

    def surpluses() -> Iterator[tuple[float, int]]:
        total = 0.0
        for each in reversed(history):
            total += (min(loss(profile, each), 2 * least) - least) * (each.end - each.start)
            yield total, each.start

    return max(surpluses())[1]


def _go_on(
    job: JobEvidence, pace: PaceRecord, watch: _Watch, profile: Profile, interval: Interval
) -> list[Request]:
    """Add an interval to the profile, and end that once it is complete or has shown nothing."""
    watch.saved_up, watch.since_profile = watch.saved_up - 1, 0
    profile.intervals.append(interval)
    profile.is_pipeline, taken, so_far = (
        pace.is_pipeline,
        profile.intervals,
        merged(profile.intervals),
    )
    if profile.kind == LATE_RANKS and loss(profile, so_far) < _GONE * LEAST_LOSS[LATE_RANKS]:
        watch.profile = None
        return []
    # A slow rank slows the whole job too, and that can be the first to show.
    is_general = profile.kind in (UNEVEN, WHOLE_JOB) and len(taken) == 2
    if is_general and (late := _suspicion(LATE_RANKS, pace, taken, so_far)):
        watch.profile = late
        return []
    needs_steps = profile.unit == "step" and so_far.steps.number < _STEPS_IN_A_PROFILE
    if len(taken) < (_LONGEST_PROFILE if needs_steps and so_far.has_advanced else _PROFILE):
        return []
    watch.profile = None
    if profile.kind == THIS_NODE:
        pace.node_profile = profile
        return [SaveDetails(job)]
    return [ReviewProfile(job, profile)]


def _check_recovery(job: JobEvidence, pace: PaceRecord, watch: _Watch) -> list[Request]:
    slowdown, recent = job.slowdown, pace.history[-_RECOVERY:]
    if not slowdown or slowdown.until or min(watch.since_slow, len(recent)) < _RECOVERY:
        return []
    profile, whole = slowdown.profile, merged(recent)
    is_unknown = profile.kind == WHOLE_JOB and not whole.step_seconds(profile.unit)
    if is_unknown or loss(profile, whole) >= _GONE * LEAST_LOSS[profile.kind]:
        return []
    slowdown.until = whole.start
    return [AnnounceRecovery(job), SaveDetails(job)]
