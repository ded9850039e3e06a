"""Loads the probes and reads their events."""

import contextlib
import errno
import os
import time
from ctypes import c_uint32

from rankwatch.model.events import BeatingFast, Event, Exited
from rankwatch.model.process import ProcessExit, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable, WatchFilter
from rankwatch.sources.bpf import layout, prerequisites
from rankwatch.sources.bpf.decoding import decode_record
from rankwatch.sources.bpf.inspector import BpfInspector
from rankwatch.sources.bpf.libbpf import BpfObject
from rankwatch.sources.bpf.loader import (
    COLLECTIVE_PROBES,
    GROUP_PROBE,
    MAX_RECORDS_AT_ONCE,
    MEMORY_ITERATOR,
    OPTIONAL_PROBES,
    REQUIRED_PROBES,
    Probes,
)

PROBES = os.path.join(os.path.dirname(__file__), "rankwatch.bpf.o")
_SLOT = c_uint32(0)


class BpfSource:
    def __init__(self, watch_filter: WatchFilter, tier: str = "libbpf") -> None:
        self.tier = tier
        self.has_backlog = False
        self._variables = watch_filter.variables
        self._gone: list[ProcessKey] = []
        # An entry added after its process passed the exit probe would otherwise stay for ever.
        self._added: set[ProcessKey] = set()
        self._unwatchable = 0
        self._probes = _load_with_bcc() if tier == "bcc" else _load_with_libbpf()
        self._watched = self._probes.map("watched")
        self.inspector = BpfInspector(self._probes, watch_filter)
        try:
            self._configure(watch_filter)
            self._buffer = self._probes.open_events()
            for name in REQUIRED_PROBES:
                self._probes.attach(name)
            self.inspector.backup_probes.attach()
        except OSError as error:
            self._probes.close()
            raise TierUnavailable(error.strerror) from None

    def fileno(self) -> int:
        return self._buffer.fileno()

    def read(self) -> list[Event]:
        records = self._buffer.read()
        self.has_backlog = len(records) >= MAX_RECORDS_AT_ONCE
        events: list[Event] = []
        for record in records:
            for event in decode_record(record, self._variables):
                if isinstance(event, Exited):
                    events += self.inspector.final_events(event)
                    if event.key in self._added:
                        self._remove(event.key)
                elif isinstance(event, BeatingFast):
                    self.inspector.heartbeats.pause(event.key)
                events.append(event)
        # Only once the buffer is empty, since it may hold the real exit.
        if self._gone and not self.has_backlog:
            for key in self._gone:
                unseen = Exited(key, ProcessExit(time.monotonic_ns(), None))
                events += [*self.inspector.final_events(unseen), unseen]
            self._gone.clear()
        return events

    def watch(self, key: ProcessKey, descendants: bool) -> None:
        entry = self._entry(key)
        if not entry or descendants > entry.follow_forks:
            entry = entry or layout.Watch(start=key.start)
            entry.follow_forks = descendants
            # Checked first as well, so that a new holder of the pid keeps its entry.
            if proc.is_alive(key):
                self._added.add(key)
                self._unwatchable += not self._watched.update(c_uint32(key.pid), entry)
        if not proc.is_alive(key):
            self._remove(key)
            self._gone.append(key)

    def unwatch(self, key: ProcessKey) -> None:
        entry = self._entry(key)
        if entry and not entry.follow_forks:
            self._remove(key)
            self.inspector.forget(key)

    def lost(self) -> int:
        settings = layout.Settings()
        self._probes.map("settings").lookup(_SLOT, settings)
        # Both count a full perf buffer, except that an old kernel does not tell the probes.
        dropped = max(int(settings.lost), self._buffer.dropped)
        return (
            dropped
            + self._unwatchable
            + self.inspector.overflows
            + self.inspector.backup_probes.lost()
        )

    def close(self) -> None:
        self._buffer.close()
        self._probes.close()

    def _remove(self, key: ProcessKey) -> None:
        self._added.discard(key)
        if self._entry(key):
            self._watched.delete(c_uint32(key.pid))

    def _entry(self, key: ProcessKey) -> layout.Watch | None:
        entry = layout.Watch()
        found = self._watched.lookup(c_uint32(key.pid), entry)
        return entry if found and entry.start == key.start else None

    def _configure(self, watch_filter: WatchFilter) -> None:
        settings = layout.Settings(proc.pid_namespace("self"), watch_filter.whole_node)
        settings.page_size = proc.PAGE
        self._probes.map("settings").update(_SLOT, settings)
        kept = self._probes.map("kept_variables")
        for name in watch_filter.variables:
            prefix = f"{name}=".encode()
            key = layout.VariablePrefix(8 * len(prefix), prefix)
            kept.update(key, c_uint32(name in watch_filter.rank_markers))


def open_probes(tier: str, watch_filter: WatchFilter) -> BpfSource:
    return BpfSource(watch_filter, tier)


def _load_with_bcc() -> Probes:
    from rankwatch.sources.bpf.bcc.probes import load_probes

    return load_probes()


def _load_with_libbpf() -> Probes:
    if not prerequisites.has_btf():
        raise TierUnavailable(f"this kernel has no BTF ({prerequisites.BTF})")
    prerequisites.lift_memory_lock_limit()
    function_entries = OPTIONAL_PROBES
    while True:
        try:
            probes = BpfObject(
                PROBES, OPTIONAL_PROBES[len(function_entries) :], batched=COLLECTIVE_PROBES[1:]
            )
        except OSError as error:
            if not function_entries:
                break
            # Each attempt takes a while, and a kernel that forbids one forbids all.
            function_entries = () if error.errno == errno.EPERM else function_entries[:-1]
            continue
        for name in function_entries:
            with contextlib.suppress(OSError):
                probes.attach(name)
        return probes
    try:
        optional = (*OPTIONAL_PROBES, MEMORY_ITERATOR, GROUP_PROBE, *COLLECTIVE_PROBES)
        return BpfObject(PROBES, without=optional)
    except OSError as error:
        if error.errno == errno.EPERM:
            raise TierUnavailable(prerequisites.missing_privilege()) from None
        raise TierUnavailable(f"{error.strerror} (RANKWATCH_DEBUG=1 shows why)") from None
