"""Work that can block, kept off the event loop and under a deadline."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)

READ_DEADLINE = 5.0
# How long an answer waits for what belongs in it, such as a user's name.
LOOKUP_DEADLINE = 0.25


class Background:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(8, "reader")
        self._slow_threads = ThreadPoolExecutor(4, "slow")
        self._tasks: set[asyncio.Task[None]] = set()
        self._lookups: set[asyncio.Task[None]] = set()

    def start(self, read: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, read, *arguments)

    def start_slow(self, read: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """For work that takes its time, and must not hold up the readings."""
        return asyncio.get_running_loop().run_in_executor(self._slow_threads, read, *arguments)

    async def call(
        self, read: Callable[..., T], *arguments: object, deadline: float = READ_DEADLINE
    ) -> T | None:
        """None when it did not return in time."""
        try:
            return await asyncio.wait_for(self.start(read, *arguments), deadline)
        except asyncio.TimeoutError:
            log.warning("%s did not return within %g s", read.__name__, deadline)
            return None

    def spawn(self, work: Coroutine[Any, Any, None], *, lookup: bool = False) -> asyncio.Task[None]:
        """Answers wait briefly for a `lookup`."""
        task = asyncio.create_task(work)
        (self._lookups if lookup else self._tasks).add(task)
        task.add_done_callback(self._finished)
        return task

    async def finish_lookups(self, deadline: float = LOOKUP_DEADLINE) -> None:
        if self._lookups:
            await asyncio.wait(self._lookups, timeout=deadline)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._lookups.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
