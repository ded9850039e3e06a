"""Loads the probes and reads their events."""

import errno
import os
import time
from ctypes import c_uint32

from rankwatch.model.events import BeatingFast, Event, Exited
from rankwatch.model.messages import msg
from rankwatch.model.process import ProcessExit, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.base import CallProbeKind, TierUnavailable, WatchFilter
from rankwatch.sources.bpf import call_probes, layout, prerequisites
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
            self.inspector.maintain_outputs(layout.Header.from_buffer_copy(record))
            for event in decode_record(record, self._variables):
                if isinstance(event, Exited):
                    events += self.inspector.final_events(event)
                    if event.key in self._added:
                        self._remove(event.key)
                elif isinstance(event, BeatingFast):
                    self.inspector.heartbeats.pause(event.key)
                events.append(event)
        # Only once the buffer is empty, since it may hold the real exit.
        if not self.has_backlog:
            for key in sorted(self.inspector.gone):
                unseen = Exited(key, ProcessExit(time.monotonic_ns(), None))
                events += [*self.inspector.final_events(unseen), unseen]
            self.inspector.gone.clear()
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
            self.inspector.gone.add(key)

    def unwatch(self, key: ProcessKey) -> None:
        entry = self._entry(key)
        if entry and not entry.follow_forks:
            self._remove(key)
            self.inspector.forget(key)

    def lost(self) -> int:
        usage = layout.Usage()
        self._probes.map("usage").lookup(_SLOT, usage)
        # Both count a full perf buffer, except that an old kernel does not tell the probes.
        dropped = max(int(usage.lost), self._buffer.dropped)
        return dropped + self._unwatchable + self.inspector.backup_probes.lost()

    def close(self) -> None:
        self.inspector.call_probes.close()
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
        self.inspector.configure(
            pid_namespace=proc.pid_namespace("self") or 0,
            whole_node=watch_filter.whole_node,
            page_size=proc.PAGE,
            most_processes=self._probes.entries["watched"],
            most_outputs=self._probes.entries["outputs"],
        )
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
        raise TierUnavailable(msg("this kernel has no BTF ({path})", path=prerequisites.BTF))
    if not prerequisites.has_ring_buffer():
        raise TierUnavailable(msg("this kernel has no BPF ring buffer (added in Linux 5.8)"))
    prerequisites.lift_memory_lock_limit()
    targets = call_probes.fexit_targets(prerequisites.BTF)
    *cheaper, last = call_probes.kinds_to_try(has_fexit=bool(targets))
    # What to try, in this order: the way to see system calls, and the probes to leave out.
    attempts: list[tuple[CallProbeKind, tuple[str, ...]]] = [
        *((kind, ()) for kind in (*cheaper, last)),
        (last, OPTIONAL_PROBES[1:]),
        (last, OPTIONAL_PROBES),
        (last, (*OPTIONAL_PROBES, MEMORY_ITERATOR)),
        (last, (*OPTIONAL_PROBES, MEMORY_ITERATOR, GROUP_PROBE, *COLLECTIVE_PROBES)),
    ]
    if prerequisites.forbids_function_probes():
        attempts = [each for each in attempts if OPTIONAL_PROBES[0] in each[1]]
    failure = OSError()
    for kind, without in attempts:
        try:
            return _load(kind, without, targets if kind == "fexit" else {})
        except OSError as error:
            failure = error
    if failure.errno == errno.EPERM:
        raise TierUnavailable(prerequisites.missing_privilege())
    raise TierUnavailable(msg("{problem} (RANKWATCH_DEBUG=1 shows why)", problem=failure.strerror))


def _load(kind: CallProbeKind, without: tuple[str, ...], targets: dict[str, str]) -> Probes:
    unused = [
        name for each, names in call_probes.PROGRAMS.items() if each != kind for name in names
    ]
    probes = BpfObject(PROBES, (*without, *unused), COLLECTIVE_PROBES[1:], targets)
    probes.call_kind = kind
    refusal = None
    for name in OPTIONAL_PROBES:
        try:
            if name not in without:
                probes.attach(name)
        except OSError as error:
            refusal = error
    # Before Linux 6.0, arm64 loads such programs but cannot attach them.
    if refusal and kind == "fexit":
        probes.close()
        raise refusal
    return probes
