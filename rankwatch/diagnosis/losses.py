"""What a verdict has to admit when events were lost around it."""

from rankwatch.diagnosis.case import Case
from rankwatch.model.process import SECOND

# A loss is noticed a little after it happens, and a cause comes before its effect.
_NEAR = 60 * SECOND
# These can be the mere effect of a kill that was not seen.
_COULD_BE_AN_EFFECT = ("abort", "collective_timeout", "exit_status", "python_exception")


def admit_losses(root: Case) -> None:
    lost_at, verdict = root.job.events_lost_at, root.verdict
    if not verdict or lost_at is None or not root.time or lost_at < root.time - _NEAR:
        return
    since = root.job.events_lost_since or lost_at
    if since > root.time + _NEAR or verdict.cause not in _COULD_BE_AN_EFFECT:
        return
    if verdict.confidence == "observed":
        verdict.confidence = "inferred"
    verdict.missing.append(
        "Some events of that moment, such as a worker's end: too many came at once."
    )
