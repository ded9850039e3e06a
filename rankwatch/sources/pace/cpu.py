"""Measures whether a rank gets the processor time that it wants, and what keeps that from it."""

import contextlib
import os
import time
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import psutil

from rankwatch.model.pace import CpuUse, Rival
from rankwatch.model.process import SECOND
from rankwatch.sources import kernel_files, proc
from rankwatch.sources.cgroup_files import Hierarchy
from rankwatch.sources.memory.guard import GUARD

_BUSY_THREAD = 0.05
_BUSY_RIVAL = 0.1


class Quota(NamedTuple):
    cores: float
    periods: int
    throttled: int


class CpuHierarchy(Hierarchy):
    controller = "cpu"

    def quotas_of(self, pid: int) -> dict[str, Quota]:
        """Returns the process's cgroups that have a quota."""
        own = self.path_in(kernel_files.read_file(f"/proc/{pid}/cgroup") or b"")
        names = ["cpu.max"] if self.unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        quotas = {}
        for path in self.lineage(own) if own else ():
            limit = b" ".join(self._read(path, name) or b"" for name in names).split()
            if len(limit) == 2 and limit[0].isdigit():
                counts = (self._count(path, "cpu.stat", b"nr_" + each) or 0 for each in _COUNTS)
                quotas[kernel_files.as_text(path)] = Quota(int(limit[0]) / int(limit[1]), *counts)
        return quotas


_COUNTS = (b"periods", b"throttled")
_hierarchy = cache(CpuHierarchy.find)


class CpuMeter:
    """Takes a first reading of a rank and its workers, to which `finish` compares a second."""

    def __init__(self, pid: int, script: list[int], workers: list[int], seek_rival: bool) -> None:
        self._pid, self._script, self._family = pid, script, [pid, *workers]
        self._others = _cpu_times() if seek_rival else {}
        self._time, self._threads = time.monotonic_ns(), self._read_threads()
        self._quotas, self._read = self._read_quotas(), self._bytes_read()

    def finish(self, peers: Collection[int]) -> CpuUse | None:
        """`peers` are the job's other processes, which are the last to be blamed."""
        span, threads = time.monotonic_ns() - self._time, self._read_threads()
        shares = {
            thread: ((ran - before[0]) / span, (waited - before[1]) / span)
            for thread, (ran, waited) in threads.items()
            for before in [self._threads.get(thread, (0, 0))]
        }
        script = [shares[thread] for thread in self._script if thread in shares]
        if not script:
            return None
        placed = _placement(self._pid) or (-1, os.sched_getaffinity(self._pid))
        use = CpuUse(
            running=round(sum(ran for ran, _ in script), 3),
            delayed=round(sum(waited for _, waited in script), 3),
            runnable=round(sum(map(sum, shares.values())), 2),
            threads=sum(sum(each) >= _BUSY_THREAD for each in shares.values()),
            cores=len(placed[1]),
            read_bytes=max(self._bytes_read() - self._read, 0),
            rival=self._rival(*placed, span / SECOND, peers) if self._others else None,
        )
        for path, now in self._read_quotas().items():
            before = self._quotas.get(path, now)
            throttled = (now.throttled - before.throttled) / max(now.periods - before.periods, 1)
            if throttled > use.throttled:
                use.throttled, use.cgroup, use.quota = round(throttled, 2), path, now.cores
        return use

    def _rival(
        self, core: int, cores: set[int], seconds: float, peers: Collection[int]
    ) -> Rival | None:
        found = []
        for pid, used in _cpu_times().items():
            share = (used - self._others.get(pid, used)) / seconds
            placed = _placement(pid) if share >= _BUSY_RIVAL and pid not in self._family else None
            if placed and placed[1] & cores and (stat := proc.stat(pid)):
                order = placed[0] in cores, pid not in peers, placed[0] == core, share
                found.append((order, Rival(pid, stat.comm, round(share, 2))))
        return max(found, key=lambda each: each[0])[1] if found else None

    def _read_threads(self) -> dict[int, tuple[int, ...]]:
        """Returns how long each has run and has waited for a core. psutil lacks the second."""
        return {
            thread: tuple(map(int, times.split()[:2]))
            for pid in self._family
            for thread in proc.threads(pid)
            if (times := kernel_files.read_file(f"/proc/{pid}/task/{thread}/schedstat"))
        }

    def _read_quotas(self) -> dict[str, Quota]:
        cgroups = _hierarchy()
        return cgroups.quotas_of(self._pid) if cgroups else {}

    def _bytes_read(self) -> int:
        total = 0
        for pid in filter(_may_ask, self._family):
            # A kernel without I/O accounting leaves psutil without the method.
            with contextlib.suppress(psutil.Error, AttributeError):
                total += psutil.Process(pid).io_counters().read_bytes
        return total


def _may_ask(pid: int) -> bool:
    """psutil reads files that hold a process's memory, and does not know the guard."""
    return GUARD.allows(pid, for_long=True)


def _placement(pid: int) -> tuple[int, set[int]] | None:
    """Returns the core that it last ran on, and those that it may."""
    with contextlib.suppress(psutil.Error):
        if _may_ask(pid):
            process = psutil.Process(pid)
            return process.cpu_num(), set(process.cpu_affinity())
    return None


def _cpu_times() -> dict[int, float]:
    found = filter(None, map(proc.stat, kernel_files.pids()))
    return {each.key.pid: each.cpu / SECOND for each in found}
