"""Reads memory figures from cgroup v1 and v2, and ties counted OOM kills to dying processes.

The kernel counts a kill just before it sends the signal, and names no victim. A large process then
takes seconds to exit, so the time of its exit would be no guide.
"""

import os
import re
import time
from collections.abc import Iterator
from signal import SIGKILL
from typing import NamedTuple

from rankwatch.model.memory import NO_LIMIT, CgroupReading
from rankwatch.model.process import SECOND, CountedKill, ProcessKey
from rankwatch.sources import proc

_PRESSURE = re.compile(rb"some avg10=([\d.]+)")

# From the count to the signal, on a busy machine.
_TO_THE_SIGNAL = SECOND // 4
# From hitting a limit to the count. The kernel prints a long report in between.
_TO_THE_COUNT = 10 * SECOND
_EXITING = 0x4


class _Names(NamedTuple):
    usage: str
    peak: str
    prefix: bytes  # of the statistics that include descendants
    anon: bytes
    dirty: bytes


_UNIFIED = _Names("memory.current", "memory.peak", b"", b"anon", b"file_dirty")
_LEGACY = _Names("memory.usage_in_bytes", "memory.max_usage_in_bytes", b"total_", b"rss", b"dirty")


class MemoryHierarchy:
    """The mounted cgroup tree that has the memory controller. Paths are as in /proc/PID/cgroup."""

    def __init__(self, mount_point: str, mount_root: str, unified: bool) -> None:
        self._mount_point = mount_point
        # In a container the mount shows only part of the tree.
        self._mount_root = mount_root.rstrip("/")
        self.unified = unified

    @classmethod
    def find(cls) -> "MemoryHierarchy | None":
        mounts = proc.mounts(os.getpid())
        legacy = [
            mount for mount in mounts if mount.filesystem == "cgroup" and "memory" in mount.options
        ]
        found = legacy or [mount for mount in mounts if mount.filesystem == "cgroup2"]
        return cls(found[0].point, found[0].root, unified=not legacy) if found else None

    def path_in(self, membership: bytes) -> str | None:
        """Returns the memory cgroup that `membership`, the content of /proc/PID/cgroup, names."""
        for line in os.fsdecode(membership).split("\n")[:-1]:
            _, controllers, path = line.split(":", 2)
            if not controllers if self.unified else "memory" in controllers.split(","):
                return path
        return None

    def lineage(self, path: str) -> Iterator[str]:
        """The cgroup and its visible ancestors, innermost first."""
        while self._folder(path):
            yield path
            if path == "/":
                return
            path = os.path.dirname(path)

    def limit(self, path: str) -> int | None:
        limit = self._number(path, "memory.max" if self.unified else "memory.limit_in_bytes")
        return limit if limit is not None and limit < NO_LIMIT else None

    def dies_together(self, path: str) -> bool:
        return self._number(path, "memory.oom.group") == 1

    def oom_kills(self, path: str) -> int | None:
        """Returns the number of OOM kills since the cgroup was made."""
        file = "memory.events" if self.unified else "memory.oom_control"
        return self._count(path, file, b"oom_kill")

    def limit_hits(self, path: str) -> int | None:
        """How often its own limit set off the OOM killer. v1 counts mere reclaim as well."""
        if self.unified:
            own = self._count(path, "memory.events.local", b"oom")
            return self._count(path, "memory.events", b"oom") if own is None else own
        counts = [self._number(path, f"memory.{name}") for name in ("failcnt", "memsw.failcnt")]
        return None if counts[0] is None else sum(filter(None, counts))

    def read(self, path: str) -> CgroupReading:
        statistics = b"\n" + (self._read(path, "memory.stat") or b"")
        names = _UNIFIED if self.unified else _LEGACY

        def count(name: bytes) -> int | None:
            values = proc.field(statistics, names.prefix + name, b" ")
            return int(values[0]) if values else None

        active, inactive = count(b"active_file"), count(b"inactive_file")
        pressure = _PRESSURE.match(self._read(path, "memory.pressure") or b"")
        return CgroupReading(
            path=proc.as_text(path),
            usage=self._number(path, names.usage),
            limit=self.limit(path),
            anon=count(names.anon),
            page_cache=None if active is None else active + (inactive or 0),
            shmem=count(b"shmem"),
            kernel_cache=count(b"slab_reclaimable") or 0,
            dirty=count(names.dirty),
            pressure=float(pressure[1]) if pressure else None,
            peak=self._number(path, names.peak),
        )

    def inode(self, path: str) -> int | None:
        try:
            return os.stat(self._folder(path) or "").st_ino
        except OSError:
            return None

    def _folder(self, path: str) -> str | None:
        if not f"{path}/".startswith(f"{self._mount_root}/") or "/../" in f"{path}/":
            return None
        return self._mount_point + path.removeprefix(self._mount_root)

    def _read(self, path: str, name: str) -> bytes | None:
        folder = self._folder(path)
        return proc.read_file(f"{folder}/{name}") if folder else None

    def _count(self, path: str, file: str, name: bytes) -> int | None:
        count = proc.field(b"\n" + (self._read(path, file) or b""), name, b" ")
        return int(count[0]) if count else None

    def _number(self, path: str, name: str) -> int | None:
        content = (self._read(path, name) or b"").strip()
        return int(content) if content.isdigit() else None


