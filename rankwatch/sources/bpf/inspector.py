"""Reads from the probes what a process wrote, its stacks, its collectives and the file it polls."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint32

from rankwatch.model.events import Beat, Exited, Progressed, Wrote
from rankwatch.model.process import Omission, ProcessKey, ProcessMemory
from rankwatch.sources import proc
from rankwatch.sources.base import CallProbeKind, WatchFilter
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.backup_probes import BackupProbes
from rankwatch.sources.bpf.call_probes import CallProbes
from rankwatch.sources.bpf.group_probes import GroupProbes
from rankwatch.sources.bpf.heartbeats import Heartbeats
from rankwatch.sources.bpf.loader import (
    MEMORY_ITERATOR,
    POLLING_PROBE,
    Link,
    Probes,
)
from rankwatch.sources.bpf.memory_samples import read_samples
from rankwatch.sources.bpf.stream_tails import Outputs
from rankwatch.sources.job_files import rights_of
from rankwatch.sources.output import describe_output, find_progress
from rankwatch.sources.python.interpreter import find_interpreter
from rankwatch.sources.rank_state import path_in

_REPEATEDLY = 1
# The kernel's variable by which bpf/user_memory.h finds a physical page.
_DIRECT_MAP = "memstart_addr" if os.uname().machine == "aarch64" else "page_offset_base"

# Enough for the last lines of a process that ended well, and for a recent step.
_PEEK_SIZE = 2048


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
        self._outputs = Outputs(
            probes.map("outputs"), lambda count: self.configure(outputs_removed=count)
        )
        self.gone: set[ProcessKey] = set()  # found dead; their exit events may be lost or unread
        self._settings, self._configuring = layout.Settings(), threading.Lock()
        self._interpreters = probes.map("interpreters")
        self._watched = probes.map("watched")
        self._priority = probes.map("priority")
        self._groups = GroupProbes(probes, watch_filter.whole_node)
        self.heartbeats = Heartbeats(probes, watch_filter.hits_per_second)
        self._polled_files = PolledFiles(probes)
        self.backup_probes = BackupProbes(probes)
        self._chores = ThreadPoolExecutor(1, "probes")
        self.call_probes = CallProbes(probes)
        self._direct_map_sought = threading.Lock()
        self._memory_iterator: Link | None = None
        with contextlib.suppress(OSError):
            self._memory_iterator = probes.attach_iterator(MEMORY_ITERATOR)

    @property
    def call_probe_kind(self) -> CallProbeKind:
        return self._probes.call_kind

    def configure(self, **settings: int) -> None:
        with self._configuring:
            for name, value in settings.items():
                setattr(self._settings, name, value)
            self._probes.map("settings").update(c_uint32(0), self._settings)

    def follow_system_calls(self, wanted: bool) -> None:
        self.call_probes.follow(wanted)

    def maintain_outputs(self, event: layout.Header) -> None:
        if event.kind == layout.OUTPUTS_CROWDED:
            self._outputs.make_room(self._has_priority)
        elif event.kind == layout.EXECUTED:
            self._outputs.forget_errors(
                ProcessKey(event.subject.pid, event.subject.start), event.time
            )

    def memory(self) -> dict[ProcessKey, ProcessMemory] | None:
        return read_samples(self._memory_iterator) if self._memory_iterator else None

    def give_priority(self, key: ProcessKey) -> None:
        self._priority.update(layout.ProcessKey(key.start, key.pid), c_uint32(1))

    def output(self, key: ProcessKey, most: int | None = None) -> Wrote | None:
        tails = self._outputs.tails(key, most)
        return Wrote(key, describe_output(*tails)) if any(tails) else None

    def peek(self, key: ProcessKey, for_progress: bool) -> Wrote | Progressed | None:
        if self._outputs.wrote_after_its_script(key):
            return self.output(key)
        progress = find_progress(*self._outputs.tails(key, _PEEK_SIZE)) if for_progress else None
        return Progressed(key, progress) if progress else None

    def final_events(self, event: Exited) -> list[Wrote | Beat]:
        wrote = self.output(event.key, _PEEK_SIZE if event.exit.status == 0 else None)
        omitted: dict[Omission, bool] = {
            "output": event.key in self._outputs.dropped,
            "collectives": event.key in self.heartbeats.refused,
            "system_calls": not self.call_probes.sees_output,
        }
        event.exit.omitted = sorted({*event.exit.omitted, *filter(omitted.get, omitted)})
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
        probed = [*list(self._groups.users), *self.heartbeats]
        self.gone.update(
            key for key in {*self._outputs.writers(), *probed} if not proc.is_alive(key)
        )

    def prepare_stacks(self, key: ProcessKey) -> bool:
        found = find_interpreter(key) if self._probes.reads_stacks else None
        if not found:
            return False
        entry = layout.Interpreter(key.start, *found[:-1], layout.PythonLayout(**found.layout))
        self._set_interpreter(key, entry)
        # An exec meanwhile may have had its own entry made, which this one has then replaced.
        if (now := proc.stat(key.pid)) and now.start_stack not in (0, found.start_stack):
            return self.prepare_stacks(key)
        balancing = proc.kernel_setting("kernel.numa_balancing") not in ("", "0")
        if balancing and self._direct_map_sought.acquire(blocking=False):
            self.configure(direct_map_symbol=proc.kernel_symbol(_DIRECT_MAP) or 0)
        return True

    def reads_stacks_of(self, key: ProcessKey) -> bool:
        return self._interpreter_of(key) is not None

    def inherit_stacks(self, parent: ProcessKey, fork: ProcessKey) -> bool:
        if entry := self._interpreter_of(parent):
            entry.start = fork.start
            self._set_interpreter(fork, entry)
        return entry is not None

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

    def _interpreter_of(self, key: ProcessKey) -> layout.Interpreter | None:
        entry = layout.Interpreter()
        found = self._interpreters.lookup(c_uint32(key.pid), entry)
        return entry if found and entry.start == key.start else None

    def _set_interpreter(self, key: ProcessKey, entry: layout.Interpreter) -> None:
        self._interpreters.update(c_uint32(key.pid), entry)
        if self._has_passed_its_exit(key) and self.reads_stacks_of(key):
            self._interpreters.delete(c_uint32(key.pid))

    def _has_passed_its_exit(self, key: ProcessKey) -> bool:
        """Whether its exit probe has run, so that nothing would delete a new entry for it."""
        watch = layout.Watch()
        return not self._watched.lookup(c_uint32(key.pid), watch) or watch.start != key.start

    def _has_priority(self, key: ProcessKey) -> bool:
        return self._priority.lookup(layout.ProcessKey(key.start, key.pid), c_uint32())
