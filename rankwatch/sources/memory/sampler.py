"""Samples the memory and mappings of live processes; little can be read once they are dead."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from rankwatch.model.clusters import slurm_step_in
from rankwatch.model.events import FilesMapped, Measured, WorkersMeasured
from rankwatch.model.masking import mask_text
from rankwatch.model.memory import LARGE_FILE, Surroundings, WorkersReading
from rankwatch.model.process import SECOND, ProcessKey, ProcessMemory
from rankwatch.model.report import FileUse
from rankwatch.model.text import decode, unit_of
from rankwatch.sources import proc
from rankwatch.sources.job_files import rights_of
from rankwatch.sources.memory.guard import GUARD
from rankwatch.sources.memory.hierarchy import MemoryHierarchy
from rankwatch.sources.memory.private_pages import private_share

# Lists the memory of processes without holding it, where the kernel can.
MemoryLister: TypeAlias = Callable[[], dict[ProcessKey, ProcessMemory] | None]

# Limits are seldom added or removed, so which cgroups have one is not looked up every time.
_LINEAGE_LIFETIME = 10 * SECOND

MAX_FILES = 8
_MAX_MAPS = 4 << 20
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) ..(.). \w+ \S+ \d+ +(/.*)$", re.M)
_PACKAGE = re.compile(rb"/(?:site|dist)-packages/(\w+)/")
_NOT_DATA = re.compile(rb"/dev/(?!shm/)|/SYSV|/memfd:|/usr/lib/locale/")


class Sampler:
    """Takes no lock of a process, so it neither blocks on one nor holds one up."""

    def __init__(self, list_memory: MemoryLister | None = None) -> None:
        self._list_memory = list_memory
        self.cgroups = MemoryHierarchy.find()
        self._lineages: dict[str, tuple[list[str], str | None]] = {}
        self._lineages_since = 0

    def sample(self, keys: list[ProcessKey], newcomers: bool = False) -> list[Measured]:
        """Samples memory by pid alone, so the caller must learn of exits before using it."""
        if newcomers or time.monotonic_ns() - self._lineages_since > _LINEAGE_LIFETIME:
            self._lineages, self._lineages_since = {}, time.monotonic_ns()
        host, now = proc.host_memory(), time.monotonic_ns()
        cgroups = self.cgroups
        read = cache(cgroups.read) if cgroups else None

        @cache
        def surroundings(membership: bytes) -> Surroundings:
            unit = next(filter(None, map(unit_of, decode(membership).split("\n"))), None)
            slurm = slurm_step_in(decode(membership))
            path = cgroups.path_in(membership) if cgroups else None
            if not cgroups or not read or not path:
                return Surroundings(now, host, None, [], unit, slurm=slurm)
            limited, dies_together = self._lineage(cgroups, path)
            limits = [reading for reading in map(read, limited) if reading.limit is not None]
            for limit in limits:
                limit.oom_kills, limit.inode = (
                    cgroups.oom_kills(limit.path),
                    cgroups.inode(limit.path),
                )
            return Surroundings(now, host, read(path), limits, unit, dies_together, slurm=slurm)

        # The list visits every thread of the node, which is too much for each new process.
        listed = keys and not newcomers and self._list_memory and self._list_memory()
        events = []
        for key in keys:
            around = surroundings(proc.read_file(f"/proc/{key.pid}/cgroup") or b"")
            if not GUARD.allows(key.pid):
                around = around.replace(unread_since=now)
            if memory := (listed or {}).get(key) or proc.memory(key.pid):
                events.append(Measured(key, memory, around))
        return events

    def _lineage(self, cgroups: MemoryHierarchy, path: str) -> tuple[list[str], str | None]:
        """The cgroups with a limit, and the outermost one whose processes die together."""
        known = self._lineages.get(path)
        if not known:
            paths = list(cgroups.lineage(path))
            limited = [path for path in paths if cgroups.limit(path) is not None]
            group = next(filter(cgroups.dies_together, reversed(paths)), None)
            known = self._lineages[path] = limited, group and proc.as_text(group)
        return known


def mapped_files(key: ProcessKey) -> FilesMapped | None:
    try:
        mappings = _FILE_MAPPING.findall(proc.read_whole(f"/proc/{key.pid}/maps", _MAX_MAPS))
    except OSError:
        return None
    code = {path for _, _, executable, path in mappings if executable == b"x"}
    if not code or not rights_of(key.pid):  # it is exiting, or closed to its user
        return None
    sizes: Counter[bytes] = Counter()
    for start, end, _, path in mappings:
        if path not in code and not _NOT_DATA.match(path):
            sizes[path] += int(end, 16) - int(start, 16)
    files = [
        FileUse(mask_text(decode(path)), size, "mapped")
        for path, size in sizes.most_common(MAX_FILES)
        if size >= LARGE_FILE
    ]
    packages = {decode(match[1]) for path in code if (match := _PACKAGE.search(path))}
    return FilesMapped(key, time.monotonic_ns(), files, sorted(packages))


def measure_workers(
    rank: ProcessKey,
    workers: list[ProcessKey],
    exactly: bool,
    list_memory: MemoryLister | None = None,
) -> WorkersMeasured:
    """Measures the workers. `exactly` also finds what they add to their rank, and can block."""
    listed = (list_memory and list_memory()) or {}

    def anon(key: ProcessKey) -> int:
        return listed[key].anon if key in listed else proc.anon_size(key.pid)

    sizes = {worker: size for worker in workers if (size := anon(worker))}
    reading = WorkersReading(len(sizes), max(sizes.values(), default=0))
    if exactly:
        with contextlib.suppress(OSError):
            reading.own = _added_by(sizes, rank, anon(rank))
    return WorkersMeasured(rank, reading)


def _added_by(workers: dict[ProcessKey, int], rank: ProcessKey, rank_size: int) -> int:
    """Returns the workers' private pages, and once those that they share without their rank."""
    private = {key: size * private_share(key.pid) for key, size in workers.items()}
    shared = max((size - private[key] for key, size in workers.items()), default=0)
    shared_by_rank = rank_size * (1 - private_share(rank.pid))
    return int(sum(private.values()) + max(shared - shared_by_rank, 0))
