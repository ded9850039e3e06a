"""Says in a finding's `missing` what was dropped, or could not be read."""

from rankwatch.diagnosis.case import Case
from rankwatch.model.causes import cause_info
from rankwatch.model.evidence import Member
from rankwatch.model.process import SECOND, Omission
from rankwatch.model.redaction import is_closed
from rankwatch.model.text import duration

_OWN: dict[Omission, str] = {
    "output": "Some of its output: too many processes were writing.",
    "children": "Some of its child processes: its job had too many to watch.",
    "failed_call": "A system call that failed: another process's was being recorded.",
    "collectives": "Its collectives: too many ranks were being counted.",
    "system_calls": "Its output and failed calls: the probes on system calls were off.",
}
# Those of other processes that could hide an earlier failure.
_OF_OTHERS: dict[Omission, str] = {
    "output": "Some output of the job's other processes: too many were writing.",
    "children": "Some of the job's processes: it had too many to watch.",
}


def admit_omissions(cases: list[Case], root: Case | None) -> None:
    for case in cases:
        if case.verdict and (case.failed or case is root):
            own = [text for each, text in _OWN.items() if each in _omitted(case.member)]
            case.verdict.missing = [*case.verdict.missing, *own, *_missing_stack(case)]
    if not root or not root.verdict:
        return
    in_job = {each for member in root.job.members.values() for each in _omitted(member)}
    of_others = in_job - _omitted(root.member)
    root.verdict.missing += [text for each, text in _OF_OTHERS.items() if each in of_others]
    may_be_hidden = "children" in in_job and cause_info(root.verdict.cause).may_follow_a_kill
    if may_be_hidden and root.verdict.confidence == "observed":
        root.verdict.confidence = "inferred"


def _missing_stack(case: Case) -> list[str]:
    """Nothing is missing where the probes took a stack, of any thread, as it died."""
    member, around, has_probes = case.member, case.member.surroundings, case.job.node.sees_signals
    if member.stacks or is_closed(case.job, member.process):
        return []
    if around and around.unread_since:
        lasted = duration(((case.time or around.time) - around.unread_since) / SECOND)
        what = "stack" if has_probes else "stack and exact size"
        return [f"Its {what} in the last {lasted}: it was too near a limit to read."]
    was_due = has_probes and member.process.is_interpreter and case.exit_signal
    is_missing = "stack" in _omitted(member) or (was_due and not member.sampled_stacks)
    return ["Its Python stack, which could not be read."] if is_missing else []


def _omitted(member: Member) -> set[str]:
    return set(member.exit.omitted if member.exit else ())
