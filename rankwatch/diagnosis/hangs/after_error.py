"""Finds the exception that a hang only followed from."""

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.explain import explain_alone
from rankwatch.diagnosis.hangs.timeouts import waited_to_meet
from rankwatch.diagnosis.job_cases import JobCases
from rankwatch.diagnosis.raised import first_in_chain, is_its_own, other_tracebacks
from rankwatch.model.causes import cause_info
from rankwatch.model.last_moments import Traceback
from rankwatch.model.messages import join, msg
from rankwatch.model.process import SECOND
from rankwatch.model.report import Stall

# A silence is dated from the last sign of life, which is known only roughly.
_ROUGHLY = SECOND


def blame_error_behind(ends: JobCases, root: Case, stall: Stall | None) -> Case:
    """Return the rank whose exception led to the root's hang or timeout, or else the root.

    It caught the exception and then blocked, or it waited in a `finally` clause.
    """
    assert root.verdict
    waited = cause_info(root.verdict.cause).family in ("hang", "timeout") or waited_to_meet(root)
    if not waited:
        return root
    silence = ends.job.silences.get(ends.job.attempt)
    for case in ends.cases:
        if case.member.role != "rank" or case.attempt != ends.job.attempt or not case.member.seat:
            continue
        holds_it_up = stall and case.member.seat.values.rank in stall.ranks
        error = _being_handled(case) or (
            holds_it_up and silence and last_error_of(case, silence.since)
        )
        if error:
            return _make_root(ends, case, error, root)
    return root


def last_error_of(case: Case, since: int) -> Traceback | None:
    """Return what it printed as its job fell silent, if no step came after that."""
    errors = [
        each
        for each in other_tracebacks(case)
        if each.time >= since - _ROUGHLY and not case.job.steps_after(each.time + _ROUGHLY // 2)
        if is_its_own(each)
    ]
    return errors[0] if errors else None


def _being_handled(case: Case) -> Traceback | None:
    for printed in other_tracebacks(case)[-1:]:
        first = first_in_chain(printed)
        if first and is_its_own(first) and not is_its_own(printed):
            return first
    return None


def _make_root(ends: JobCases, case: Case, error: Traceback, root: Case) -> Case:
    assert root.verdict
    then = root.verdict.summary
    case.raised, case.trigger, case.stood_at, case.left_by = error, None, [], None
    case.follows, case.failed = None, True
    timeline.put_before(case, root)
    case.verdict = explain_alone(case).replace(confidence="inferred")
    case.verdict.basis = [
        join([msg("The rank did not exit after this exception, and the job hung."), then])
    ]
    for other in ends.cases:
        if other is not case and (other is root or other.follows is root):
            other.follows = case
    ends.sort()
    return case
