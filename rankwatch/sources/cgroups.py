"""Reads memory figures from cgroup v1 and v2 files."""

import os
import re
from collections.abc import Iterator

from rankwatch.model.memory import CgroupReading
from rankwatch.model.text import decode
from rankwatch.sources import proc

# cgroup v1 writes "no limit" as a number near 2^63.
_NO_LIMIT = 1 << 60


class MemoryHierarchy:
    """The mounted cgroup tree that has the memory controller. Paths are as in /proc/PID/cgroup."""

    def __init__(self, mount_point: str, mount_root: str, unified: bool) -> None:
        self._mount_point = mount_point
        # In a container the mount shows only part of the tree.
        self._mount_root = mount_root.rstrip("/")
        self.unified = unified

    @classmethod
    def find(cls) -> "MemoryHierarchy | None":
        unified = None
        with open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
            for line in mounts:
                mount, _, filesystem = line.partition(" - ")
                root, point = map(_unescape, mount.split()[3:5])
                if filesystem.startswith("cgroup ") and "memory" in re.split(r"[\s,]", filesystem):
                    return cls(point, root, unified=False)
                if filesystem.startswith("cgroup2 "):
                    unified = unified or cls(point, root, unified=True)
        return unified

    def path_of(self, pid: int) -> str | None:
        for line in os.fsdecode(proc.read_file(f"/proc/{pid}/cgroup") or b"").split("\n")[:-1]:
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
        return limit if limit is not None and limit < _NO_LIMIT else None

    def read(self, path: str) -> CgroupReading:
        statistics = b"\n" + (self._read(path, "memory.stat") or b"")

        def count(unified_name: bytes, legacy_name: bytes) -> int | None:
            values = proc.field(statistics, unified_name if self.unified else legacy_name, b" ")
            return int(values[0]) if values else None

        cached, shmem = count(b"file", b"total_cache"), count(b"shmem", b"total_shmem")
        return CgroupReading(
            path=decode(os.fsencode(path)),
            usage=self._number(path, "memory.current" if self.unified else "memory.usage_in_bytes"),
            limit=self.limit(path),
            anon=count(b"anon", b"total_rss"),
            page_cache=None if cached is None else max(cached - (shmem or 0), 0),
            shmem=shmem,
        )

    def _folder(self, path: str) -> str | None:
        if not f"{path}/".startswith(f"{self._mount_root}/") or "/../" in f"{path}/":
            return None
        return self._mount_point + path.removeprefix(self._mount_root)

    def _read(self, path: str, name: str) -> bytes | None:
        folder = self._folder(path)
        return proc.read_file(f"{folder}/{name}") if folder else None

    def _number(self, path: str, name: str) -> int | None:
        content = (self._read(path, name) or b"").strip()
        return int(content) if content.isdigit() else None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
