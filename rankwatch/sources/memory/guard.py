"""Decides whether a read may hold a process's memory, as most reads of /proc/PID do.

An OOM victim that exits during such a read leaves its memory to the reader to free. Until that is
done the kernel sees no victim and no room, and kills a second process.
"""

import math
import os
import time
from functools import cached_property, lru_cache
from typing import NamedTuple

from rankwatch.sources import kernel_files
from rankwatch.sources.memory.hierarchy import MemoryHierarchy
from rankwatch.sources.memory.oom_scores import NEVER_KILLED, score_of

MIB = 1 << 20
# Bytes a second. A reading holds until growth at this rate could have used up its room.
_FASTEST_GROWTH = 16 << 30
# Seconds. A limit can be lowered, and a process moved.
_LONGEST_TRUST = 0.25
_BETWEEN_SEARCHES = 1.0
_SHARE_FOR_READINGS = 0.02
_SHARE_FOR_SEARCHES = 0.01
_MAX_REMEMBERED = 1024


def margin(limit: int, for_long: bool = False) -> int:
    """Returns the room below which a limit is close."""
    return min(limit // 10, 1024 * MIB) if for_long else min(limit // 20, 256 * MIB)


class Room(NamedTuple):
    cgroup: str | None  # None for the host
    limit: int
    free: int  # with what can be reclaimed; if that is plenty, perhaps less than all of it
    time: float
    holds_until: float


class Guard:
    """Safe for threads. It reads only files that hold no process's memory."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, bool], tuple[bool, float]] = {}
        self._rooms: dict[str | None, Room] = {}
        self._largest: dict[str | None, tuple[int, float]] = {}  # a pid, until the next search

    @cached_property
    def cgroups(self) -> MemoryHierarchy | None:
        return MemoryHierarchy.find()

    def allows(self, pid: int, for_long: bool = False) -> bool:
        """Whether the process cannot become an OOM victim during a read.

        `for_long` is for work that cannot ask again between its reads.
        """
        allowed, until = self._answers.get((pid, for_long), (False, 0.0))
        if time.monotonic() >= until:
            if len(self._answers) > _MAX_REMEMBERED:
                self._answers, self._rooms, self._largest = {}, {}, {}
            allowed, _ = self._answers[pid, for_long] = self._judge(pid, for_long)
        return allowed or _has_no_memory(pid)

    def limits_of(self, pid: int) -> list[Room]:
        """Returns the room under each of its cgroups' limits."""
        return [room for room in self._cgroup_rooms(pid) if room.limit]

    def shared_room(self, pid: int) -> float:
        """Returns the least room under the cgroup limits that this process shares with it."""
        own = {room.cgroup for room in self.limits_of(os.getpid())}
        shared = (room.free for room in (self.limits_of(pid) if own else ()) if room.cgroup in own)
        return min(shared, default=math.inf)

    def _judge(self, pid: int, for_long: bool) -> tuple[bool, float]:
        """Returns the answer, and until when it holds."""
        if pid == os.getpid():
            return True, time.monotonic() + _LONGEST_TRUST
        rooms = [self._room(None), *self._cgroup_rooms(pid)]
        for room in rooms:
            if room.free < margin(room.limit, for_long) and self._may_be_chosen(pid, room):
                # Long enough that one who reads several files notices if any was declined.
                return False, time.monotonic() + _LONGEST_TRUST
        return True, min(room.holds_until for room in rooms)

    def _cgroup_rooms(self, pid: int) -> list[Room]:
        membership = kernel_files.read_file(f"/proc/{pid}/cgroup") or b""
        return [self._room(path) for path in _lineage(self.cgroups, membership)]

    def _room(self, cgroup: str | None) -> Room:
        now, known = time.monotonic(), self._rooms.get(cgroup)
        if known and now < known.holds_until:
            return known
        start = time.thread_time()
        limit, free = self._read_room(cgroup)
        # Within the margin, the rest of it is what a process may still grow by.
        seconds = max(free - margin(limit), margin(limit)) / _FASTEST_GROWTH if limit else math.inf
        # A machine on which this reading is slow fills memory slowly too.
        seconds = max(seconds, (time.thread_time() - start) / _SHARE_FOR_READINGS)
        until = now + min(seconds, _LONGEST_TRUST)
        room = self._rooms[cgroup] = Room(cgroup, limit, free, now, until)
        return room

    def _read_room(self, cgroup: str | None) -> tuple[int, int]:
        """Returns the limit, which is 0 if there is none, and the room under it."""
        if cgroup is None or not self.cgroups:
            host = kernel_files.host_memory()
            return host.total + host.swap_total, host.available + host.swap_total - host.swap_used
        if not (limit := self.cgroups.limit(cgroup)):
            return 0, 0
        if (unused := limit - (self.cgroups.usage(cgroup) or 0)) > limit // 2:
            return limit, unused
        # Swap is left out: a cgroup's settings can forbid it in several ways.
        reading = self.cgroups.read(cgroup)
        return limit, max(reading.room - (reading.dirty or 0), unused)

    def _may_be_chosen(self, pid: int, room: Room) -> bool:
        """The kernel kills the largest, so one that cannot catch up with another is safe."""
        own = score_of(pid)
        if not own or own.adjustment == NEVER_KILLED:
            return not own
        largest, until = self._largest.get(room.cgroup, (0, 0.0))
        if (start := time.monotonic()) >= until:
            cgroups, path = self.cgroups, room.cgroup
            pids = cgroups.processes(path) if cgroups and path else kernel_files.pids()
            largest = max(pids, key=lambda each: _least_badness(each, room.limit), default=0)
            pause = max((time.monotonic() - start) / _SHARE_FOR_SEARCHES, _BETWEEN_SEARCHES)
            self._largest[room.cgroup] = largest, start + pause
        most = own.most + own.bias(room.limit) + margin(room.limit, for_long=True)
        return most >= _least_badness(largest, room.limit)


@lru_cache(_MAX_REMEMBERED)
def _lineage(cgroups: MemoryHierarchy | None, membership: bytes) -> list[str]:
    path = cgroups and cgroups.path_in(membership)
    return list(cgroups.lineage(path)) if cgroups and path else []


def _least_badness(pid: int, limit: int) -> float:
    score = score_of(pid)
    return score.least + score.bias(limit) if score and score.least else -math.inf


def _has_no_memory(pid: int) -> bool:
    """Whether it has gone or let go of its memory. Its link `exe` goes with that."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)
    return False


GUARD = Guard()
