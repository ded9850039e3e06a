"""The one thread that uses the store, which a sick disk can hold for good."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class StoreThread:
    """Calls run in the order in which they were started."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "store")
        self._busy_since: float | None = None

    @property
    def seconds_held(self) -> float:
        """By the call that is running now."""
        since = self._busy_since
        return time.monotonic() - since if since else 0.0

    def submit(self, call: Callable[..., T], *arguments: object) -> Future[T]:
        def timed() -> T:
            self._busy_since = time.monotonic()
            try:
                return call(*arguments)
            finally:
                self._busy_since = None

        return self._executor.submit(timed)

    def start(self, call: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(call, *arguments))
