"""Notices that a job has fallen silent, and decides when its ranks are examined.

A job's signs of life are its heartbeats or, without probes, its CPU use and output.
"""

from collections.abc import Collection
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM

from rankwatch.model import job_events
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.heartbeats import Heartbeat, RankState, RankView, Rhythm, Silence
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.record import Record
from rankwatch.tracking import requests
from rankwatch.tracking.requests import Request

_MAX_GAPS = 64
_TIMES_THE_USUAL_GAP = 3
_REDUCTIONS_IN_TRAINING = 3
_ALIKE_IN_A_LOOP = 8
# A script may catch a failed collective and go on.
_FAILURE_TAKES = 60 * SECOND
_SHUTDOWN_TAKES = 10 * SECOND
_MAX_SILENCES = 10
_BUSY_SHARE = 0.05
# More than any log takes.
_BYTES_PER_SECOND = 32 << 10
_WAITS_FOR_A_THREAD = ("lock", "input", "other")
_MAX_PAUSES = 16
_STEADY_GAP = 5 * SECOND
_STEADY_FOR = 10 * SECOND
_NOTABLE_GROWTH = 1 << 20

_STEPS_IN_TRAINING = 3
# A rank that wakes up from a timeout runs too, on its way out.
_RECOVERY = 3 * SECOND

_LONGEST_BETWEEN_EXAMINATIONS = 30 * SECOND
# Stacks cost some 30 ms a rank, and a server can be idle for weeks.
_LONGEST_BETWEEN_DEEP_EXAMINATIONS = 600 * SECOND
_WORTH_A_STACK = SECOND // 2


def follow(job: JobEvidence, now: int, min_stall: int) -> Silence | None:
    """Update the job's silence. Return it once it has lasted half of the stall threshold."""
    ranks = job.current_ranks
    if not ranks or any(rank.exit and rank.exit.status for rank in ranks):
        return None
    rhythm, silence = _keep_time(job, ranks, now), job.silences.get(job.attempt)
    if silence and silence.frozen_at and now - silence.frozen_at < _FAILURE_TAKES:
        return None
    if silence and (silence.frozen_at or silence.since < rhythm.last):
        _remember_pause(rhythm, job.silences.pop(job.attempt))
    if now - rhythm.last < _stall_threshold(rhythm, min_stall) // 2 or _is_ending(job, ranks, now):
        return None
    return _silence(job, rhythm, min_stall)


def freeze(job: JobEvidence, now: int, min_stall: int) -> Silence | None:
    """End the silence as a failure begins. Return it if the ranks have yet to be examined."""
    silence = job.silences.get(job.attempt)
    if silence and silence.frozen_at:
        return None
    rhythm = _keep_time(job, job.current_ranks, now)
    if silence and silence.since < rhythm.last:
        del job.silences[job.attempt]
    silence = _silence(job, rhythm, min_stall)
    silence.frozen_at = now
    return None if silence.is_overdue else silence


def record_activity(job: JobEvidence, alive_at: int | None, is_training: bool) -> None:
    rhythm = _rhythm_of(job)
    rhythm.pulse = alive_at or rhythm.pulse
    rhythm.in_stride |= is_training


def with_state(view: RankView, state: RankState | None) -> RankView:
    """Return a copy of the view with a new state, and with what changed since the last."""
    earlier = view.look
    if not state or not earlier or state.time <= earlier.time:
        return view.replace(look=state or earlier)

    def busy(*times: str) -> bool:
        spent = sum(abs(getattr(state, name) - getattr(earlier, name)) for name in times)
        return bool(spent >= _BUSY_SHARE * (state.time - earlier.time))

    moved = max(abs(state.io - earlier.io), state.all_io - earlier.all_io)
    is_still = state.main_cpu == earlier.main_cpu
    # Other threads, such as the Flight Recorder's, count only if it may be waiting for them.
    if is_still and state.wait and state.wait.kind not in _WAITS_FOR_A_THREAD:
        moved = abs(state.io - earlier.io)
    moves_data = moved * SECOND >= _BYTES_PER_SECOND * (state.time - earlier.time)
    stirs = state.io != earlier.io or state.rss - earlier.rss >= _NOTABLE_GROWTH
    progressing = stirs or moves_data or busy("cpu", "workers_cpu")
    return view.replace(
        look=state,
        still=is_still,
        busy=busy("cpu", "workers_cpu"),
        working=moves_data or busy("main_cpu", "workers_cpu"),
        progressing=progressing,
        progressed=state.time if progressing else view.progressed,
    )


