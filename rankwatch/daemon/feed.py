"""The latest events, and those that the store has not taken, for all readers alike.

Nothing is kept for a reader, who comes with a position and gets a page.
"""

import asyncio
import logging
import struct
import time
from collections import deque

from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.feed import FeedEntry, Position
from rankwatch.model.listings import EventRow
from rankwatch.store import Store

log = logging.getLogger(__name__)

# So many that a reader seldom needs the store, not even after a restart.
KEPT_OF_THE_SAVED = 64
MAX_UNSAVED = 2048
_MAX_WORKERS = 256
_PID = struct.Struct("<QI")


class Feed:
    """The latest events in memory, in the order of their cursors."""

    def __init__(self, store: Store | None) -> None:
        self.entries: deque[FeedEntry] = deque()
        self.floor = Position(0, 0)  # what lies behind it is in `entries`
        self.dropped: dict[int, Position] = {}  # by uid: the last that was never saved
        try:
            self.entries.extend(store.end_of_feed(KEPT_OF_THE_SAVED) if store else [])
        except Unreachable as error:
            log.warning("%s", error)
            self.floor = Position(time.time_ns(), 0)
        if len(self.entries) == KEPT_OF_THE_SAVED:
            self.floor = self.entries.popleft().position
        self._previous_epoch = self.entries[-1].position.epoch if self.entries else 0
        self._started = time.time_ns()
        self._last = Position(max(self._started, self._previous_epoch + 1), 0)
        self.grown = asyncio.Event()  # replaced each time, so that nobody has to clear it

    def add(self, job: JobEvidence, event: EventRow) -> EventRow:
        """Append the event, and return it with its cursor."""
        self._last = Position(self._last.epoch, max(time.time_ns(), self._last.moment + 1))
        event = event.replace(cursor=self._last.cursor)
        self.entries.append(FeedEntry(self._last, job.owner, event, _pids_of(job)))
        while len(self.entries) > (KEPT_OF_THE_SAVED if self.entries[0].saved else MAX_UNSAVED):
            oldest = self.entries.popleft()
            self.floor = max(self.floor, oldest.position)
            if not oldest.saved:
                self.dropped[oldest.uid] = oldest.position
        self.grown.set()
        self.grown = asyncio.Event()
        return event

    def unsaved(self) -> list[FeedEntry]:
        """Return what the store lacks. The store's thread calls it too, hence the copy."""
        return [entry for entry in self.entries.copy() if not entry.saved]

    def repeats_a_death(self, event: EventRow) -> bool:
        """Whether an earlier watcher's last word on the job was the same."""
        for entry in reversed(self.entries):
            last = entry.event
            if (last.job, last.kind) == (event.job, event.kind):
                inherited = entry.position.epoch != self._last.epoch
                return inherited and (last.pid, last.cause) == (event.pid, event.cause)
        return False

    def position_at(self, moment: int | None) -> Position:
        """Return the position of a moment, or with None of now. Later events lie behind it."""
        now = time.time_ns()
        if moment is not None and moment < self._started:
            return Position(self._previous_epoch, max(moment, 0))
        self._last = Position(self._last.epoch, max(self._last.moment, now))
        return self._last if moment is None else Position(self._last.epoch, min(moment, now))

    def within_reach(self, position: Position) -> Position:
        """Return the position, or this watcher's start for one from another watcher's future."""
        return Position(self._last.epoch, 0) if position > self._last else position


def has_pid(entry: FeedEntry, pid: int, namespace: int | None) -> bool:
    return (namespace, pid) in _PID.iter_unpack(entry.pids)


def _pids_of(job: JobEvidence) -> bytes:
    workers = list(job.with_role("worker"))[-_MAX_WORKERS:]
    views = set()
    members = [*job.with_role("launcher", "rank", "wrapper"), *workers]
    for process in filter(None, [job.run_root, *(member.process for member in members)]):
        views.add((job.node.pid_namespace, process.key.pid))
        if process.pid_namespace and process.ns_pid:
            views.add((process.pid_namespace, process.ns_pid))
    return b"".join(_PID.pack(*view) for view in views)