class _Counter:
    def __init__(self, cgroups: MemoryHierarchy, path: str, kills: int) -> None:
        self._cgroups, self._path = cgroups, path
        self.kills: int | None = kills
        self.latest: CountedKill | None = None
        self.rose_at = 0
        self._hits: dict[str, tuple[int, int]] = {}  # by cgroup: the count, and when it last rose
        self.read_limits()

    def read(self) -> None:
        before, self.kills = self.kills, self._cgroups.oom_kills(self._path)
        if before is None or self.kills is None or self.kills <= before:
            return
        rose_before, self.rose_at = self.rose_at, time.monotonic_ns()
        if self.latest and self.rose_at - rose_before < _TO_THE_SIGNAL:  # as with memory.oom.group
            self.latest.kills += self.kills - before
            return
        self.read_limits()
        recent = (path for path, (_, at) in self._hits.items() if self.rose_at - at < _TO_THE_COUNT)
        hit = next(recent, None)
        self.latest = CountedKill(
            time=self.rose_at,
            cgroup=proc.as_text(self._path),
            kills=self.kills - before,
            limit_cgroup=hit and proc.as_text(hit),
            limit=self._cgroups.limit(hit) if hit else None,
            limit_is_certain=self._cgroups.unified,
        )

    def read_limits(self) -> None:
        """Returns the limited cgroups, innermost first."""
        now, earlier, hits = time.monotonic_ns(), self._hits, {}
        for path in self._cgroups.lineage(self._path):
            if self._cgroups.limit(path) and (count := self._cgroups.limit_hits(path)) is not None:
                before, at = earlier.get(path, (count, -_TO_THE_COUNT))
                hits[path] = (count, now if count > before else at)
        self._hits = hits


class OomCounters:
    """Follows the OOM counts of processes' cgroups. Not safe for threads. Nothing blocks."""

    def __init__(self) -> None:
        self._cgroups = MemoryHierarchy.find()
        self._counters: dict[str, _Counter] = {}
        self._followed: dict[ProcessKey, tuple[_Counter, int | None]] = {}  # with the count then
        self._suspects: dict[ProcessKey, CountedKill] = {}

    def follow(self, key: ProcessKey) -> None:
        """Notes the process's cgroup. To be repeated from time to time, as it can be moved."""
        counter = self._counter_of(key.pid)
        if counter and (key not in self._followed or self._followed[key][0] is not counter):
            self._followed[key] = counter, counter.kills

    def forget(self, key: ProcessKey) -> None:
        self._followed.pop(key, None)
        self._suspects.pop(key, None)

    def read(self, in_full: bool = False) -> None:
        used = {counter for counter, _ in self._followed.values()}
        self._counters = {
            path: counter for path, counter in self._counters.items() if counter in used
        }
        for counter in used:
            self._find_suspects(counter)
            if in_full:
                counter.read_limits()

    def at_exit(self, key: ProcessKey) -> tuple[CountedKill | None, int | None]:
        """The kill that may be its own, and how many its cgroup had while it was followed."""
        counter, before = self._followed.get(key, (None, None))
        if not counter:
            return None, None
        self._find_suspects(counter)
        has_moved = self._counter_of(key.pid) not in (None, counter)
        unknown = has_moved or before is None or counter.kills is None
        return self._suspects.get(key), None if unknown else (counter.kills or 0) - (before or 0)

    def _find_suspects(self, counter: _Counter) -> None:
        """Read the counter and, if it has just risen, note which of its processes are dying."""
        # Taken first, so that every rise gets a look, however long the watcher is held up.
        now = time.monotonic_ns()
        counter.read()
        if counter.latest and now - counter.rose_at < _TO_THE_SIGNAL:
            for key, (its_counter, _) in self._followed.items():
                if its_counter is counter and key not in self._suspects and _is_dying(key):
                    self._suspects[key] = counter.latest

    def _counter_of(self, pid: int) -> _Counter | None:
        cgroups = self._cgroups
        own = cgroups and cgroups.path_in(proc.read_file(f"/proc/{pid}/cgroup") or b"")
        if not cgroups or not own:
            return None
        # In v2 a cgroup without the memory controller is counted in its nearest ancestor with it.
        for path in cgroups.lineage(own) if cgroups.unified else [own]:
            if path in self._counters:
                return self._counters[path]
            if (kills := cgroups.oom_kills(path)) is not None:
                return self._counters.setdefault(path, _Counter(cgroups, path, kills))
        return None


def _is_dying(key: ProcessKey) -> bool:
    """Whether it is dying or dead. At the reading before it was alive, as it is still followed."""
    found = proc.stat(key.pid)
    if not found or found.key != key or found.flags & _EXITING:
        return True
    pending = proc.field(proc.read_file(f"/proc/{key.pid}/status") or b"", b"ShdPnd")
    return not pending or bool(int(pending[0], 16) >> (SIGKILL - 1) & 1)
