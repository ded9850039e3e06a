"""Runs calls to the store one after another, and tells how long they take."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class StoreThread:
    """The one thread that uses the store. Calls run in the order in which they were started."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "store")
        self._busy_since: float | None = None
        self._seconds_done = 0.0

    @property
    def seconds_held(self) -> float:
        """How long the call that is running now has taken."""
        since = self._busy_since
        return time.monotonic() - since if since else 0.0

    @property
    def seconds_busy(self) -> float:
        """How long all calls so far have taken."""
        return self._seconds_done + self.seconds_held

    def submit(self, call: Callable[..., T], *arguments: object) -> Future[T]:
        def timed() -> T:
            self._busy_since = time.monotonic()
            try:
                return call(*arguments)
            finally:
                held, self._busy_since = self.seconds_held, None
                self._seconds_done += held

        return self._executor.submit(timed)

    def start(self, call: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(call, *arguments))
