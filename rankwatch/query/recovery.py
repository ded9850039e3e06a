"""Jobs whose watcher stopped before they ended."""

import os
import time

from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence, WatcherKilled
from rankwatch.model.process import SECOND, ProcessExit
from rankwatch.model.record import Malformed
from rankwatch.sources import proc
from rankwatch.sources.leases import has_lapsed
from rankwatch.sources.memory.cgroups import MemoryHierarchy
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
    same_pids = same_boot and job.node.pid_namespace == here.pid_namespace
    same_node = same_boot or job.node.host == here.host
    lease = job.node.lease
    lapsed = lease is not None and has_lapsed(os.path.dirname(store.path), lease)
    if same_pids:
        if proc.is_alive(job.node.watcher):
            return None
    elif same_boot:  # in another container
        if not lapsed:
            return None
    # The store is in a folder that nodes share, where locks may be each node's own.
    elif not same_node and not (lapsed and time.time_ns() - (job.saved_at or 0) > _LONGEST_RESTART):
        return None

    if job.ended:
        return job
    if same_node and not same_boot and _was_watched_until_the_restart(job, here.boot_time):
        job.next_boot = here.boot_time
    elif lease is not None and not job.watcher_left:
        job.watcher_killed = WatcherKilled(_oom_kills_since(job) if same_boot else None)
    for key, member in list(job.members.items()):
        if member.alive and not (same_pids and proc.is_alive(key)):
            member.exit = ProcessExit(time=None, status=None)
            if member.role == "worker":
                del job.members[key]
    job.ended = job.ranks_are_dead and not job.awaits_launcher
    if not job.ranks_are_dead:
        job.watcher_killed = None
    return job


def _was_watched_until_the_restart(job: JobEvidence, next_boot: int) -> bool:
    """Otherwise it may have ended unseen, long before."""
    if job.node.is_service and not job.watcher_left:
        return True
    return next_boot - (job.saved_at or 0) <= _LONGEST_RESTART


def _oom_kills_since(job: JobEvidence) -> int | None:
    cgroups = MemoryHierarchy.find()
    around = (each.surroundings for each in job.current_ranks if each.alive)
    then = next((each.tightest for each in around if each and each.tightest), None)
    if not cgroups or not then or then.oom_kills is None or cgroups.inode(then.path) != then.inode:
        return None
    now = cgroups.oom_kills(then.path)
    return None if now is None else now - then.oom_kills
