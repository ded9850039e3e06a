"""Keeps one user from holding all of the reading threads.

A job can make a read of its memory wait for ever, by mapping a file that it serves itself.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from rankwatch.daemon.background import READ_DEADLINE, Background

T = TypeVar("T")

THREADS_OF_A_USER = 2


class Shares:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._free: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(THREADS_OF_A_USER)
        )

    async def call(
        self, uid: int, read: Callable[..., T], *arguments: object, deadline: float = READ_DEADLINE
    ) -> T | None:
        """None when it did not get its turn and return in time."""
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(self._in_turn(uid, read, *arguments), deadline)
        return None

    async def _in_turn(self, uid: int, read: Callable[..., T], *arguments: object) -> T:
        free = self._free[uid]
        await free.acquire()
        reading = self._background.start(read, *arguments)
        # The thread is taken until the read returns, however long ago it was given up.
        reading.add_done_callback(lambda _: free.release())
        return await asyncio.shield(reading)
