"""Stands in for heartbeats where no probe counts collectives: CPU use and output."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import SECOND, ProcessKey

_STEPS_IN_TRAINING = 3
# A rank that wakes up from a timeout runs too, on its way out.
_RECOVERY = 3 * SECOND


class Pulse:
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
