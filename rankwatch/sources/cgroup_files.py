"""Finds and reads the files of one cgroup controller, in v1 and v2."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from rankwatch.sources import kernel_files

if TYPE_CHECKING:
    from typing_extensions import Self


class Hierarchy:
    """The mounted cgroup tree that has the controller. Paths are as in /proc/PID/cgroup."""

    controller: ClassVar[str]

    def __init__(self, mount_point: str, mount_root: str, unified: bool) -> None:
        self._mount_point = mount_point
        # In a container the mount shows only part of the tree.
        self._mount_root = mount_root.rstrip("/")
        self.unified = unified

    @classmethod
    def find(cls) -> "Self | None":
        mounts = kernel_files.mounts(os.getpid())
        legacy = [
            each
            for each in mounts
            if each.filesystem == "cgroup" and cls.controller in each.options
        ]
        found = legacy or [mount for mount in mounts if mount.filesystem == "cgroup2"]
        return cls(found[0].point, found[0].root, unified=not legacy) if found else None

    def path_in(self, membership: bytes) -> str | None:
        """Returns the cgroup that `membership`, the content of /proc/PID/cgroup, names."""
        for line in os.fsdecode(membership).split("\n")[:-1]:
            _, controllers, path = line.split(":", 2)
            if not controllers if self.unified else self.controller in controllers.split(","):
                return path
        return None

    def lineage(self, path: str) -> Iterator[str]:
        """The cgroup and its visible ancestors, innermost first."""
        while self._folder(path):
            yield path
            if path == "/":
                return
            path = os.path.dirname(path)

    def _folder(self, path: str) -> str | None:
        if not f"{path}/".startswith(f"{self._mount_root}/") or "/../" in f"{path}/":
            return None
        return self._mount_point + path.removeprefix(self._mount_root)

    def _read(self, path: str, name: str) -> bytes | None:
        folder = self._folder(path)
        return kernel_files.read_file(f"{folder}/{name}") if folder else None

    def _count(self, path: str, file: str, name: bytes) -> int | None:
        count = kernel_files.field(b"\n" + (self._read(path, file) or b""), name, b" ")
        return int(count[0]) if count else None

    def _number(self, path: str, name: str) -> int | None:
        content = (self._read(path, name) or b"").strip()
        return int(content) if content.isdigit() else None
