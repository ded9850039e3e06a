"""Says what was not read of a process because it was close to an OOM kill."""

from rankwatch.diagnosis.case import Case
from rankwatch.model.process import SECOND
from rankwatch.model.text import duration


def admit_skipped_readings(case: Case) -> None:
    """Nothing is missing where the probes took its stack and its size as it died."""
    member, around = case.member, case.member.surroundings
    if not case.verdict or not around or not around.unread_since or member.stacks:
        return
    lasted = duration(((case.time or around.time) - around.unread_since) / SECOND)
    what = "stack" if case.job.node.sees_signals else "stack and exact size"
    case.verdict.missing.append(
        f"Its {what} in the last {lasted}: it was too near a limit to read."
    )
