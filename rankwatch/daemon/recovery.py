"""Jobs whose watcher stopped before they ended."""

from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import SECOND, ProcessExit
from rankwatch.model.record import Malformed
from rankwatch.sources import proc
from rankwatch.sources.node import this_node
from rankwatch.store import Store

_LONGEST_RESTART = 900 * SECOND


def abandoned_job(store: Store, job_id: str) -> JobEvidence | None:
    """Its evidence, with what has ended since marked so. None while it is in other hands."""
    try:
        job = JobEvidence.from_dict(store.evidence(job_id))
    except Malformed as error:
        raise Unreachable(f"job {job_id} in {store.path} cannot be read: {error}") from None
    here = this_node(None)
    same_boot = job.node.boot_id == here.boot_id
    if same_boot:
        if job.node.pid_namespace != here.pid_namespace or proc.is_alive(job.node.watcher):
            return None
    elif job.node.host != here.host:  # the store is in a home folder that nodes share
        return None

    if not same_boot and _was_watched_until_the_restart(job, here.boot_time):
        job.next_boot = here.boot_time
    for key, member in list(job.members.items()):
        if member.alive and not (same_boot and proc.is_alive(key)):
            member.exit = ProcessExit(time=None, status=None)
            if member.role == "worker":
                del job.members[key]
    job.ended = job.ranks_are_dead and not job.awaits_launcher
    return job


def _was_watched_until_the_restart(job: JobEvidence, next_boot: int) -> bool:
    """Otherwise it may have ended unseen, long before."""
    if job.node.is_service and not job.watcher_left:
        return True
    return next_boot - (job.saved_at or 0) <= _LONGEST_RESTART
