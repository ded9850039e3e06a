"""Whether something with rank variables is really a job.

Variables are inherited. Where a shell exports them, or a script sets them for itself, every `git`
or `uname` that it runs looks like a rank. Such a job is tentative until it proves to be more.
"""

from signal import SIGPIPE

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.process import CLOCK_TICK, SECOND
from rankwatch.tracking.discovery import candidate_is_a_job

_LONG_LIVED = 2 * SECOND


def has_proved_itself(job: JobEvidence, now: int) -> bool:
    if job.discovered:
        return candidate_is_a_job(job, now)
    ranks = list(job.with_role("rank"))
    if len({each.seat.values.rank for each in ranks if each.seat}) > 1:
        return True
    launcher = job.launcher_member
    if any(_was_killed(each, launcher) for each in ranks):
        return True
    if job.inside_interpreter:
        failed = launcher and launcher.exit and launcher.exit.code
        return bool(failed) and any(
            each.process.is_interpreter and each.exit and each.exit.code for each in ranks
        )
    started = now + job.node.clock_offset - job.node.boot_time - _LONG_LIVED
    return any(
        each.process.is_interpreter
        or each.process.is_shell
        or (each.alive and each.key.start * CLOCK_TICK < started)
        for each in ranks
    )


def only_hosted_others(job: JobEvidence, inner: list[JobEvidence]) -> bool:
    """Whether a job of one was just the script around real jobs, and adds nothing to them."""
    inner = [each for each in inner if job.uid in (0, each.uid)]  # those that its owner can see
    if job.launcher or not inner:
        return False
    members = list(job.with_role("rank", "wrapper"))
    exits = [member.exit for member in members if member.exit and member.exit.status]
    if any(each.signal for each in exits):
        return False
    inner_failed = any(
        member.exit and member.exit.status
        for each in inner
        for member in each.with_role("rank", "launcher")
    )
    return not exits or inner_failed


def _was_killed(rank: Member, launcher: Member | None) -> bool:
    if not rank.exit or rank.exit.signal in (None, SIGPIPE):
        return False
    if launcher and launcher.process.is_interpreter:  # as it may end a helper
        return all(
            not each.sender or each.sender.process.key != launcher.key for each in rank.signals
        )
    return True
