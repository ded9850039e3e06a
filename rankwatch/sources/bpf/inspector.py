"""Reads from the probes what a process wrote, its stacks, its collectives and the file it polls."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint32

from rankwatch.model.events import Beat, Exited, Progressed, Wrote
from rankwatch.model.last_moments import ScriptState
from rankwatch.model.process import ProcessKey, ProcessMemory
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.backup_probes import BackupProbes
from rankwatch.sources.bpf.group_probes import GroupProbes
from rankwatch.sources.bpf.heartbeats import Heartbeats
from rankwatch.sources.bpf.loader import (
    MEMORY_ITERATOR,
    POLLING_PROBE,
    SYSTEM_CALL_PROBE,
    Link,
    Probes,
)
from rankwatch.sources.bpf.memory_samples import read_samples
from rankwatch.sources.bpf.syscalls import Map
from rankwatch.sources.job_files import rights_of
from rankwatch.sources.output import Mark, Tail, describe_output, find_progress
from rankwatch.sources.python.interpreter import find_interpreter
from rankwatch.sources.rank_state import path_in

_STREAMS = _STDOUT, _STDERR = 1, 2
_SCRIPT_STATES: list[ScriptState] = ["unknown", "running", "over", "other_thread"]
_LATEST_MARKS = 8
_POSITION_BITS = 0xFFFFFFFF

_REPEATEDLY = 1

# Enough for the last lines of a process that ended well, and for a recent step.
_PEEK_SIZE = 2048


class Outputs:
    def __init__(self, table: Map) -> None:
        self.overflows = 0
        self._table = table
        self._entry = layout.Output()

    def tails(self, key: ProcessKey, most: int = layout.OUTPUT_SIZE) -> list[Tail | None]:
        """Returns the ends of stdout and stderr."""
        return [self._tail(_stream_of(key, stream), most) for stream in _STREAMS]

    def wrote_after_its_script(self, key: ProcessKey) -> bool:
        entry = self._entry
        if not self._table.lookup(_stream_of(key, _STDERR), entry):
            return False
        latest = range(max(entry.marks_made - _LATEST_MARKS, 0), entry.marks_made)
        marks = (entry.marks[number % layout.OUTPUT_MARKS] for number in latest)
        return any(_SCRIPT_STATES[mark.script] == "over" for mark in marks)

    def reserve(self, key: ProcessKey) -> bool:
        """Whether that made a new entry."""
        stream = _stream_of(key, _STDERR)
        made = self._table.update(stream, layout.Output(), only_if_new=True)
        self.overflows += not made and not self._table.lookup(stream, self._entry)
        return made

    def release(self, key: ProcessKey) -> None:
        self._table.delete(_stream_of(key, _STDERR))

    def forget(self, key: ProcessKey) -> None:
        for stream in _STREAMS:
            self._table.delete(_stream_of(key, stream))

    def writers(self) -> set[ProcessKey]:
        return {ProcessKey(entry.pid, entry.start) for entry in self._table.keys(layout.ProcessKey)}

    def _tail(self, key: layout.ProcessKey, most: int) -> Tail | None:
        entry = self._entry
        if not self._table.lookup(key, entry) or not entry.marks_made:
            return None
        size, split = min(entry.written, most), entry.written % layout.OUTPUT_SIZE
        ring = bytes(entry.bytes)[: layout.OUTPUT_SIZE]
        marks = []
        for number in range(max(entry.marks_made - layout.OUTPUT_MARKS, 0), entry.marks_made):
            mark = entry.marks[number % layout.OUTPUT_MARKS]
            position = size - ((entry.written - mark.position) & _POSITION_BITS)
            marks.append(Mark(position, mark.time, _SCRIPT_STATES[mark.script]))
        data = (ring[split:] + ring[:split])[len(ring) - size :]
        return Tail(data, marks, cut=entry.written > size)


def _stream_of(key: ProcessKey, stream: int) -> layout.ProcessKey:
    return layout.ProcessKey(key.start, key.pid, stream)


class PolledFiles:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._paths = probes.map("polled_paths")
        self._lock = threading.Lock()
        self._link: Link | None = None
        self._users = 0

    @contextlib.contextmanager
    def noting(self, keys: list[ProcessKey]) -> Iterator[dict[ProcessKey, str]]:
        """What it yields is filled in as the block ends."""
        found: dict[ProcessKey, str] = {}
        for key in keys:
            self._paths.update(c_uint32(key.pid), layout.PolledPath())
        self._change_users(len(keys))
        try:
            yield found
        finally:
            self._change_users(-len(keys))
            for key in keys:
                entry = layout.PolledPath()
                is_noted = self._paths.lookup(c_uint32(key.pid), entry)
                if is_noted and entry.repeats >= _REPEATEDLY and rights_of(key.pid):
                    found[key] = path_in(key.pid, entry.path)
                self._paths.delete(c_uint32(key.pid))

    def _change_users(self, more: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._users += more
            if self._users and not self._link:
                self._link = self._probes.attach(POLLING_PROBE)
            elif self._link and not self._users:
                self._probes.detach(self._link)
                self._link = None


class BpfInspector:
    def __init__(self, probes: Probes, watch_filter: WatchFilter) -> None:
        self._probes = probes
        self._outputs = Outputs(probes.map("outputs"))
        self._interpreters = probes.map("interpreters")
        self._watched = probes.map("watched")
        self._priority = probes.map("priority")
        self._groups = GroupProbes(probes, watch_filter.whole_node)
        self.heartbeats = Heartbeats(probes, watch_filter.hits_per_second)
        self._polled_files = PolledFiles(probes)
        self.backup_probes = BackupProbes(probes)
        self._chores = ThreadPoolExecutor(1, "probes")
        self._system_calls: Link | None = None
        self._direct_map_sought = threading.Lock()
        self._unreadable = 0
        self._memory_iterator: Link | None = None
        with contextlib.suppress(OSError):
            self._memory_iterator = probes.attach_iterator(MEMORY_ITERATOR)

    @property
    def overflows(self) -> int:
        """How often a process did not fit into a map."""
        return self._outputs.overflows + self._unreadable

    def follow_system_calls(self, wanted: bool) -> None:
        if wanted and not self._system_calls:
            with contextlib.suppress(OSError):
                self._system_calls = self._probes.attach(SYSTEM_CALL_PROBE)
        elif self._system_calls and not wanted:
            self._probes.detach(self._system_calls)
            self._system_calls = None
        self.backup_probes.guard_system_calls(bool(self._system_calls))

    def memory(self) -> dict[ProcessKey, ProcessMemory] | None:
        return read_samples(self._memory_iterator) if self._memory_iterator else None

    def reserve_output(self, key: ProcessKey) -> None:
        if self._outputs.reserve(key) and self._has_passed_its_exit(key):
            self._outputs.release(key)

    def give_priority(self, key: ProcessKey) -> None:
        self._priority.update(layout.ProcessKey(key.start, key.pid), c_uint32(1))

    def output(self, key: ProcessKey, most: int = layout.OUTPUT_SIZE) -> Wrote | None:
        tails = self._outputs.tails(key, most)
        return Wrote(key, describe_output(*tails)) if any(tails) else None

    def peek(self, key: ProcessKey, for_progress: bool) -> Wrote | Progressed | None:
        if self._outputs.wrote_after_its_script(key):
            return self.output(key)
        progress = find_progress(*self._outputs.tails(key, _PEEK_SIZE)) if for_progress else None
        return Progressed(key, progress) if progress else None

    def final_events(self, event: Exited) -> list[Wrote | Beat]:
        wrote = self.output(event.key, _PEEK_SIZE if event.exit.status == 0 else layout.OUTPUT_SIZE)
        beat = self.heartbeat(event.key)
        self.forget(event.key)
        return [item for item in (wrote, beat) if item]

    def forget(self, key: ProcessKey) -> None:
        self._outputs.forget(key)
        self.heartbeats.remove(key)
        self._priority.delete(layout.ProcessKey(key.start, key.pid))
        if self.reads_stacks_of(key):
            self._interpreters.delete(c_uint32(key.pid))
        if key in self._groups.users:
            self._chores.submit(self._groups.remove, key)

    def forget_dead_writers(self) -> None:
        for key in {*self._outputs.writers(), *list(self._groups.users), *self.heartbeats}:
            if not proc.is_alive(key):
                self.forget(key)

    def prepare_stacks(self, key: ProcessKey) -> bool:
        found = find_interpreter(key) if self._probes.reads_stacks else None
        if not found:
            return False
        entry = layout.Interpreter(key.start, *found[:-1], layout.PythonLayout(**found.layout))
        self._unreadable += not self._interpreters.update(c_uint32(key.pid), entry)
        # An exec meanwhile may have had its own entry made, which this one has then replaced.
        if (now := proc.stat(key.pid)) and now.start_stack not in (0, found.start_stack):
            return self.prepare_stacks(key)
        if self._has_passed_its_exit(key) and self.reads_stacks_of(key):
            self._interpreters.delete(c_uint32(key.pid))
        balancing = proc.kernel_setting("kernel.numa_balancing") not in ("", "0")
        if balancing and self._direct_map_sought.acquire(blocking=False):
            self._find_direct_map()
        return True

    def reads_stacks_of(self, key: ProcessKey) -> bool:
        entry = layout.Interpreter()
        return self._interpreters.lookup(c_uint32(key.pid), entry) and entry.start == key.start

    def probe_groups(self, key: ProcessKey) -> None:
        self._groups.add(key)

    def probe_collectives(self, key: ProcessKey, just_mapped: bool) -> None:
        self.heartbeats.add(key, just_mapped)

    def heartbeat(self, key: ProcessKey) -> Beat | None:
        found = self.heartbeats.read(key)
        return Beat(key, found) if found else None

    def watch_polls(
        self, for_files: list[ProcessKey], for_nccl: list[ProcessKey], seconds: float
    ) -> dict[ProcessKey, str]:
        with (
            self.heartbeats.noting_polls(for_nccl) as needed,
            self._polled_files.noting(for_files) as files,
        ):
            time.sleep(max(seconds, needed) if for_files or for_nccl else 0)
        return files

    def resume_heartbeats(self, keys: list[ProcessKey]) -> None:
        self.heartbeats.resume(keys)

    def _has_passed_its_exit(self, key: ProcessKey) -> bool:
        """Whether its exit probe has run, so that nothing would delete a new entry for it."""
        watch = layout.Watch()
        return not self._watched.lookup(c_uint32(key.pid), watch) or watch.start != key.start

    def _find_direct_map(self) -> None:
        symbol = proc.kernel_symbol("page_offset_base") or 0
        table, settings = self._probes.map("settings"), layout.Settings()
        table.lookup(c_uint32(0), settings)
        settings.direct_map_symbol = symbol
        table.update(c_uint32(0), settings)
