"""Finds out what became of jobs whose watcher stopped before they ended."""

import os
import time

from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg
from rankwatch.model.process import ProcessExit
from rankwatch.model.record import Malformed
from rankwatch.sources import proc
from rankwatch.sources.leases import has_lapsed
from rankwatch.sources.memory.cgroups import MemoryHierarchy
from rankwatch.sources.node import this_node
from rankwatch.store import Store
from rankwatch.tracking.abandoned import LONGEST_RESTART, AbandonedJobFacts, close_abandoned


def abandoned_job(
    store: Store, job_id: str, command_exits: dict[int, ProcessExit] | None = None
) -> JobEvidence | None:
    """Return the job's evidence with what has ended since marked so, or None if it is watched."""
    try:
        job = JobEvidence.from_dict(store.evidence(job_id))
    except Malformed as error:
        raise Unreachable(
            msg(
                "job {job} in {path} cannot be read: {reason}",
                job=job_id,
                path=store.path,
                reason=error,
            )
        ) from None
    if any(note.job == job_id for note in store.notes.all()):
        job = job.replace(watcher_left=True)  # its watcher saw more, and could not save that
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
    elif not same_node and not (lapsed and time.time_ns() - (job.saved_at or 0) > LONGEST_RESTART):
        return None

    last_seen = [key for key, member in job.members.items() if member.alive]
    facts = AbandonedJobFacts(
        living=[key for key in last_seen if same_pids and proc.is_alive(key)],
        next_boot=here.boot_time if same_node and not same_boot else None,
        oom_kills=_oom_kills_since(job) if same_boot and lease is not None else None,
        command_exits=command_exits or {},
    )
    return close_abandoned(job, facts)


def _oom_kills_since(job: JobEvidence) -> int | None:
    """Count the OOM kills in the job's cgroup since its last sample. None if the cgroup is gone."""
    cgroups = MemoryHierarchy.find()
    sampled = (rank.surroundings for rank in job.living_ranks)
    then = next((around.tightest for around in sampled if around and around.tightest), None)
    if not cgroups or not then or then.oom_kills is None or cgroups.inode(then.path) != then.inode:
        return None
    now = cgroups.oom_kills(then.path)
    return None if now is None else now - then.oom_kills
