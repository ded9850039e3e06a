"""Keeps each process's stacks, output and refused system calls."""

from rankwatch.model.discretion import is_closed
from rankwatch.model.events import (
    CoreDumped,
    Progressed,
    Refused,
    RemainsEvent,
    StacksSampled,
    StackTaken,
    Wrote,
)
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.remains import Output, ThreadStack

MAX_STACKS = 24
MAX_REFUSALS = 16


def record_remains(job: JobEvidence, member: Member, event: RemainsEvent) -> None:
    # A launcher can be the user's own shell, and sudo runs as another user.
    if is_closed(job, member.process) or (not member.seat and member.process.is_shell):
        return
    match event:
        case StackTaken():
            member.stacks.append(event.stack)
            if len(member.stacks) > MAX_STACKS:
                member.stacks.remove(min(member.stacks, key=_worth_keeping))
        case StacksSampled() if member.doomed_at is None:
            member.sampled_stacks = event.stacks
        case Wrote():
            member.output = event.output
            member.progress = event.output.progress or member.progress
        case Progressed():
            member.progress = event.progress
        case CoreDumped():
            member.core = event.core
        case Refused() if member.seat and (record := job.seats.get(member.seat.first)):
            # A worker that was refused may well exit with 0, and leave its rank to fail.
            record.refusals = [*record.refusals[1 - MAX_REFUSALS :], event.refusal]


def slurm_message(output: Output) -> str | None:
    """slurmstepd's stderr is its job's, and has the only word of why it cancels one."""
    return next((each for each in reversed(output.lines) if " CANCELLED AT " in each), None)


def _worth_keeping(stack: ThreadStack) -> tuple[bool, int]:
    return stack.is_main or stack.signal not in (0, 9), stack.time
