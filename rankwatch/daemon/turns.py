"""The limits on what one user can ask of the daemon. See docs/protocol.md."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from weakref import WeakValueDictionary

from rankwatch.model.errors import Unreachable

MAX_CONNECTIONS_OF_A_USER = 256
MAX_UNREAD_BYTES_OF_A_USER = 16 << 20
# Less than a client's default timeout, so that it learns the reason.
LONGEST_WAIT_FOR_A_TURN = 5.0

Turn = Callable[[], AbstractAsyncContextManager[None]]


class Turns:
    """A user has one costly request under way at a time, so users alternate."""

    def __init__(self) -> None:
        self.refusals = 0
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._connections: Counter[int] = Counter()
        self._unread: Counter[int] = Counter()

    @contextmanager
    def connection(self, uid: int) -> Iterator[None]:
        if self._connections[uid] >= MAX_CONNECTIONS_OF_A_USER:
            raise self._refusal(f"you have over {MAX_CONNECTIONS_OF_A_USER} connections open")
        with _counted(self._connections, uid, 1):
            yield

    @contextmanager
    def unread(self, uid: int, size: int) -> Iterator[None]:
        with _counted(self._unread, uid, size):
            yield

    @asynccontextmanager
    async def turn(self, uid: int) -> AsyncIterator[None]:
        lock = self._locks.setdefault(uid, asyncio.Lock())
        # Not wait_for, which before Python 3.12 can lose a lock that it got as the time ran out.
        taking = asyncio.ensure_future(lock.acquire())
        try:
            if not (await asyncio.wait([taking], timeout=LONGEST_WAIT_FOR_A_TURN))[0]:
                raise self._refusal("too many of your requests are waiting; ask fewer at once")
            if self._unread[uid] > MAX_UNREAD_BYTES_OF_A_USER:
                raise self._refusal("your other connections are not reading their replies")
            yield
        finally:
            if not taking.cancel():
                lock.release()

    def _refusal(self, reason: str) -> Unreachable:
        self.refusals += 1
        return Unreachable(reason)


@contextmanager
def _counted(counter: Counter[int], uid: int, amount: int) -> Iterator[None]:
    counter[uid] += amount
    try:
        yield
    finally:
        counter[uid] -= amount
        if not counter[uid]:
            del counter[uid]
