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
    """These functions return the new rank, if the slot changes hands."""
    rank = _rank_of(job, step)
    if not rank:
        return None
    if rank.alive:
        return step if rank.process.is_wrapper else None
    if not any(each.role == "wrapper" and each.alive for each in job.seated(step.seat)):
        return None
    # What runs after a kill is cleaning up, unless it is the same command tried again.
    return step if not _was_killed(job, rank) or step.command == rank.command else None


def after_sample(job: JobEvidence, step: Member) -> Member | None:
    rank = _rank_of(job, step)
    if not rank or not rank.alive or not rank.memory or not step.memory:
        return None
    return step if step.memory.anon > _CLEARLY_LARGER * rank.memory.anon else None


def after_kill(job: JobEvidence, step: Member) -> Member | None:
    """It can be killed before any sample has shown that it is the larger."""
    rank = _rank_of(job, step)
    at_death = next((each.memory for each in reversed(step.signals) if each.memory), None)
    if not rank or not at_death or not _was_killed(job, step) or _was_killed(job, rank):
        return None
    return step if not rank.memory or at_death.anon > _CLEARLY_LARGER * rank.memory.anon else None


def after_exit(job: JobEvidence, member: Member) -> Member | None:
    if not member.seat or not member.exit or not (rank := _rank_of(job, member)):
        return None
    family = list(job.seated(member.seat))
    if member is rank and member.is_step:
        stopped = _was_stopped_by_script(job, member)
        if member.exit.status and not stopped:
            return None
        others = [each for each in family if each.alive and each.is_step]
        wrappers = [each for each in family if each.alive and each.role == "wrapper" and stopped]
        return next(iter(others + wrappers), None)
    if member.key != member.seat.first or member.exit.code is None or _was_killed(job, rank):
        return None

    passed_on = [
        each
        for each in family
        if each.is_step
        and each.exit
        and member.exit.code
        and _shell_status(each) == member.exit.code
    ]
    if passed_on:
        failed = [each for each in passed_on if not _was_stopped_by_script(job, each)] or passed_on
        return max(failed, key=lambda each: each.exit.time or 0 if each.exit else 0)
    end = rank.exit
    tolerated = end and end.code and (member.exit.time or 0) - (end.time or 0) > _AT_ONCE
    return member if tolerated else None


def _rank_of(job: JobEvidence, member: Member) -> Member | None:
    return next((each for each in job.seated(member.seat) if each.role == "rank"), None)


def _shell_status(step: Member) -> int | None:
    assert step.exit
    return 128 + step.exit.signal if step.exit.signal else step.exit.code


def _was_killed(job: JobEvidence, step: Member) -> bool:
    return bool(step.exit and step.exit.signal) and not _was_stopped_by_script(job, step)


def _was_stopped_by_script(job: JobEvidence, step: Member) -> bool:
    """Stopped by its own script, which had not been asked to stop."""
    senders = {each.sender.process.key for each in step.signals if each.sender}
    return any(
        each.key in senders and each.process.is_shell and not each.signals
        for each in job.seated(step.seat)
    )
