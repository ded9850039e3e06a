"""Decides how often a running job is saved."""

import time

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import SECOND

LONGEST_INTERVAL = 120.0
SHORTEST_INTERVAL = 5.0
# A watcher that is no service can be killed with its job, and the store is then all there is.
LAST_MOMENTS_INTERVAL = 0.5
INTERVAL_PER_PROCESS = 0.4


def is_due(job: JobEvidence, may_die_with_job: bool, is_short_of_memory: bool) -> bool:
    """Whether to save a running job although nothing has happened, for the sake of its history."""
    if job.tentative or job.ended or not job.saved_at:
        return False
    if not may_die_with_job:
        # A crash of the daemon then costs at most half of a young job's history.
        interval = max(SHORTEST_INTERVAL, (job.saved_at - job.started) / SECOND)
    elif is_short_of_memory:
        interval = LAST_MOMENTS_INTERVAL
    else:
        # Under `run`, questions from outside the job are answered from the store.
        interval = max(SHORTEST_INTERVAL, INTERVAL_PER_PROCESS * len(job.members))
    return abs(time.time_ns() - job.saved_at) / SECOND > min(interval, LONGEST_INTERVAL)
