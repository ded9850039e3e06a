"""Which process holds a rank's slot when a wrapper script runs several interpreters.

A script may probe, prepare, train, evaluate and keep a monitor running. Each of those is a step,
and the slot goes to the step that best explains the script.
"""

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.process import SECOND

# A wrapper that ends later than this after a failed step has tolerated the failure.
_AT_ONCE = SECOND // 2
_CLEARLY_LARGER = 1.5


def after_exec(job: JobEvidence, step: Member) -> Member | None:
    """Return the slot's new rank after a step has started, or None if it stays the same."""
    rank = _rank_of(job, step)
    if not rank:
        return None
    if rank.alive:
        return step if rank.process.is_wrapper else None
    if not any(member.role == "wrapper" and member.alive for member in job.seated(step.seat)):
        return None
    # What runs after a kill is cleaning up, unless it is the same command tried again.
    return step if not _was_killed(job, rank) or step.command == rank.command else None


def after_sample(job: JobEvidence, step: Member) -> Member | None:
    rank = _rank_of(job, step)
    if not rank or not rank.alive or not rank.memory or not step.memory:
        return None
    return step if step.memory.anon > _CLEARLY_LARGER * rank.memory.anon else None


def after_kill(job: JobEvidence, step: Member) -> Member | None:
    """Return the killed step if it was the larger, which no sample may have shown yet."""
    rank = _rank_of(job, step)
    at_death = next((sent.memory for sent in reversed(step.signals) if sent.memory), None)
    if not rank or not at_death or not _was_killed(job, step) or _was_killed(job, rank):
        return None
    return step if not rank.memory or at_death.anon > _CLEARLY_LARGER * rank.memory.anon else None


def after_exit(job: JobEvidence, member: Member) -> Member | None:
    """Return the slot's new rank after a step or the wrapper has ended, or None."""
    if not member.seat or not member.exit or not (rank := _rank_of(job, member)):
        return None
    family = list(job.seated(member.seat))
    if member is rank and member.is_step:
        stopped = _was_stopped_by_script(job, member)
        if member.exit.status and not stopped:
            return None
        others = [other for other in family if other.alive and other.is_step]
        wrappers = [
            other for other in family if other.alive and other.role == "wrapper" and stopped
        ]
        return next(iter(others + wrappers), None)
    if member.key != member.seat.first or member.exit.code is None or _was_killed(job, rank):
        return None

    passed_on = [
        other
        for other in family
        if other.is_step
        and other.exit
        and member.exit.code
        and _shell_status(other) == member.exit.code
    ]
    if passed_on:
        failed = [step for step in passed_on if not _was_stopped_by_script(job, step)] or passed_on
        return max(failed, key=lambda step: step.exit.time or 0 if step.exit else 0)
    end = rank.exit
    tolerated = end and end.code and (member.exit.time or 0) - (end.time or 0) > _AT_ONCE
    return member if tolerated else None


def _rank_of(job: JobEvidence, member: Member) -> Member | None:
    return next((other for other in job.seated(member.seat) if other.role == "rank"), None)


def _shell_status(step: Member) -> int | None:
    assert step.exit
    return 128 + step.exit.signal if step.exit.signal else step.exit.code


def _was_killed(job: JobEvidence, step: Member) -> bool:
    return bool(step.exit and step.exit.signal) and not _was_stopped_by_script(job, step)


def _was_stopped_by_script(job: JobEvidence, step: Member) -> bool:
    """Whether its own script stopped it, without having been asked to stop."""
    senders = {sent.sender.process.key for sent in step.signals if sent.sender}
    return any(
        member.key in senders and member.process.is_shell and not member.signals
        for member in job.seated(step.seat)
    )
