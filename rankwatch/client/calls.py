"""The calls that take several requests, without their I/O, so that both clients share them.

A plan yields what to do next, and is sent the result or thrown the error.
"""

from __future__ import annotations

import time

from rankwatch.model.errors import BadRequest, LostDaemon, NoDaemon
from rankwatch.model.listings import EventPage, EventRow
from rankwatch.model.report import Report
from rankwatch.model.requests import FollowEvents, Why

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, TypeAlias, TypeVar

    T = TypeVar("T")
    # Seconds to pause, or a request and the type of its result.
    Step: TypeAlias = float | tuple[Why | FollowEvents, type]
    Plan: TypeAlias = Generator[Step, Any, T]

FOREVER = float("inf")
# A long wait is made of short ones, so that a daemon that hangs is noticed.
LONGEST_WAIT = 30.0
RESTART_TIMEOUT = 60.0
_RESTART_PAUSE = 0.1


def why(pid: int | None, job: str | None, wait: float) -> Plan[Report]:
    deadline = time.monotonic() + (FOREVER if wait is True else _seconds("wait", wait))
    was_there = False
    while True:
        report, early = yield from _ask(Why(pid, job), Report, deadline, was_there)
        if early or time.monotonic() >= deadline:
            return report
        was_there = True


class Reader:
    """A place in the stream of events."""

    def __init__(
        self, after: str | None, job: str | None, pid: int | None, timeout: float | None
    ) -> None:
        self.cursor = after
        self._since: int | None = None
        self._job, self._pid = job, pid
        self._timeout = FOREVER if timeout is None else _seconds("timeout", timeout)
        self._unread: list[EventRow] = []
        self._fetched = after  # the cursor behind `_unread`
        self._was_there = False

    def begin_later(self) -> None:
        """Begins the stream now, without waiting for the daemon."""
        self._since = time.time_ns()

    def begin(self) -> Plan[None]:
        yield from self._fetch(time.monotonic())

    def next(self) -> Plan[EventRow | None]:
        deadline = time.monotonic() + self._timeout
        while not self._unread:
            yield from self._fetch(deadline)
            if not self._unread and time.monotonic() >= deadline:
                return None
        event = self._unread.pop(0)
        self.cursor = event.cursor
        return event

    def _fetch(self, deadline: float) -> Plan[None]:
        request = FollowEvents(self._fetched, self._since, self._job, self._pid)
        page, _ = yield from _ask(request, EventPage, deadline, self._was_there)
        self._unread, self._fetched, self._was_there = page.events, page.cursor, True
        if not page.events:
            self.cursor = page.cursor


def _ask(
    request: Why | FollowEvents, result_type: type[T], deadline: float, was_there: bool
) -> Plan[tuple[T, bool]]:
    """Returns the reply, and whether it came early. A daemon that was there may restart."""
    missing_since = None
    while True:
        asked = time.monotonic()
        wait = min(max(deadline - asked, 0.0), LONGEST_WAIT)
        try:
            result = yield request.replace(wait=wait), result_type
            return result, time.monotonic() - asked < wait
        except (NoDaemon, LostDaemon) as error:
            now, was_there = time.monotonic(), was_there or isinstance(error, LostDaemon)
            if missing_since is None or now - asked > 1:  # it was back for a while
                missing_since = now
            if not was_there or now >= min(deadline, missing_since + RESTART_TIMEOUT):
                raise
        yield _RESTART_PAUSE


def _seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise BadRequest(f"{name} must be a number of seconds, not {value!r:.40}")
    return value
