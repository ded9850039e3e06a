"""The procfs tier: finds processes by polling /proc and learns of their exits from pidfds.

It needs no privileges, and it sees no signals.
"""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from signal import SIGKILL

from rankwatch import linux
from rankwatch.model.events import Event, Exited
from rankwatch.model.process import ProcessExit, ProcessKey
from rankwatch.model.record import Record
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.existing_processes import as_executed, runs_python
from rankwatch.sources.memory.cgroups import OomCounters

# A new process is likely to exec soon, so it is looked at in every round for a while.
YOUNG_SECONDS = 2.0
BUSY_INTERVAL = 0.01
QUIET_INTERVAL = 0.05
FULL_ROUND_INTERVAL = 1.0
# A process that has not run has not executed. But it can have been moved to another cgroup, and a
# sandbox may count CPU time only in ticks.
_LONGEST_UNEXAMINED = 30.0

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")  # the mask, and at the end the wait status


class _Watched(Record):
    descendants: bool
    pidfd: int | None
    oom_kills_before: int | None


class _Seen(Record):
    key: ProcessKey
    since: float
    parent: int
    layout: bytes | None = None
    # When that layout was last read, and its CPU time just before.
    examined: float = 0.0
    cpu_time: int | None = None


class ProcfsSource:
    tier = "procfs"
    inspector = None
    has_backlog = False

    def __init__(self, watch_filter: WatchFilter) -> None:
        self._filter = watch_filter
        self._lock = threading.RLock()
        self._watched: dict[ProcessKey, _Watched] = {}
        self._by_pidfd: dict[int, ProcessKey] = {}
        self._without_pidfd: set[ProcessKey] = set()
        self._seen: dict[int, _Seen] = {}
        self._young: deque[_Seen] = deque()
        self._events: deque[Event] = deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._ready = select.epoll()
        self._ready.register(self._wake, select.EPOLLIN)
        self._counters = OomCounters()
        self._closed = False
        self._nudge = threading.Event()
        self._newest_pid: list[bytes] = []
        self._busy_until = 0.0
        # A thread, since reading a command line blocks while its process is stuck in the kernel.
        threading.Thread(target=self._poll_forever, name="procfs", daemon=True).start()

    def fileno(self) -> int:
        return self._ready.fileno()

    def read(self) -> list[Event]:
        with self._lock:
            self._take_exits()
            events = list(self._events)
            self._events.clear()
            if events:
                os.eventfd_read(self._wake)
        return events

    def watch(self, key: ProcessKey, descendants: bool) -> None:
        with self._lock:
            if known := self._watched.get(key):
                known.descendants |= descendants
                return
            try:
                pidfd = linux.pidfd_open(key.pid)
            except OSError:  # gone; or before Linux 5.3, where polling has to do
                pidfd = None
            if not proc.is_alive(key, or_zombie=True):
                if pidfd is not None:
                    os.close(pidfd)
                self._emit(Exited(key, ProcessExit(time.monotonic_ns(), None)))
                return
            self._watched[key] = _Watched(descendants, pidfd, proc.node_oom_kills())
            self._counters.follow(key)
            self._busy_until = time.monotonic() + YOUNG_SECONDS
            self._nudge.set()
            if pidfd is None:
                self._without_pidfd.add(key)
            else:
                self._by_pidfd[pidfd] = key
                self._ready.register(pidfd, select.EPOLLIN)

    def unwatch(self, key: ProcessKey) -> None:
        with self._lock:
            if key in self._watched and not self._watched[key].descendants:
                self._forget(key)

    def lost(self) -> int:
        return 0

    def close(self) -> None:
        self._closed = True

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        os.eventfd_write(self._wake, 1)

    def _forget(self, key: ProcessKey) -> None:
        self._counters.forget(key)
        self._without_pidfd.discard(key)
        pidfd = self._watched.pop(key).pidfd
        if pidfd is not None:
            del self._by_pidfd[pidfd]
            os.close(pidfd)

    def _take_exits(self, but: ProcessKey | None = None) -> None:
        for descriptor, _ in self._ready.poll(0):
            if (key := self._by_pidfd.get(descriptor)) and key != but:
                self._on_exit(key)

    def _before_exec(self, key: ProcessKey) -> None:
        """Report waiting exits first, or a script's last step would seem to overlap its next."""
        self._take_exits(but=key)

    def _on_exit(self, key: ProcessKey) -> None:
        self._record_exit(key)

    def _ending(self, key: ProcessKey) -> tuple[int, int | None]:
        """Its time and its status."""
        status, pidfd = _zombie_status(key), self._watched[key].pidfd
        if status is None and pidfd is not None:
            status = _reaped_status(pidfd)
        return time.monotonic_ns(), status

    def _record_exit(self, key: ProcessKey) -> None:
        end = ProcessExit(*self._ending(key))
        if end.status is None or end.signal == SIGKILL:
            before, after = self._watched[key].oom_kills_before, proc.node_oom_kills()
            end.node_oom_kills = None if before is None or after is None else after - before
            end.counted_kill, end.cgroup_oom_kills = self._counters.at_exit(key)
        self._forget(key)
        self._emit(Exited(key, end))

    def _poll_forever(self) -> None:
        last_full_round = 0.0
        while not self._closed:
            self._nudge.wait(self._interval())
            self._nudge.clear()
            now = time.monotonic()
            if full := now - last_full_round > FULL_ROUND_INTERVAL:
                last_full_round = now
            with self._lock:
                self._counters.read(full)
            self._discover(now, full)
            while self._young and now - self._young[0].since >= YOUNG_SECONDS:
                self._young.popleft()
            for seen in list(self._seen.values() if full else self._young):
                is_due = now - seen.since < YOUNG_SECONDS or seen.key in self._watched
                if is_due and self._may_have_changed(seen, now):
                    self._examine(seen.key.pid, now)
                    if full:
                        self._follow_cgroup(seen.key)
            self._poll_for_exits()

    def _follow_cgroup(self, key: ProcessKey) -> None:
        with self._lock:
            if key in self._watched:
                self._counters.follow(key)

    def _interval(self) -> float:
        return BUSY_INTERVAL if time.monotonic() < self._busy_until else QUIET_INTERVAL

    def _discover(self, now: float, in_full: bool) -> None:
        previous = self._newest_pid
        self._newest_pid = (proc.read_file("/proc/loadavg") or b"").split()[-1:]
        if in_full or self._newest_pid != previous:
            self._notice_new_pids(now)

    def _notice_new_pids(self, now: float) -> None:
        current = set(proc.pids())
        for pid in self._seen.keys() - current:
            del self._seen[pid]
        new = [found for found in map(proc.stat, current - self._seen.keys()) if found]
        for found in sorted(new, key=lambda found: (found.key.start, found.key.pid)):
            self._notice(found, now)

    def _notice(self, found: proc.Stat, now: float) -> _Seen:
        seen = self._seen.get(found.key.pid)
        if not seen or seen.key != found.key:
            seen = self._seen[found.key.pid] = _Seen(found.key, now, found.parent)
            self._young.append(seen)
        seen.parent = found.parent
        return seen

    def _may_have_changed(self, seen: _Seen, now: float) -> bool:
        """Whether to read its /proc/PID/stat. Finding that out does not touch its memory."""
        if self._seen.get(seen.key.pid) is not seen:
            return False
        # Without its parent it has got a new one, which may be followed.
        parent = None if self._filter.whole_node else self._seen.get(seen.parent)
        if parent and not self._follows(seen.key) and not self._follows(parent.key):
            return False
        is_recent = now - seen.examined < _LONGEST_UNEXAMINED
        return not (is_recent and seen.cpu_time and seen.cpu_time == linux.cpu_time(seen.key.pid))

    def _examine(self, pid: int, now: float) -> None:
        cpu_time, found = linux.cpu_time(pid), proc.stat(pid)
        if not found or found.exited:
            return
        seen = self._notice(found, now)
        if found.layout == seen.layout:
            seen.examined, seen.cpu_time = now, cpu_time
            return
        parent = self._seen.get(found.parent)
        followed = self._follows(found.key) or bool(parent and self._follows(parent.key))
        if not (followed or self._filter.whole_node):
            return
        if followed:
            self.watch(found.key, descendants=True)
        variables = proc.variables(pid, self._filter.variables)
        wanted = followed or not self._filter.rank_markers.isdisjoint(variables)
        event = as_executed(found, variables) if wanted or runs_python(found) else None
        after = proc.stat(pid)
        # In the middle of an exec the layout is zero or changing; the next round gets it whole.
        if not after or after.layout != found.layout or found.layout.endswith(b" 0"):
            return
        seen.layout, seen.examined, seen.cpu_time = found.layout, now, cpu_time
        if event:
            with self._lock:
                if not followed or found.key in self._watched:
                    self._before_exec(found.key)
                    self._emit(event)
                    self.watch(found.key, descendants=wanted)
                    self._counters.follow(found.key)

    def _follows(self, key: ProcessKey) -> bool:
        watched = self._watched.get(key)
        return bool(watched and watched.descendants)

    def _poll_for_exits(self) -> None:
        with self._lock:
            for key in list(self._without_pidfd):
                if not proc.is_alive(key):
                    self._on_exit(key)


def _zombie_status(key: ProcessKey) -> int | None:
    """Returns a zombie's wait status, which is readable only until the parent reaps it."""
    found = proc.stat(key.pid)
    if not found or found.key != key or not found.exited:
        return None
    # The status reads as 0 without the access that a namespace link needs too.
    permitted = found.exit_status or proc.pid_namespace(key.pid)
    return found.exit_status if permitted else None


def _reaped_status(pidfd: int) -> int | None:
    """Returns the wait status that a pidfd keeps since Linux 6.15."""
    info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None
