"""Keeps a process's signals, and credits one that was only passed on to its original sender."""

from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM

from rankwatch.model.events import Signalled
from rankwatch.model.evidence import Member
from rankwatch.model.process import SECOND, ProcessKey, Signal
from rankwatch.tracking.registry import Registry

MAX_SIGNALS_OF_A_NUMBER = 6
_STOP_REQUESTS = (SIGHUP, SIGINT, SIGQUIT, SIGTERM)
_PASSED_ON_WITHIN = 2 * SECOND


class Relays:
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
        """As when deepspeed's front process stops its launcher, or a script's trap its job."""
        targets = self._registry.memberships(event.key)
        outer = self._registry.seated(sender)
        if not outer or not any(
            job.within == outer[0].id and sender not in job.members for job, _ in targets
        ):
            return None
        requests = [
            each
            for each in outer[1].signals
            if each.number in _STOP_REQUESTS and event.signal.time - each.time <= _PASSED_ON_WITHIN
        ]
        return requests[0] if requests else None


def remember_signal(member: Member, sent: Signal) -> None:
    alike = [each for each in member.signals if each.number == sent.number]
    if len(alike) >= MAX_SIGNALS_OF_A_NUMBER:
        member.signals.remove(alike[0])
    member.signals.append(sent)
