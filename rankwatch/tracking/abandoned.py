"""Brings the evidence of a job up to date after its watcher has stopped."""

from rankwatch.model.evidence import JobEvidence, WatcherKilled
from rankwatch.model.process import SECOND, ProcessExit, ProcessKey
from rankwatch.model.record import Record

LONGEST_RESTART = 900 * SECOND


class AbandonedJobFacts(Record):
    """What can be found out about a job afterwards."""

    living: list[ProcessKey] = []
    next_boot: int | None = None  # on the wall clock, if the job's node has restarted since
    oom_kills: int | None = None  # in its cgroup since it was last seen
    command_exits: dict[int, ProcessExit] = {}  # by pid, from a `run` that outlived its engine


def close_abandoned(job: JobEvidence, facts: AbandonedJobFacts) -> JobEvidence:
    """Return a copy of the job in which the processes that have gone are marked as ended."""
    if job.ended:
        return job
    job = job.replace(members={key: member.replace() for key, member in job.members.items()})
    if facts.next_boot is not None and _was_watched_until(job, facts.next_boot):
        job.next_boot = facts.next_boot
    elif job.node.lease is not None and not job.watcher_left:
        job.watcher_killed = WatcherKilled(facts.oom_kills)
    for key, member in list(job.members.items()):
        if member.alive and key not in facts.living:
            member.exit = ProcessExit(time=None, status=None)
            if member.role == "worker":
                del job.members[key]
    job.ended = job.ranks_are_dead and not job.awaits_launcher
    if not job.ranks_are_dead:
        job.watcher_killed = None
    if facts.command_exits:  # so it did not die together with its watcher
        job.watcher_left = True
        if not facts.oom_kills:  # a shortage can take the watcher, and leave `run`
            job.watcher_killed = None
        for key, member in job.members.items():
            member.exit = facts.command_exits.get(key.pid, member.exit)
    return job


def _was_watched_until(job: JobEvidence, next_boot: int) -> bool:
    """Whether the job was still watched at the restart, and did not end unseen long before."""
    if job.node.is_service and not job.watcher_left:
        return True
    return next_boot - (job.saved_at or 0) <= LONGEST_RESTART
