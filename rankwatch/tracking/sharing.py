"""Keeps one copy of the records that evidence repeats. Nothing changes them afterwards.

In a restart loop they would be half of each job's size.
"""

from rankwatch.model.lookup import PastDeath
from rankwatch.model.process import SignalSender


class SharedRecords:
    def __init__(self) -> None:
        self._sender: SignalSender | None = None
        self._deaths: dict[tuple[object, ...], PastDeath] = {}

    def sender(self, sender: SignalSender | None) -> SignalSender | None:
        """Return the previous sender if this is the same, as when a launcher stops each rank."""
        if sender != self._sender:
            self._sender = sender
        return self._sender

    def deaths(self, deaths: list[PastDeath]) -> list[PastDeath]:
        """Return the list, with the previous list's records where they are the same."""
        keys = [(death.cause, death.seconds, death.step) for death in deaths]
        self._deaths = {
            key: self._deaths.get(key, death) for key, death in zip(keys, deaths, strict=True)
        }
        return [self._deaths[key] for key in keys]
