"""Reads memory figures from cgroup v1 and v2."""

import contextlib
import os
import re
from typing import NamedTuple

from rankwatch.model.memory import NO_LIMIT, CgroupReading
from rankwatch.sources import kernel_files
from rankwatch.sources.cgroup_files import Hierarchy

_PRESSURE = re.compile(rb"some avg10=([\d.]+)")


class _Names(NamedTuple):
    usage: str
    peak: str
    prefix: bytes  # of the statistics that include descendants
    anon: bytes
    dirty: bytes


_UNIFIED = _Names("memory.current", "memory.peak", b"", b"anon", b"file_dirty")
_LEGACY = _Names("memory.usage_in_bytes", "memory.max_usage_in_bytes", b"total_", b"rss", b"dirty")


class MemoryHierarchy(Hierarchy):
    """The mounted cgroup tree that has the memory controller."""

    controller = "memory"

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
            values = kernel_files.field(statistics, names.prefix + name, b" ")
            return int(values[0]) if values else None

        active, inactive = count(b"active_file"), count(b"inactive_file")
        pressure = _PRESSURE.match(self._read(path, "memory.pressure") or b"")
        return CgroupReading(
            path=kernel_files.as_text(path),
            usage=self.usage(path),
            limit=self.limit(path),
            anon=count(names.anon),
            page_cache=None if active is None else active + (inactive or 0),
            shmem=count(b"shmem"),
            kernel_cache=count(b"slab_reclaimable") or 0,
            dirty=count(names.dirty),
            pressure=float(pressure[1]) if pressure else None,
            peak=self._number(path, names.peak),
        )

    def usage(self, path: str) -> int | None:
        return self._number(path, (_UNIFIED if self.unified else _LEGACY).usage)

    def processes(self, path: str) -> list[int]:
        """Returns the pids in the cgroup and below it, as far as this pid namespace has them."""
        found: list[int] = []
        for folder, _, _ in os.walk(self._folder(path) or ""):
            with contextlib.suppress(OSError), open(f"{folder}/cgroup.procs", "rb") as listed:
                found += filter(None, map(int, listed))
        return found

    def inode(self, path: str) -> int | None:
        try:
            return os.stat(self._folder(path) or "").st_ino
        except OSError:
            return None
