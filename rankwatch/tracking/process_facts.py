"""Records each process's stacks, output, failed system calls and signals, and clock steps."""

from collections.abc import Collection
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM

from rankwatch.model.events import (
    ClockStepped,
    CoreDumped,
    LastMomentsEvent,
    Progressed,
    Refused,
    Signalled,
    StacksSampled,
    StackTaken,
    Wrote,
)
from rankwatch.model.evidence import JobEvidence, Member, Node
from rankwatch.model.last_moments import Output, ThreadStack
from rankwatch.model.process import SECOND, ProcessKey, Signal
from rankwatch.model.redaction import is_closed
from rankwatch.model.text import shifted
from rankwatch.tracking.registry import Registry
from rankwatch.tracking.requests import Request, Save

MAX_STACKS = 24
MAX_FAILED_SYSCALLS = 16

MAX_SIGNALS_OF_A_NUMBER = 6
_STOP_REQUESTS = (SIGHUP, SIGINT, SIGQUIT, SIGTERM)
_PASSED_ON_WITHIN = 2 * SECOND

# Smaller changes are noise from reading two clocks.
_NOTICEABLE = 10**9


def record_last_moments(job: JobEvidence, member: Member, event: LastMomentsEvent) -> None:
    """Record a process's stack, output, progress, core dump or failed system call."""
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
            record.refusals = [*record.refusals[1 - MAX_FAILED_SYSCALLS :], event.refusal]


def record_slurm_message(jobs: Collection[JobEvidence], event: Wrote) -> None:
    """Give Slurm's reason to the jobs that the process which wrote it has signalled."""
    for job in jobs if (message := slurm_message(event.output)) else ():
        senders = (sent.sender for member in job.members.values() for sent in member.signals)
        if any(
            sender and sender.process.key == event.key and sender.process.is_slurm
            for sender in senders
        ):
            job.slurm_message = message


def slurm_message(output: Output) -> str | None:
    """Return the line in which slurmstepd says why it cancels a job. Nothing else tells."""
    return next((line for line in reversed(output.lines) if " CANCELLED AT " in line), None)


def _worth_keeping(stack: ThreadStack) -> tuple[bool, int]:
    return stack.is_main or stack.signal not in (0, 9), stack.time


class Relays:
    """Credits a signal that was only passed on to its original sender."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.received: dict[ProcessKey, dict[int, Signal]] = {}  # by each `run`

    def credit_original_sender(self, event: Signalled) -> Signalled:
        sent = event.signal
        if event.key in self.received:
            self.received[event.key][sent.number] = sent
        if not sent.sender:
            return event
        sender = sent.sender.process.key
        original = self.received.get(sender, {}).get(sent.number) or self._behind(event, sender)
        if not original:
            return event
        return event.replace(signal=sent.replace(origin=original.origin, sender=original.sender))

    def _behind(self, event: Signalled, sender: ProcessKey) -> Signal | None:
        """Return the signal that a job's own starter passed on, as deepspeed or a trap does."""
        targets = self._registry.memberships(event.key)
        outer = self._registry.in_slot(sender)
        if not outer or not any(
            job.within == outer[0].id and sender not in job.members for job, _ in targets
        ):
            return None
        requests = [
            sent
            for sent in outer[1].signals
            if sent.number in _STOP_REQUESTS and event.signal.time - sent.time <= _PASSED_ON_WITHIN
        ]
        return requests[0] if requests else None


def remember_signal(member: Member, sent: Signal) -> None:
    alike = [earlier for earlier in member.signals if earlier.number == sent.number]
    if len(alike) >= MAX_SIGNALS_OF_A_NUMBER:
        member.signals.remove(alike[0])
    member.signals.append(sent)


def follow_clock(node: Node, jobs: Collection[JobEvidence], event: ClockStepped) -> list[Request]:
    """Give the node its new clock, and move the times of its running jobs with it."""
    step = event.clock_offset - node.clock_offset
    node.boot_time, node.clock_offset = event.boot_time, event.clock_offset
    for job in jobs:
        follow_step(job, step)
    return [Save(job) for job in jobs if not job.ended]


def follow_step(job: JobEvidence, step: int) -> None:
    """Move all of the job's times with the clock, so that they stay in their order."""
    if abs(step) < _NOTICEABLE or job.ended:
        return
    job.started += step
    for member in job.members.values():
        if member.clock_offset is not None:
            member.clock_offset += step
    job.warnings = [warning.replace(time=shifted(warning.time, step)) for warning in job.warnings]