def _rhythm_of(job: JobEvidence) -> Rhythm:
    if not job.rhythm or job.rhythm.attempt != job.attempt:
        job.rhythm = Rhythm(job.attempt)
    return job.rhythm


def _keep_time(job: JobEvidence, ranks: list[Member], now: int) -> Rhythm:
    rhythm = _rhythm_of(job)
    beats = [rank.heartbeat for rank in ranks if rank.heartbeat]
    newest = max((rank.key for rank in ranks), key=lambda key: key.start, default=None)
    lone = ranks[0].progress if len(ranks) == 1 and not any(beat.used for beat in beats) else None
    steps = lone.times if lone and job.node.sees_signals else []
    uncounted = [
        rank.heartbeat.ran
        for rank in ranks
        if rank.heartbeat and rank.heartbeat.ran and not (rank.exit and rank.exit.code == 0)
    ]
    is_new = newest and newest != rhythm.newest
    last = max(
        rhythm.last,
        rhythm.pulse,
        job.node.start_of(newest) - job.node.clock_offset if newest and is_new else 0,
        *(used.time for beat in beats for used in beat.used),
        *(beat.backlog.advanced for beat in beats if beat.backlog),
        # Ranks whose calls are not counted keep in step only while all of them run.
        min(uncounted, default=0),
        # A lone process has no collectives, so its steps stand in for them.
        *steps[-1:],
    )
    rhythm.newest = newest
    # An abort lets the ranks that waited run on into further calls, just before they die.
    aborts = [beat.aborted for beat in beats if beat.aborted]
    if any(at <= last and now - at < _FAILURE_TAKES for at in aborts):
        return rhythm
    if last > rhythm.last:
        if rhythm.in_stride:
            rhythm.gaps = [*rhythm.gaps[1 - _MAX_GAPS :], max(rhythm.checked - rhythm.last, 0)]
        if last - rhythm.last > _STEADY_GAP:
            rhythm.steady_since = last
        rhythm.last = last
    else:
        rhythm.checked = now
    is_steady = rhythm.last - rhythm.steady_since >= _STEADY_FOR
    rhythm.in_stride |= len(steps) >= _STEPS_IN_TRAINING or any(
        _trains(heartbeat) or (is_steady and _loops(heartbeat)) for heartbeat in beats
    )
    return rhythm


def _trains(beat: Heartbeat) -> bool:
    """Whether its calls are those of training. Start-up has broadcasts, barriers and gathers."""
    transfers = sum(used.transfers for used in beat.used)
    return beat.reductions >= _REDUCTIONS_IN_TRAINING or transfers >= _ALIKE_IN_A_LOOP


def _loops(beat: Heartbeat) -> bool:
    latest = ([call.op for call in used.recent[-_ALIKE_IN_A_LOOP:]] for used in beat.used)
    return any(len(ops) == _ALIKE_IN_A_LOOP and "broadcast" not in ops for ops in latest)


def _remember_pause(rhythm: Rhythm, silence: Silence) -> None:
    for key, view in silence.views.items():
        if key.pid in silence.stalled_by and view.main_stack:
            rhythm.pauses[view.place] = max(silence.until, rhythm.checked) - silence.since
    rhythm.pauses = dict(list(rhythm.pauses.items())[-_MAX_PAUSES:])


def _stall_threshold(rhythm: Rhythm, min_stall: int) -> int:
    """Return how long a silence may last. A gap that has come only once does not count."""
    usual = sorted([0, 0, *rhythm.gaps])[-2]
    return max(min_stall, _TIMES_THE_USUAL_GAP * usual)


