"""Which process holds a rank's slot, and so is sampled, while a script runs several interpreters.

A script may probe, prepare, train, evaluate and keep a monitor running. Each of those is a step.
Which of them its outcome is about is decided later, in diagnosis/principal.py.
"""

from rankwatch.model.evidence import JobEvidence, Member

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
    """Return the step if it has proved to be the trainer: by its progress, or else by its size."""
    rank = _rank_of(job, step)
    if not rank or (rank.alive and rank.progress):
        return None
    if step.progress:
        return step
    if not rank.alive or not rank.memory or not step.memory:
        return None
    return step if step.memory.anon > _CLEARLY_LARGER * rank.memory.anon else None


def after_kill(job: JobEvidence, step: Member) -> Member | None:
    """Return the killed step if it was the larger, which no sample may have shown yet."""
    rank = _rank_of(job, step)
    at_death = next((sent.memory for sent in reversed(step.signals) if sent.memory), None)
    if not rank or not at_death or not _was_killed(job, step) or _was_killed(job, rank):
        return None
    if rank.progress or not (rank.is_step or rank.process.is_wrapper):
        return None
    return step if not rank.memory or at_death.anon > _CLEARLY_LARGER * rank.memory.anon else None


def after_exit(job: JobEvidence, member: Member) -> Member | None:
    """Return the slot's new rank after a step or the wrapper has ended, or None."""
    if not member.seat or not member.exit or not (rank := _rank_of(job, member)):
        return None
    family = list(job.seated(member.seat))
    if member is rank and member.is_step:
        stopped = _was_stopped_by_script(job, member)
        if member.exit.status and not stopped and (member.progress or job.launcher):
            return None
        living = [other for other in family if other.alive]
        steps = [other for other in living if other.is_step and other.role == "worker"]
        wrappers = [
            other
            for other in living
            if other.role == "wrapper" and (stopped or other.process.is_interpreter)
        ]
        return next(iter(steps + wrappers[::-1]), None)
    if member.key != member.seat.first or not rank.alive:
        return None
    # The script has ended. What it leaves running is a helper, if something else did the work.
    worked = job.ran_beside_hosted(rank) or any(
        step.exit and (step.progress or (step.exit.status and member.exit.status))
        for step in family
        if step.is_step and not rank.progress
    )
    return member if worked else None


def _rank_of(job: JobEvidence, member: Member) -> Member | None:
    return next((other for other in job.seated(member.seat) if other.role == "rank"), None)


def _was_killed(job: JobEvidence, step: Member) -> bool:
    return bool(step.exit and step.exit.signal) and not _was_stopped_by_script(job, step)


def _was_stopped_by_script(job: JobEvidence, step: Member) -> bool:
    """Whether its own script stopped it, without having been asked to stop."""
    senders = {sent.sender.process.key for sent in step.signals if sent.sender}
    return any(
        member.key in senders and member.process.is_shell and not member.signals
        for member in job.seated(step.seat)
    )
