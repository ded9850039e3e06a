"""Ties a cgroup's counted OOM kills to dying processes.

The kernel counts a kill just before it sends the signal, and names no victim. A large process then
takes seconds to exit, so the time of its exit would be no guide.
"""

import time
from signal import SIGKILL

from rankwatch.model.process import SECOND, CountedKill, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.memory.hierarchy import MemoryHierarchy as MemoryHierarchy

# From the count to the signal, on a busy machine.
_TO_THE_SIGNAL = SECOND // 4
# A victim may not be read until it has let go of its memory, or the kernel has taken that.
_TO_THE_FREEING = 3 * SECOND
# From hitting a limit to the count. The kernel prints a long report in between.
_TO_THE_COUNT = 10 * SECOND
_EXITING = 0x4


class _Counter:
    def __init__(self, cgroups: MemoryHierarchy, path: str, kills: int) -> None:
        self._cgroups, self._path = cgroups, path
        self.kills: int | None = kills
        self.latest: CountedKill | None = None
        self.rose_at = 0
        self.undecided: list[ProcessKey] = []  # those that could not be read since then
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
        keys, counter.undecided = counter.undecided, []
        if not counter.latest or now - counter.rose_at >= _TO_THE_FREEING:
            return
        if now - counter.rose_at < _TO_THE_SIGNAL:
            keys = [key for key, (its, _) in self._followed.items() if its is counter]
        for key in keys:
            if key in self._followed and key not in self._suspects:
                if is_dying := _is_dying(key):
                    self._suspects[key] = counter.latest
                elif is_dying is None:
                    counter.undecided.append(key)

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


def _is_dying(key: ProcessKey) -> bool | None:
    """Whether it is dying or dead. At the reading before it was alive, as it is still followed.

    None while it may not be read.
    """
    found = proc.stat(key.pid)
    if not proc.is_alive(key) or (found and found.flags & _EXITING):
        return True
    pending = proc.field(proc.read_file(f"/proc/{key.pid}/status") or b"", b"ShdPnd")
    if not pending:
        return None if proc.is_alive(key) else True
    return bool(int(pending[0], 16) >> (SIGKILL - 1) & 1)
