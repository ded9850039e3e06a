"""Says in a finding's `missing` what was dropped, or could not be read."""

from rankwatch.diagnosis.case import Case
from rankwatch.model.causes import cause_info
from rankwatch.model.evidence import Member
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, Omission
from rankwatch.model.redaction import is_closed
from rankwatch.model.text import duration

_OWN: dict[Omission, str] = {
    "output": msg("Some of its output: too many processes were writing."),
    "children": msg("Some of its child processes: the job had too many to watch."),
    "failed_call": msg(
        "One of its failed system calls: rankwatch was busy recording another process."
    ),
    "collectives": msg("Its collectives: there were too many ranks to count them all."),
    "system_calls": msg("Its output and failed system calls: the probes on system calls were off."),
}
# Those of other processes that could hide an earlier failure.
_OF_OTHERS: dict[Omission, str] = {
    "output": msg("Some output of the job's other processes: too many were writing."),
    "children": msg("Some of the job's processes: there were too many to watch."),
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
        if has_probes:
            return [
                msg(
                    "Its stack in the last {duration}: memory was too near the limit to read it.",
                    duration=lasted,
                )
            ]
        return [
            msg(
                "Its stack and exact size in the last {duration}: memory was too near the limit "
                "to read them.",
                duration=lasted,
            )
        ]
    was_due = has_probes and member.process.is_interpreter and case.exit_signal
    is_missing = "stack" in _omitted(member) or (was_due and not member.sampled_stacks)
    return [msg("Its Python stack, which could not be read.")] if is_missing else []


def _omitted(member: Member) -> set[str]:
    return set(member.exit.omitted if member.exit else ())
