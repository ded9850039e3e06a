"""Samples memory while processes live, since little of it can be read once they are dead."""

import time
from functools import cache

from rankwatch.model.events import Measured
from rankwatch.model.memory import Surroundings
from rankwatch.model.process import ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.cgroups import MemoryHierarchy


class Sampler:
    def __init__(self) -> None:
        self._cgroups = MemoryHierarchy.find()

    def sample(self, keys: list[ProcessKey]) -> list[Measured]:
        now = time.monotonic_ns()
        host = proc.host_memory()
        cgroups = self._cgroups

        @cache
        def surroundings(path: str | None) -> Surroundings:
            if not cgroups or not path:
                return Surroundings(host, None, [])
            limited = [each for each in cgroups.lineage(path) if cgroups.limit(each) is not None]
            return Surroundings(host, cgroups.read(path), [cgroups.read(each) for each in limited])

        events: list[Measured] = []
        for key in keys:
            around = surroundings(cgroups and cgroups.path_of(key.pid))
            memory = proc.memory(key.pid, now)
            if memory and proc.is_alive(key):
                events.append(Measured(key, memory, around))
        return events
