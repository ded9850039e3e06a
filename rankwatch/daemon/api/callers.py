"""Who is on the socket, and the limits on what one user can ask. See docs/protocol.md."""

import asyncio
import select
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from rankwatch.model.clusters import cgroups_in, container_in, owner_of_pod
from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import Node
from rankwatch.model.lookup import MAX_PID, Caller
from rankwatch.model.messages import msg
from rankwatch.model.process import Process
from rankwatch.sources import proc
from rankwatch.sources.pods import membership_of

MAX_CONNECTIONS_OF_A_USER = 256
MAX_UNREAD_BYTES_OF_A_USER = 16 << 20
# Less than a client's default timeout, so that it learns the reason.
LONGEST_WAIT_FOR_A_TURN = 5.0

# Only root can start a process there.
_SHIPPER = "/system.slice/rankwatch-fleet.service"

Turn = Callable[[], AbstractAsyncContextManager[None]]

T = TypeVar("T")


class UserRequestLimits:
    """A user has one costly request under way at a time, so users alternate."""

    def __init__(self) -> None:
        self.refused = 0
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._connections: Counter[int] = Counter()
        self._unread: Counter[int] = Counter()

    @contextmanager
    def connection(self, uid: int) -> Iterator[None]:
        if self._connections[uid] >= MAX_CONNECTIONS_OF_A_USER:
            raise self._refuse(
                msg("you have over {number} connections open", number=MAX_CONNECTIONS_OF_A_USER)
            )
        with _counted(self._connections, uid, 1):
            yield

    @contextmanager
    def unread(self, uid: int, size: int) -> Iterator[None]:
        with _counted(self._unread, uid, size):
            yield

    @asynccontextmanager
    async def turn(self, uid: int) -> AsyncIterator[None]:
        """Wait for the user's turn, or refuse a user who has too much waiting or unread."""
        lock = self._locks.setdefault(uid, asyncio.Lock())
        # Not wait_for, which before Python 3.12 can lose a lock that it got as the time ran out.
        taking = asyncio.ensure_future(lock.acquire())
        try:
            if not (await asyncio.wait([taking], timeout=LONGEST_WAIT_FOR_A_TURN))[0]:
                raise self._refuse(msg("too many of your requests are waiting; ask fewer at once"))
            if self._unread[uid] > MAX_UNREAD_BYTES_OF_A_USER:
                raise self._refuse(msg("your other connections are not reading their replies"))
            yield
        finally:
            if not taking.cancel():
                lock.release()

    def _refuse(self, reason: str) -> Unreachable:
        self.refused += 1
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


def identify(node: Node, pid: int, uid: int) -> Caller:
    """Return who is calling. On a node that can have pods, that also depends on its cgroup."""
    caller = Caller(uid, pid, proc.pid_namespace(pid))
    if not node.has_pods:
        return caller
    membership = membership_of(pid)
    if membership is None:  # it has left its connection to another process, and can be anyone
        return caller.replace(pod=owner_of_pod(""))
    if container := container_in(membership):
        if node.is_foreign(container):
            return caller.replace(pod=owner_of_pod(container.pod_uid))
        return caller.replace(reads_node=True)
    return caller.replace(reads_node=_SHIPPER in cgroups_in(membership))


def process_meant(caller: Caller, pid: int) -> Process | None:
    """Return the process, or zombie, that has this pid in the caller's namespace. Can block."""
    if not caller.pid_namespace or not 0 < pid <= MAX_PID:
        return None
    if caller.pid_namespace == proc.pid_namespace("self"):
        return _described(pid)
    neighbours = (
        other for other in proc.pids() if proc.pid_namespace(other) == caller.pid_namespace
    )
    return next(
        (process for process in map(_described, neighbours) if process and process.ns_pid == pid),
        None,
    )


async def while_connected(writer: asyncio.StreamWriter, waiting: Coroutine[Any, Any, T]) -> T:
    """Await `waiting`, unless the caller hangs up: its connection counts against its user."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(waiting)
    try:
        if writer.is_closing():  # its descriptor may be another's by now
            raise ConnectionResetError
        with select.epoll() as hang_up:
            # A caller that has only closed its writing half still wants the answer.
            hang_up.register(writer.get_extra_info("socket").fileno(), select.EPOLLHUP)
            loop.add_reader(hang_up.fileno(), task.cancel)
            try:
                await asyncio.wait([task])
            finally:
                loop.remove_reader(hang_up.fileno())
    finally:
        task.cancel()
    if task.cancelled():
        raise ConnectionResetError
    return task.result()


def _described(pid: int) -> Process | None:
    found = proc.stat(pid)
    return proc.process(found) if found else None
