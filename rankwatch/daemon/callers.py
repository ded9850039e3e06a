"""What is known of whoever is on the socket: what it means by a pid, and that it is still there."""

import asyncio
import select
from collections.abc import Coroutine
from typing import Any, TypeVar

from rankwatch.model.lookup import MAX_PID, Caller
from rankwatch.model.process import Process
from rankwatch.sources import proc

T = TypeVar("T")


def process_meant(caller: Caller, pid: int) -> Process | None:
    """The one that has this pid in the caller's namespace, also as a zombie. Can block."""
    if not caller.pid_namespace or not 0 < pid <= MAX_PID:
        return None
    if caller.pid_namespace == proc.pid_namespace("self"):
        return _described(pid)
    neighbours = (each for each in proc.pids() if proc.pid_namespace(each) == caller.pid_namespace)
    return next((each for each in map(_described, neighbours) if each and each.ns_pid == pid), None)


async def while_connected(writer: asyncio.StreamWriter, waiting: Coroutine[Any, Any, T]) -> T:
    """Gives up when the caller does, whose connections would otherwise count against its user."""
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