def _silence(job: JobEvidence, rhythm: Rhythm, min_stall: int) -> Silence:
    if job.attempt not in job.silences:
        job.silences[job.attempt] = Silence(
            rhythm.last,
            rhythm.last,
            _stall_threshold(rhythm, min_stall),
            starting=not rhythm.in_stride,
        )
        job.silences = dict(sorted(job.silences.items())[-_MAX_SILENCES:])
    return job.silences[job.attempt]


def _is_ending(job: JobEvidence, ranks: list[Member], now: int) -> bool:
    return any(
        sent.number in (SIGKILL, SIGTERM, SIGINT, SIGHUP, SIGQUIT)
        and now - sent.time < _SHUTDOWN_TAKES
        for member in (*ranks, *job.with_role("launcher"))
        for sent in member.signals
    )


class ActivityMeter:
    """Stands in for heartbeats where no probe counts collectives: CPU use and output."""

    def __init__(self) -> None:
        self._ran: dict[ProcessKey, tuple[int, int]] = {}  # CPU time, and when that last rose
        self._step: int | None = None
        self._steps = self._stepped_at = 0
        self._revived_at: int | None = None

    @property
    def is_training(self) -> bool:
        return self._steps >= _STEPS_IN_TRAINING

    @property
    def may_have_recovered(self) -> bool:
        """Whether the ranks of a silent job have run again, but too briefly yet to end that."""
        return self._revived_at is not None

    def take(self, job: JobEvidence, cpu: dict[ProcessKey, int], now: int) -> int | None:
        """Return the job's latest sign of life. `cpu` is of each living rank's main thread."""
        self._ran = {
            key: known if (known := self._ran.get(key)) and known[0] == used else (used, now)
            for key, used in cpu.items()
        }
        progress = (rank.progress for rank in job.current_ranks if rank.progress)
        latest = max(progress, key=lambda step: step.time, default=None)
        if latest and latest.step != self._step:
            self._step, self._steps, self._stepped_at = latest.step, self._steps + 1, latest.time
        all_ran = min((at for _, at in self._ran.values()), default=0)
        # NCCL spins while it waits, so a job that used to print has to go on doing so.
        if self.is_training and job.written_at:
            all_ran = min(all_ran, job.written_at)
        alive_at = max(all_ran, self._stepped_at)
        silence = job.silences.get(job.attempt)
        if not silence or alive_at <= silence.since or self._stepped_at > silence.since:
            self._revived_at = None
            return alive_at
        self._revived_at = self._revived_at or now
        return alive_at if now - self._revived_at >= min(_RECOVERY, silence.patience) else None


class _Schedule(Record):
    """When the ranks are next examined during one silence."""

    silence: Silence
    due: int = 0
    due_in_depth: int = 0
    backoff: int = 0  # between examinations in depth that find nobody held up
    progressing: list[ProcessKey] = []
    # Of the latest examination.
    is_running: bool = False
    started: int = 0
    pause: int = 0


