"""Reads the sources' events as they come, at a pace that leaves time for answers."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from rankwatch.model.events import Event
from rankwatch.sources.base import Source
from rankwatch.sources.kernel_log import KernelLog

MAX_READS_TO_SETTLE = 8
MAX_READS_IN_A_STORM = 2
MAX_READS_OF_A_BACKLOG = 128
# A read of so many events may follow an overflow.
LARGE_READ = 100
# An answer takes many rounds of the event loop, and a storm would put a long read into each.
LONG_READ_SECONDS = 0.05
REST_SECONDS = 0.02


class EventReader:
    """Reads the source and the kernel log whenever either has events."""

    def __init__(
        self, source: Source, with_oom_kills: bool, take: Callable[[list[Event]], None]
    ) -> None:
        self._source, self._take = source, take
        self._kernel_log = None
        with contextlib.suppress(OSError):
            self._kernel_log = KernelLog(with_oom_kills=with_oom_kills)
        self._loop = asyncio.get_running_loop()
        self._rest: asyncio.TimerHandle | None = None
        self._loop.add_reader(source.fileno(), self.read)
        if self._kernel_log:
            self._loop.add_reader(self._kernel_log.fileno(), self.read)

    def read(self) -> int:
        """Pass on the events that are waiting. Return how many there were."""
        start = time.monotonic()
        events = self._source.read() + (self._kernel_log.read() if self._kernel_log else [])
        if events:
            self._take(events)
        if len(events) >= LARGE_READ and time.monotonic() - start >= LONG_READ_SECONDS:
            self._begin_rest()
        return len(events)

    def read_soon(self) -> None:
        self._loop.call_soon(self._read_unless_resting)

    def catch_up(self) -> None:
        """Read until nothing is waiting, or for a bounded time in a storm."""
        emptied = 0
        for _ in range(MAX_READS_OF_A_BACKLOG):
            count = self.read()
            # Events can give rise to a few more, but a storm that goes on must not be chased.
            emptied += not self._source.has_backlog
            most = MAX_READS_IN_A_STORM if count >= LARGE_READ else MAX_READS_TO_SETTLE
            if emptied >= most or not (count or self._source.has_backlog):
                return

    def _read_unless_resting(self) -> None:
        if not self._rest:
            self.read()

    def _begin_rest(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._loop.remove_reader(self._source.fileno())
        self._rest = self._loop.call_later(REST_SECONDS, self._end_rest)

    def _end_rest(self) -> None:
        self._rest = None
        self._loop.add_reader(self._source.fileno(), self.read)
        self.read()
