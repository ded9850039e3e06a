"""Keeps a live job's durations right when the wall clock is stepped."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.text import shifted

# Smaller changes are noise from reading two clocks.
_NOTICEABLE = 10**9


def follow_step(job: JobEvidence, step: int) -> None:
    """All its times move with the clock, so that they stay in their order."""
    if abs(step) < _NOTICEABLE or job.ended:
        return
    job.started += step
    for member in job.members.values():
        if member.clock_offset is not None:
            member.clock_offset += step
    job.warnings = [each.replace(time=shifted(each.time, step)) for each in job.warnings]
