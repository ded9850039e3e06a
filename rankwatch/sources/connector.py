"""The kernel's process connector: every fork, exec and exit on the node, some of them lost."""

import contextlib
import errno
import os
import select
import socket
import struct
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from rankwatch.sources.base import TierUnavailable

FORK, EXEC, EXIT = 0x1, 0x2, 0x80000000
# After the netlink and the connector headers: kind, CPU, time and the first four numbers.
_EVENT = struct.Struct("=36xI4xQ4I")
_LISTEN = 1
_SO_RCVBUFFORCE = 33
_BUFFER = 8 << 20
_MAX_AT_ONCE = 1024
_DEADLINE = 5.0


class Notice(NamedTuple):
    kind: int
    time: int
    process: int
    thread: int
    parent: int = 0  # of a fork
    status: int = 0  # of an exit


class Connector:
    """pyroute2 subscribes. Its decoder is slow for a node's every event, and raises on a process
    name that is not UTF-8, so the few numbers that are needed are unpacked here."""

    def __init__(self) -> None:
        self.overflows = 0
        self.has_backlog = False
        subscribed: Future[socket.socket] = Future()
        # pyroute2 runs an event loop of its own, which it cannot do inside the engine's.
        threading.Thread(target=_subscribe, args=[subscribed], daemon=True).start()
        try:
            self._socket = subscribed.result(_DEADLINE * 6)
        except Exception as error:
            reason = getattr(error, "strerror", None) or repr(error)
            raise TierUnavailable(f"the kernel's process connector refused: {reason}") from None
        self._socket.setblocking(False)
        with contextlib.suppress(OSError):
            size = int(os.environ.get("RANKWATCH_NETLINK_BUFFER") or _BUFFER)
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)
        if not self._hears_this_process():
            self.close()
            raise TierUnavailable("the kernel's process connector reports nothing in a container")

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[Notice]:
        notices, self.has_backlog = [], True
        for _ in range(_MAX_AT_ONCE):
            try:
                message, (sender, _) = self._socket.recvfrom(256)
            except BlockingIOError:
                self.has_backlog = False
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self.overflows += 1
                continue
            if sender != 0 or len(message) < _EVENT.size:  # only the kernel is believed
                continue
            kind, when, first, second, third, fourth = _EVENT.unpack_from(message)
            if kind == FORK:
                notices.append(Notice(kind, when, fourth, third, parent=second))
            elif kind in (EXEC, EXIT):
                notices.append(Notice(kind, when, second, first, status=third))
        return notices

    def close(self) -> None:
        self._socket.close()

    def _hears_this_process(self) -> bool:
        """The kernel ignores some subscriptions without a word."""
        deadline = time.monotonic() + _DEADLINE
        while time.monotonic() < deadline:
            threading.Thread(target=int).start()
            select.select([self._socket], [], [], 0.1)
            if any(each.process == os.getpid() for each in self.read()):
                return True
        return False


def _subscribe(result: "Future[socket.socket]") -> None:
    try:
        from pyroute2.netlink import NLMSG_DONE
        from pyroute2.netlink.connector import cn_proc

        connector = cn_proc.ProcEventSocket()
        try:
            connector.bind()
            request = cn_proc.proc_event_control()
            request.update(idx=cn_proc.CN_IDX_PROC, val=cn_proc.CN_VAL_PROC, len=4, action=_LISTEN)
            # Not control(), which waits for ever where no answer comes.
            connector.put(request, NLMSG_DONE, msg_flags=0, msg_seq=0)
            channel = socket.socket(fileno=os.dup(connector.fileno()))
        finally:
            connector.close()
        result.set_result(channel)
    except Exception as error:
        result.set_exception(error)
