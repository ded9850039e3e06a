"""Finds what a verdict would hide: earlier errors, and the failures before a restart."""

from collections.abc import Iterator
from signal import SIGTERM
from typing import NamedTuple

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.explain import explain_alone
from rankwatch.diagnosis.job_cases import JobCases
from rankwatch.diagnosis.links import is_victim
from rankwatch.diagnosis.principal import was_cleaned_up
from rankwatch.diagnosis.raised import (
    could_follow_a_workers_death,
    could_not_reach_a_peer,
    is_its_own,
    other_tracebacks,
    says_nothing,
)
from rankwatch.diagnosis.rules.exceptions import describe_raise
from rankwatch.diagnosis.symptoms import PROMPTLY
from rankwatch.model.last_moments import STEPS_TO_SURVIVE, Traceback
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND
from rankwatch.model.report import OtherError, PastFailure
from rankwatch.model.text import duration, gist, headline, printable, timestamp

_LINE = 120


class _Error(NamedTuple):
    time: int
    pid: int
    summary: str
    is_a_death: bool = False


def weigh_other_errors(ends: JobCases, root: Case) -> OtherError | None:
    """Return the earliest error that the verdict does not explain, and that was not survived.

    Failing that, the earliest that was. A close one that may be the real cause weakens the verdict.
    """
    job, until = ends.job, root.ended_at or root.time or 0
    errors = sorted(each for each in _errors(ends, root) if each.time <= until)
    open_ended = [each for each in errors if job.steps_after(each.time) < STEPS_TO_SURVIVE]
    if not errors or not root.verdict:
        return None
    error = (open_ended or errors)[0]
    rivals = [
        each
        for each in open_ended
        if until - each.time <= PROMPTLY and (each.is_a_death or says_nothing(root))
    ]
    if rivals and (root.raised or says_nothing(root)) and root.verdict.confidence == "observed":
        error, root.verdict.confidence = rivals[0], "inferred"
        lead = duration((until - error.time) / SECOND)
        root.verdict.missing.append(
            msg("Whether the error {duration} earlier caused this failure.", duration=lead)
        )
    when = timestamp(error.time + job.node.clock_offset)
    return OtherError(when, error.pid or None, error.summary, survived=not open_ended)


def _errors(ends: JobCases, root: Case) -> Iterator[_Error]:
    told = {each for each in ends.cases if each.member.role != "worker" or ends.fails_job(each)}
    explained = {
        raised.text for each in told for raised in (each.raised, each.raised_later) if raised
    }

    def is_news(printed: Traceback) -> bool:
        is_echo = printed.type.endswith("ChildFailedError")
        is_late = printed.script == "over" and not printed.from_the_top  # from an exit handler
        return printed.text not in explained and is_its_own(printed) and not (is_echo or is_late)

    for case in ends.everyone:
        if case.attempt not in (ends.job.attempt, None):
            continue
        if case not in told and case.member.role == "worker" and case.time and case.failed:
            yield from _of_a_worker(case)
        for printed in filter(is_news, other_tracebacks(case)):
            # mpirun and tee repeat what others wrote.
            if printed is not case.raised and case.member.process.is_interpreter:
                what = describe_raise(printed) if printed.thread else _printed(printed)
                summary = msg("{process} {predicate}", process=case.title, predicate=what)
                yield _Error(printed.time, case.key.pid, summary)
    for printed in filter(is_news, ends.job.other_tracebacks):
        error = headline(printed.type, printed.message)
        yield _Error(printed.time, 0, msg("The job printed {error}", error=error))
    # Without probes a command that fails at once is not seen, but what it wrote is.
    # An error of the network follows PyTorch's own warnings about it, which are no news.
    output = None if could_not_reach_a_peer(root) else root.member.output
    if root.raised and could_follow_a_workers_death(root.raised) and output and root.time:
        for line in output.error_lines[:1] if not ends.job.node.sees_signals else ():
            if root.raised.type.rpartition(".")[2] not in line:
                line = printable(gist(line, _LINE))
                yield _Error(root.time, 0, msg('The job printed "{line}"', line=line))


def _of_a_worker(case: Case) -> Iterator[_Error]:
    assert case.time
    if was_cleaned_up(case):
        return
    if is_victim(case) or case.raised:
        yield _Error(case.time, case.key.pid, explain_alone(case).summary, is_a_death=True)
    elif case.exit_code and case.member.output and case.member.output.error_lines:
        line = printable(gist(case.member.output.error_lines[-1], _LINE))
        summary = msg('{program} failed: "{line}"', program=case.program, line=line)
        yield _Error(case.time, case.key.pid, summary)


def _printed(printed: Traceback) -> str:
    return msg("printed {error}", error=headline(printed.type, printed.message))


def past_failures(ends: JobCases) -> list[PastFailure]:
    """Return the first failure of each earlier attempt, and those that a script outlived."""
    job = ends.job
    failures = {
        attempt: case
        for case in reversed(ends.cases)
        if (attempt := case.attempt) is not None and attempt < job.attempt
        if ends.fails_job(case) and not case.follows
    }
    commands = [rank.command for rank in job.current_ranks]
    outlived = [
        case
        for case in ends.everyone
        if case.is_helper and case.failed and not was_cleaned_up(case) and not ends.fails_job(case)
        if case.member.command in commands or case.member.progress
        if not job.ran_beside_hosted(case.member) and case.exit_signal != SIGTERM
    ]
    return [
        PastFailure(
            timestamp(case.time + job.node.clock_offset) if case.time else None,
            case.key.pid,
            verdict.cause,
            verdict.summary,
            retried=not case.is_helper or case.member.command in commands,
        )
        for case in sorted((*failures.values(), *outlived), key=lambda each: each.time or 0)
        for verdict in [case.verdict or explain_alone(case)]
    ]
