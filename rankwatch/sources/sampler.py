"""Samples memory while processes live, since little of it can be read once they are dead.

It takes no lock of a process, so it neither blocks on one nor holds one up.
"""

import time
from functools import cache

from rankwatch.model.events import Measured
from rankwatch.model.memory import Surroundings
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.text import decode, unit_of
from rankwatch.sources import proc
from rankwatch.sources.cgroups import MemoryHierarchy

# Limits are seldom added or removed, so which cgroups have one is not looked up every time.
_LINEAGE_LIFETIME = 10 * SECOND


class Sampler:
    def __init__(self) -> None:
        self.cgroups = MemoryHierarchy.find()
        self._lineages: dict[str, tuple[list[str], str | None]] = {}
        self._lineages_since = 0

    def sample(self, keys: list[ProcessKey], newcomers: bool = False) -> list[Measured]:
        """Read by pid alone: the caller must learn of exits before it uses the result."""
        if newcomers or time.monotonic_ns() - self._lineages_since > _LINEAGE_LIFETIME:
            self._lineages, self._lineages_since = {}, time.monotonic_ns()
        host, now = proc.host_memory(), time.monotonic_ns()
        cgroups = self.cgroups
        read = cache(cgroups.read) if cgroups else None

        @cache
        def surroundings(membership: bytes) -> Surroundings:
            unit = next(filter(None, map(unit_of, decode(membership).split("\n"))), None)
            path = cgroups.path_in(membership) if cgroups else None
            if not cgroups or not read or not path:
                return Surroundings(now, host, None, [], unit)
            limited, dies_together = self._lineage(cgroups, path)
            limits = [each for each in map(read, limited) if each.limit is not None]
            for each in limits:
                each.oom_kills, each.inode = cgroups.oom_kills(each.path), cgroups.inode(each.path)
            return Surroundings(now, host, read(path), limits, unit, dies_together)

        events = []
        for key in keys:
            around = surroundings(proc.read_file(f"/proc/{key.pid}/cgroup") or b"")
            if memory := proc.memory(key.pid):
                events.append(Measured(key, memory, around))
        return events

    def _lineage(self, cgroups: MemoryHierarchy, path: str) -> tuple[list[str], str | None]:
        """The cgroups with a limit, and the outermost one whose processes die together."""
        known = self._lineages.get(path)
        if not known:
            paths = list(cgroups.lineage(path))
            limited = [each for each in paths if cgroups.limit(each) is not None]
            group = next(filter(cgroups.dies_together, reversed(paths)), None)
            known = self._lineages[path] = limited, group and proc.as_text(group)
        return known
