"""The netlink tier: as procfs, but told of each process and exit status instead of polling.

Messages get lost in a storm. Exits still come through pidfds then, and /proc is read again.
"""

import select
import time
from collections import deque

from rankwatch.model.events import Event
from rankwatch.model.evidence import INITIAL_PID_NAMESPACE
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.base import Interest, TierUnavailable
from rankwatch.sources.connector import EXEC, EXIT, Connector, Notice
from rankwatch.sources.kernel_log import can_read_kernel_log
from rankwatch.sources.procfs import FULL_ROUND_INTERVAL, QUIET_INTERVAL, ProcfsSource

# The connector tells of an exit just after the pidfd does.
_AFTER_THE_PIDFD = SECOND // 2
_MAX_WAITING = 1 << 14


def netlink_obstacle() -> str | None:
    if not proc.has_capability(proc.CAP_NET_ADMIN):
        return "it needs root, with CAP_NET_ADMIN"
    if proc.pid_namespace("self") != INITIAL_PID_NAMESPACE:
        return "it needs the host's pid namespace"
    if b"cn_proc" not in (proc.read_file("/proc/net/connector") or b""):
        return "it needs the host's network namespace, and CONFIG_PROC_EVENTS"
    return None if can_read_kernel_log() else "it needs to read /dev/kmsg"


class NetlinkSource(ProcfsSource):
    tier = "netlink"

    def __init__(self, interest: Interest) -> None:
        if obstacle := netlink_obstacle():
            raise TierUnavailable(obstacle)
        self._connector = Connector()
        self._news: deque[int] = deque()  # the pids to look at
        self._dropped = self._repaired = 0
        self._exits: dict[int, Notice] = {}
        self._pids: dict[int, ProcessKey] = {}  # of the watched
        self._awaited: dict[ProcessKey, int] = {}  # since when
        self._family: set[int] = set()  # forked by the watched, and not yet looked at
        super().__init__(interest)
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
        is_ours = any(each in self._pids or each in self._family for each in (pid, notice.parent))
        if notice.thread != pid or not (
            is_ours or (notice.kind == EXEC and self._interest.whole_node)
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
                self._look_at(pid, now)
            with self._lock:
                self._family.discard(pid)
        with self._lock:
            for key, since in list(self._awaited.items()):
                if time.monotonic_ns() - since > _AFTER_THE_PIDFD:
                    self._record_exit(key)

    def _interval(self) -> float:
        return QUIET_INTERVAL if self._watched else FULL_ROUND_INTERVAL