class Silences:
    """Records each job's silence, and asks for the examinations of its ranks."""

    def __init__(self, min_stall: int) -> None:
        self._min_stall = min_stall
        self._meters: dict[str, ActivityMeter] = {}
        self._schedules: dict[str, _Schedule] = {}

    def keep_only(self, job_ids: Collection[str]) -> None:
        for by_job in (self._meters, self._schedules):
            for job_id in by_job.keys() - job_ids:
                del by_job[job_id]

    def record(self, event: job_events.SilenceEvent) -> list[Request]:
        """Record the event, and return what the daemon has to do next."""
        job, schedule = event.job, self._schedules.get(event.job.id)
        match event:
            case job_events.ActivityRead():
                silence, asked = self._update(event)
                if silence and event.may_examine:
                    asked += self._examine_if_due(job, silence, event.time)
                return asked
            case job_events.RanksExamined() if schedule and schedule.silence is event.silence:
                schedule.is_running = False
                return self._record_views(event, schedule)
            case job_events.ExaminationFailed() if schedule and schedule.silence is event.silence:
                schedule.is_running = False
            case job_events.FailureBegan() if silence := freeze(job, event.time, self._min_stall):
                silence.views |= _with_heartbeats(job, silence.views)
                with_stacks = event.time - silence.since >= _WORTH_A_STACK
                return [requests.ExamineFailingRanks(job, silence, with_stacks)]
            case job_events.FailingRanksExamined():
                event.silence.views |= event.views
                event.silence.network = event.network or event.silence.network
                return [requests.ReviewStall(job)] if event.is_complete else []
            case job_events.StallReviewed():
                if event.stalled_by is not None and (silence := job.silences.get(job.attempt)):
                    silence.stalled_by = event.stalled_by
                if event.is_held_up and schedule:
                    schedule.backoff = schedule.due_in_depth = 0
                # Other nodes may be waiting for its ranks, which only the fleet can tell.
                is_news = event.is_held_up or job.ended or job.spans_nodes
                return [requests.SaveDetails(job)] if is_news else []
        return []

    def _update(self, read: job_events.ActivityRead) -> tuple[Silence | None, list[Request]]:
        """Return the silence to examine, and a request for a review if a long one has ended."""
        job = read.job
        if read.main_cpu is not None:
            meter = self._meters.setdefault(job.id, ActivityMeter())
            record_activity(job, meter.take(job, read.main_cpu, read.time), meter.is_training)
        earlier = job.silences.get(job.attempt)
        silence = follow(job, read.time, self._min_stall)
        has_ended = earlier and earlier.is_overdue and earlier is not job.silences.get(job.attempt)
        # Wherever the ranks are now, it is not where they were during the silence.
        if (
            silence is earlier
            and job.id in self._meters
            and self._meters[job.id].may_have_recovered
        ):
            silence = None
        return silence, [requests.ReviewStall(job)] if has_ended else []

    def _examine_if_due(self, job: JobEvidence, silence: Silence, now: int) -> list[Request]:
        schedule = self._schedules.get(job.id)
        if not schedule or schedule.silence is not silence:
            schedule = self._schedules[job.id] = _Schedule(silence)
        if schedule.is_running or now < schedule.due:
            return []
        shortest, overdue_at = self._min_stall // 2, silence.since + silence.patience
        pause = max(min((now - silence.since) // 4, _LONGEST_BETWEEN_EXAMINATIONS), shortest)
        schedule.is_running, schedule.started, schedule.pause = True, now, pause
        schedule.due = now + pause if now >= overdue_at else max(overdue_at, now + pause // 2)
        return [requests.ExamineRanks(job, silence, _is_in_depth(schedule))]

    def _record_views(self, event: job_events.RanksExamined, schedule: _Schedule) -> list[Request]:
        job, silence, was_in_depth = event.job, event.silence, _is_in_depth(schedule)
        progressing = sorted(key for key, view in event.views.items() if view.progressing)
        if progressing != schedule.progressing:
            schedule.progressing, schedule.backoff = progressing, 0
            schedule.due_in_depth = min(schedule.due_in_depth, schedule.started + schedule.pause)
        silence.network = event.network or silence.network
        current, asked = self._update(event.activity)
        if current is not silence:
            return asked
        silence.views = event.views | _with_heartbeats(job, event.views)
        silence.until = schedule.started
        if was_in_depth:  # StallReviewed takes this back if a rank is held up
            backoff = 2 * schedule.backoff or schedule.pause
            schedule.backoff = min(backoff, _LONGEST_BETWEEN_DEEP_EXAMINATIONS)
            schedule.due_in_depth = schedule.started + schedule.backoff
        return [requests.ReviewStall(job)] if silence.is_overdue else []


def _is_in_depth(schedule: _Schedule) -> bool:
    overdue_at = schedule.silence.since + schedule.silence.patience
    return schedule.started >= max(overdue_at, schedule.due_in_depth)


def _with_heartbeats(
    job: JobEvidence, views: dict[ProcessKey, RankView]
) -> dict[ProcessKey, RankView]:
    """Return a view of each current rank, with the heartbeat that it has now."""
    return {
        rank.key: views.get(rank.key, RankView()).replace(heartbeat=rank.heartbeat)
        for rank in job.current_ranks
    }
