"""Notices that a job has fallen silent: by its heartbeats, or else by its CPU use and output."""

from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.heartbeats import Heartbeat, RankState, RankView, Rhythm, Silence
from rankwatch.model.process import SECOND, ProcessKey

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
_MAX_PAUSES = 16
_STEADY_GAP = 5 * SECOND
_STEADY_FOR = 10 * SECOND
_NOTABLE_GROWTH = 1 << 20

_STEPS_IN_TRAINING = 3
# A rank that wakes up from a timeout runs too, on its way out.
_RECOVERY = 3 * SECOND


def follow(job: JobEvidence, now: int, min_stall: int) -> Silence | None:
    """Update the job's silence. Return it once it has lasted half of the stall threshold."""
    ranks = job.current_ranks
    if not ranks or any(each.exit and each.exit.status for each in ranks):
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
    """Something has begun to fail. Returns the silence if the ranks have yet to be looked at."""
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
    earlier = view.look
    if not state or not earlier or state.time <= earlier.time:
        return view.replace(look=state or earlier)

    def busy(*times: str) -> bool:
        spent = sum(abs(getattr(state, each) - getattr(earlier, each)) for each in times)
        return bool(spent >= _BUSY_SHARE * (state.time - earlier.time))

    moved = max(abs(state.io - earlier.io), state.all_io - earlier.all_io)
    moves_data = moved * SECOND >= _BYTES_PER_SECOND * (state.time - earlier.time)
    stirs = state.io != earlier.io or state.rss - earlier.rss >= _NOTABLE_GROWTH
    progressing = stirs or moves_data or busy("cpu", "workers_cpu")
    return view.replace(
        look=state,
        still=state.main_cpu == earlier.main_cpu,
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
    beats = [each.heartbeat for each in ranks if each.heartbeat]
    newest = max((each.key for each in ranks), key=lambda key: key.start, default=None)
    is_new = newest and newest != rhythm.newest
    last = max(
        rhythm.last,
        rhythm.pulse,
        job.node.start_of(newest) - job.node.clock_offset if newest and is_new else 0,
        *(each.time for beat in beats for each in beat.used),
        *(beat.blind_until or 0 for beat in beats),
    )
    rhythm.newest = newest
    if last > rhythm.last:
        if rhythm.in_stride:
            rhythm.gaps = [*rhythm.gaps[1 - _MAX_GAPS :], max(rhythm.checked - rhythm.last, 0)]
        if last - rhythm.last > _STEADY_GAP:
            rhythm.steady_since = last
        rhythm.last = last
    else:
        rhythm.checked = now
    is_steady = rhythm.last - rhythm.steady_since >= _STEADY_FOR
    rhythm.in_stride |= any(_trains(each) or (is_steady and _loops(each)) for each in beats)
    return rhythm


def _trains(beat: Heartbeat) -> bool:
    """Start-up has broadcasts, barriers and gathers."""
    transfers = sum(each.transfers for each in beat.used)
    return beat.reductions >= _REDUCTIONS_IN_TRAINING or transfers >= _ALIKE_IN_A_LOOP


def _loops(beat: Heartbeat) -> bool:
    latest = ([call.op for call in each.recent[-_ALIKE_IN_A_LOOP:]] for each in beat.used)
    return any(len(ops) == _ALIKE_IN_A_LOOP and "broadcast" not in ops for ops in latest)


def _remember_pause(rhythm: Rhythm, silence: Silence) -> None:
    for key, view in silence.views.items():
        if key.pid in silence.stalled_by and view.main_stack:
            rhythm.pauses[view.place] = max(silence.until, rhythm.checked) - silence.since
    rhythm.pauses = dict(list(rhythm.pauses.items())[-_MAX_PAUSES:])


def _stall_threshold(rhythm: Rhythm, min_stall: int) -> int:
    """A gap that has come only once is no rhythm."""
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
        for each in (*ranks, *job.with_role("launcher"))
        for sent in each.signals
    )


class ActivityMeter:
    def __init__(self) -> None:
        self._ran: dict[ProcessKey, tuple[int, int]] = {}  # CPU time, and when that last rose
        self._step: int | None = None
        self._steps = self._stepped_at = 0
        self._revived_at: int | None = None

    @property
    def is_training(self) -> bool:
        return self._steps >= _STEPS_IN_TRAINING

    def take(self, job: JobEvidence, cpu: dict[ProcessKey, int], now: int) -> int | None:
        """The job's latest sign of life. `cpu` is of each living rank's main thread."""
        self._ran = {
            key: known if (known := self._ran.get(key)) and known[0] == used else (used, now)
            for key, used in cpu.items()
        }
        progress = (each.progress for each in job.current_ranks if each.progress)
        latest = max(progress, key=lambda each: each.time, default=None)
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
