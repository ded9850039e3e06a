"""Runs work that can block in threads, under a deadline and a quota for each user.

A job can make a read of its memory wait for ever, by mapping a file that it serves itself.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)

READ_DEADLINE = 5.0
# It includes the wait for a thread, behind the stacks of hundreds of ranks.
SLOW_READ_DEADLINE = 120.0
# How long an answer waits for what belongs in it, such as a user's name.
LOOKUP_DEADLINE = 0.25
MAX_STUCK_THREADS = 64
THREADS_OF_A_USER = 2  # in each pool


class _Threads:
    """A thread pool that is replaced once half of its threads are stuck, as on a dead mount."""

    def __init__(self, count: int, name: str, stuck_after: float) -> None:
        self._count, self._name, self._stuck_after = count, name, stuck_after
        self._executor = ThreadPoolExecutor(count, name)
        self._running: dict[object, tuple[float, ThreadPoolExecutor]] = {}

    def start(self, read: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        limit = time.monotonic() - self._stuck_after
        stuck = [owner for since, owner in self._running.copy().values() if since < limit]
        if 2 * stuck.count(self._executor) >= self._count and len(stuck) < MAX_STUCK_THREADS:
            self._executor.shutdown(wait=False)
            self._executor = ThreadPoolExecutor(self._count, self._name)
        executor, call = self._executor, object()

        def timed() -> T:
            self._running[call] = time.monotonic(), executor
            try:
                return read(*arguments)
            finally:
                del self._running[call]

        if len(stuck) >= MAX_STUCK_THREADS and stuck.count(executor) == self._count:
            return asyncio.wrap_future(Future())  # as if it had blocked too, without a queue
        return asyncio.wrap_future(executor.submit(timed))


class UserThreadQuota:
    """Lets each user hold only a few of a pool's threads."""

    def __init__(self, threads: "_Threads | Background") -> None:
        self._threads = threads
        self._free: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(THREADS_OF_A_USER)
        )

    async def call(
        self, uid: int, read: Callable[..., T], *arguments: object, deadline: float = READ_DEADLINE
    ) -> T | None:
        """Run `read` in one of the user's threads. None if it did not return in time."""
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(self._when_free(uid, read, *arguments), deadline)
        return None

    async def _when_free(self, uid: int, read: Callable[..., T], *arguments: object) -> T:
        free = self._free[uid]
        await free.acquire()
        reading = self._threads.start(read, *arguments)
        # The thread is taken until the read returns, however long ago it was given up.
        reading.add_done_callback(lambda _: free.release())
        return await asyncio.shield(reading)


class Background:
    """The engine's threads and tasks.

    Whatever touches a job's memory or files goes through `read` or `read_slowly`, with the uid
    whose quota it takes. `start`, `call` and `sample` are for what no job can hold up.
    """

    def __init__(self) -> None:
        self._threads = _Threads(8, "reader", READ_DEADLINE)
        self._samplers = _Threads(2, "sampler", READ_DEADLINE)
        self._readers = UserThreadQuota(self._threads)
        self._slow_readers = UserThreadQuota(_Threads(4, "slow", 6 * READ_DEADLINE))
        self._tasks: set[asyncio.Task[None]] = set()
        self._lookups: set[asyncio.Task[None]] = set()

    async def read(
        self, uid: int, read: Callable[..., T], *arguments: object, deadline: float = READ_DEADLINE
    ) -> T | None:
        """Run a read of a user's job in a thread. None if it did not return in time."""
        return await self._readers.call(uid, read, *arguments, deadline=deadline)

    async def read_slowly(self, uid: int, read: Callable[..., T], *arguments: object) -> T | None:
        """Like `read`, in other threads, for work that takes long and must not hold those up."""
        return await self._slow_readers.call(uid, read, *arguments, deadline=SLOW_READ_DEADLINE)

    def start(self, read: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return self._threads.start(read, *arguments)

    async def call(
        self, read: Callable[..., T], *arguments: object, deadline: float = READ_DEADLINE
    ) -> T | None:
        """Run it in a thread. None if it did not return in time."""
        return await _within(deadline, self.start(read, *arguments), read)

    async def sample(self, read: Callable[..., T], *arguments: object) -> T | None:
        """Like `call`, in threads that are kept for the periodic memory samples."""
        return await _within(READ_DEADLINE, self._samplers.start(read, *arguments), read)

    def spawn(self, work: Coroutine[Any, Any, None], *, lookup: bool = False) -> asyncio.Task[None]:
        """Run it as a task whose failure is logged. Answers wait briefly for a `lookup`."""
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


async def _within(deadline: float, result: asyncio.Future[T], read: Callable[..., T]) -> T | None:
    try:
        return await asyncio.wait_for(result, deadline)
    except asyncio.TimeoutError:
        log.warning("%s did not return within %g s", read.__name__, deadline)
        return None
