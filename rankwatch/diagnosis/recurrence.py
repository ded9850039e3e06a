"""Whether this command has died this way before."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.report import Cause, Recurrence
from rankwatch.model.text import duration

_ABOUT = 0.25
_ABOUT_THE_STEP = 0.05
# Two of these may have nothing in common, unless they came at the same step.
_VAGUE = ("unknown", "exit_status", "python_exception")


def find_recurrence(
    job: JobEvidence, cause: Cause, seconds: float, step: int | None
) -> Recurrence | None:
    earlier = [each for each in job.earlier_deaths if each.cause == cause]
    if cause in _VAGUE:
        earlier = [each for each in earlier if step and each.step == step]
    if not earlier or cause == "interrupted":
        return None
    times = [*(each.seconds for each in earlier), round(seconds, 3)]
    steps = [*(each.step for each in earlier), step]
    typical = sorted(times)[len(times) // 2]
    if step and all(each == step for each in steps):
        when = f"always at step {step:,}"
    elif step and all(each and abs(each - step) <= _ABOUT_THE_STEP * step for each in steps):
        when = f"always near step {step:,}"
    elif all(abs(each - typical) <= _ABOUT * typical for each in times):
        when = f"each about {duration(typical)} in"
    else:
        when = f"from {duration(min(times))} to {duration(max(times))} in"
    summary = f"This command has died this way {len(times)} times, {when}."
    return Recurrence(len(times), times, summary, steps)
