"""`events --follow`: from the daemon, and from the own store for what `run` watches alone."""

import select
import sys
import time
from collections.abc import Iterator

from rankwatch.cli.lookup import own_store
from rankwatch.cli.output import as_json, complain, paint_for, show
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.errors import Unreachable
from rankwatch.model.feed import Position
from rankwatch.model.listings import EventRow
from rankwatch.model.messages import msg
from rankwatch.query.reports import MAX_ROWS
from rankwatch.render.listings import render_events

# Longer than most restarts of the daemon, which then pass without a word.
_QUIET_SECONDS = 3.0
_POLL_SECONDS = 0.5
_FIRST_BATCH = 16


def follow(limit: int, json: bool) -> None:
    follower, paint = _Follower(), paint_for(sys.stdout)

    def print_event(event: EventRow) -> None:
        show(as_json(event, indent=None) if json else render_events([event], paint), sys.stdout)

    recent = follower.begin(limit)
    for event in recent:
        print_event(event)
    if not recent:
        complain(msg("no events so far; waiting for one"))
    while not _reader_has_left():
        for event in follower.more():
            print_event(event)


class _Follower:
    """A daemon and `run` may share a store, so either source can repeat the other's events."""

    def __init__(self) -> None:
        self._client = NodeClient()
        self._known: set[str] = set()  # cursors
        self._began = time.time_ns()
        # Before every event of a daemon that starts from now on.
        self._cursor: str | None = Position(self._began, 0).cursor
        self._has_daemon = True

    def begin(self, limit: int) -> list[EventRow]:
        try:
            # Opened first, so that an event in between is in both and not in neither.
            stream = self._client.events(timeout=0)
            recent = self._client.recent_events(limit)
            meanwhile = list(stream)
        except NoDaemon as absent:
            recent = own_store(absent).recent_events(limit)
            self._has_daemon = False
            complain(msg("{problem}; following what `rankwatch run` records", problem=absent))
            return list(self._unknown(recent))
        self._cursor = stream.cursor
        newest = list(self._unknown(meanwhile))
        return [*self._unknown(recent), *newest]

    def more(self) -> Iterator[EventRow]:
        """Ends after a quiet moment."""
        try:
            stream = self._client.events(self._cursor, timeout=_QUIET_SECONDS)
            if not self._has_daemon:
                self._has_daemon = True
                complain(msg("following the daemon"))
            for event in stream:
                self._cursor = event.cursor
                yield from [event] if event.kind == "gap" else self._unknown([event])
            self._cursor = stream.cursor
        except Unreachable as error:
            if self._has_daemon:
                self._has_daemon = False
                complain(
                    msg(
                        "{problem}; following what `rankwatch run` records until the daemon is "
                        "back",
                        problem=error,
                    )
                )
            time.sleep(_POLL_SECONDS)
        # Also beside a daemon, since a `run` that began without it goes on alone.
        yield from self._unknown(self._stored())

    def _stored(self) -> list[EventRow]:
        try:
            store = own_store(NoDaemon())
            events = store.recent_events(_FIRST_BATCH)
            if len(events) == _FIRST_BATCH and self._is_new(events[0]):
                events = store.recent_events(MAX_ROWS)
        except Unreachable:  # there is none yet, or it is busy
            return []
        return [event for event in events if self._is_new(event)]

    def _is_new(self, event: EventRow) -> bool:
        is_later = Position.of_cursor(event.cursor).moment >= self._began
        return is_later and event.cursor not in self._known

    def _unknown(self, events: list[EventRow]) -> Iterator[EventRow]:
        for event in events:
            if event.cursor not in self._known:
                self._known.add(event.cursor)
                yield event


def _reader_has_left() -> bool:
    """Whether stdout's reader is gone, as with `| head -1`. The next write may be days away."""
    poll = select.poll()
    poll.register(1, 0)
    return bool(poll.poll(0))
