"""Whether this command has died this way before."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.report import Cause, Recurrence
from rankwatch.model.text import duration

_ABOUT = 0.25


def find_recurrence(job: JobEvidence, cause: Cause, seconds: float) -> Recurrence | None:
    earlier = [each.seconds for each in job.earlier_deaths if each.cause == cause]
    if not earlier or cause in ("interrupted", "unknown", "exit_status"):
        return None
    times = [*earlier, round(seconds, 3)]
    typical = sorted(times)[len(times) // 2]
    if all(abs(each - typical) <= _ABOUT * typical for each in times):
        when = f"each about {duration(typical)} in"
    else:
        when = f"from {duration(min(times))} to {duration(max(times))} in"
    summary = f"This command has died this way {len(times)} times, {when}."
    return Recurrence(len(times), times, summary)
