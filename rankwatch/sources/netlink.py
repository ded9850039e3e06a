"""The netlink tier: as procfs, but the kernel's process connector reports each fork, exec and exit.

Messages get lost in a storm. Exits still come through pidfds then, and /proc is read again.
"""

import contextlib
import errno
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from rankwatch.model.events import Event
from rankwatch.model.evidence import INITIAL_PID_NAMESPACE
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable, WatchFilter
from rankwatch.sources.kernel_log import can_read_kernel_log
from rankwatch.sources.procfs import FULL_ROUND_INTERVAL, QUIET_INTERVAL, ProcfsSource

FORK, EXEC, EXIT = 0x1, 0x2, 0x80000000
# After the netlink and the connector headers: kind, CPU, time and the first four numbers.
_EVENT = struct.Struct("=36xI4xQ4I")
_LISTEN = 1
_SO_RCVBUFFORCE = 33
_BUFFER = 8 << 20
_MAX_AT_ONCE = 1024
_DEADLINE = 5.0

# The connector tells of an exit just after the pidfd does.
_AFTER_THE_PIDFD = SECOND // 2
_MAX_WAITING = 1 << 14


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
            raise TierUnavailable(
                msg("cannot subscribe to the kernel's process connector: {reason}", reason=reason)
            ) from None
        self._socket.setblocking(False)
        with contextlib.suppress(OSError):
            size = int(os.environ.get("RANKWATCH_NETLINK_BUFFER") or _BUFFER)
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)
        if not self._hears_this_process():
            self.close()
            raise TierUnavailable(
                msg("the kernel's process connector reports nothing in a container")
            )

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
            if any(notice.process == os.getpid() for notice in self.read()):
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


def netlink_obstacle() -> str | None:
    if not proc.has_capability(proc.CAP_NET_ADMIN):
        return msg("it needs root, with CAP_NET_ADMIN")
    if proc.pid_namespace("self") != INITIAL_PID_NAMESPACE:
        return msg("it needs the host's pid namespace")
    if b"cn_proc" not in (proc.read_file("/proc/net/connector") or b""):
        return msg("it needs the host's network namespace, and CONFIG_PROC_EVENTS")
    return None if can_read_kernel_log() else msg("it needs to read /dev/kmsg")


class NetlinkSource(ProcfsSource):
    tier = "netlink"

    def __init__(self, watch_filter: WatchFilter) -> None:
        if obstacle := netlink_obstacle():
            raise TierUnavailable(obstacle)
        self._connector = Connector()
        self._news: deque[int] = deque()  # the pids to look at
        self._dropped = self._repaired = 0
        self._exits: dict[int, Notice] = {}
        self._pids: dict[int, ProcessKey] = {}  # of the watched
        self._awaited: dict[ProcessKey, int] = {}  # since when
        self._family: set[int] = set()  # forked by the watched, and not yet looked at
        super().__init__(watch_filter)
        self._ready.register(self._connector.fileno(), select.EPOLLIN)

    def read(self) -> list[Event]:
        with self._lock:
            for notice in self._connector.read():
                self._take(notice)
            self.has_backlog = self._connector.has_backlog
        return super().read()

    def watch(self, key: ProcessKey, descendants: bool) -> None:
        with self._lock:
            super().watch(key, descendants)
            if key in self._watched:
                self._pids[key.pid] = key

    def lost(self) -> int:
        return self._connector.overflows + self._dropped

    def close(self) -> None:
        super().close()
        self._connector.close()

    def _take(self, notice: Notice) -> None:
        pid, key = notice.process, self._pids.get(notice.process)
        if notice.kind == EXIT:
            # A thread that ends by itself has status 0, and those of a dying process all have its.
            known = self._exits.get(pid)
            if key and (notice.status or notice.thread == pid) and not (known and known.status):
                self._exits[pid] = notice
                if key in self._awaited:
                    self._record_exit(key)
            return
        if notice.kind == EXEC:
            self._exits.pop(pid, None)
        is_ours = any(
            relative in self._pids or relative in self._family for relative in (pid, notice.parent)
        )
        if notice.thread != pid or not (
            is_ours or (notice.kind == EXEC and self._filter.whole_node)
        ):
            return
        if len(self._news) >= _MAX_WAITING:
            self._dropped += 1
            return
        if is_ours:
            self._family.add(pid)
        self._news.append(pid)
        self._nudge.set()

    def _forget(self, key: ProcessKey) -> None:
        super()._forget(key)
        self._awaited.pop(key, None)
        if self._pids.get(key.pid) == key:
            del self._pids[key.pid]
            self._exits.pop(key.pid, None)

    def _before_exec(self, key: ProcessKey) -> None:
        """Leave exits to `read`, which takes their exact times from the kernel's notices first."""

    def _on_exit(self, key: ProcessKey) -> None:
        pidfd = self._watched[key].pidfd
        if key.pid in self._exits or pidfd is None or super()._ending(key)[1] is not None:
            self._record_exit(key)
        elif key not in self._awaited:
            self._awaited[key] = time.monotonic_ns()
            self._ready.unregister(pidfd)

    def _ending(self, key: ProcessKey) -> tuple[int, int | None]:
        now, status = super()._ending(key)
        notice = self._exits.get(key.pid)
        if notice and notice.status and status in (None, notice.status):
            return min(notice.time, now), notice.status
        return self._awaited.get(key, now), 0 if notice and status is None else status

    def _discover(self, now: float, in_full: bool) -> None:
        if in_full or self.lost() > self._repaired:
            self._repaired = self.lost()
            self._notice_new_pids(now)
        while self._news:
            pid = self._news.popleft()
            if found := proc.stat(pid):
                if parent := proc.stat(found.parent):
                    self._notice(parent, now)
                self._examine(pid, now)
            with self._lock:
                self._family.discard(pid)
        with self._lock:
            for key, since in list(self._awaited.items()):
                if time.monotonic_ns() - since > _AFTER_THE_PIDFD:
                    self._record_exit(key)

    def _interval(self) -> float:
        return QUIET_INTERVAL if self._watched else FULL_ROUND_INTERVAL
