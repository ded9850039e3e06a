"""What the engine needs of an evidence tier."""

from typing import Protocol

from rankwatch.model.events import Event
from rankwatch.model.process import ProcessKey
from rankwatch.model.record import Record


class TierUnavailable(Exception):
    """The message says why, and completes 'eBPF is unavailable: ...'."""


class Interest(Record):
    """What a source looks for."""

    variables: frozenset[str]  # the only ones that are kept
    rank_markers: frozenset[str]  # a process with one of these may be a rank
    whole_node: bool  # otherwise only the trees given to `watch`


class Source(Protocol):
    tier: str

    def fileno(self) -> int:
        """Readable while events wait."""

    def read(self) -> list[Event]:
        """Never blocks."""

    def watch(self, key: ProcessKey, descendants: bool) -> None:
        """A process that has already gone yields an Exited event."""

    def unwatch(self, key: ProcessKey) -> None:
        """Has no effect on a process that is watched with its descendants."""

    def lost(self) -> int:
        """How many events have been dropped so far."""

    def close(self) -> None: ...
