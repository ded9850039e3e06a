"""Puts probes on each rank's NCCL and gloo calls, reads their counts, and bounds their cost."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint32
from functools import partial
from typing import NamedTuple

from rankwatch.model.heartbeats import Call, Communicator, Heartbeat
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.loader import COLLECTIVE_PROBES, Link, Probes
from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import MappedObject, mapped_objects, open_mapped

# NCCL is linked into libtorch_cuda in some builds, and gloo always into libtorch_cpu.
LIBRARIES = re.compile(rb"libnccl(-[0-9a-f]{8})?\.so|libtorch_(cpu|cuda)\.so")

# By c10d::OpType.
_OPERATIONS = [
    "broadcast", "all_reduce", "all_reduce", "reduce", "all_gather", "all_gather", "all_gather",
    "gather", "scatter", "reduce_scatter", "all_to_all", "all_to_all", "send", "recv", "recv",
    "barrier", "reduce_scatter", "collective", "all_reduce", "reduce_scatter",
]  # fmt: skip
_FIRST_ALLOWANCE = 4 * SECOND
_SHORTEST_PAUSE = 3 * SECOND
_LARGEST_GROUP = 1 << 20
_MAX_LIBRARIES = 4
_MAX_KNOWN_FILES = 64


class Function(NamedTuple):
    """A library's function to probe. Argument positions count from 1."""

    kind: int
    op: int = 0
    communicator: int = 0
    data: int = 0


# ncclBcast is left out, since it calls ncclBroadcast.
_NCCL_COLLECTIVES = {
    "AllReduce": (layout.OP_ALL_REDUCE, 6),
    "ReduceScatter": (layout.OP_REDUCE_SCATTER, 6),
    "AllGather": (layout.OP_ALL_GATHER, 5),
    "Broadcast": (layout.OP_BROADCAST, 6),
    "Reduce": (layout.OP_REDUCE, 7),
    "AlltoAll": (layout.OP_ALL_TO_ALL, 5),
    "Gather": (layout.OP_GATHER, 6),
    "Scatter": (layout.OP_SCATTER, 6),
}
# In the order of attaching: if a communicator is seen to form, none of its calls is missed.
_NCCL = {
    **{
        f"nccl{name}{variant}\0": Function(layout.NCCL_CALL, op, communicator, 3)
        for name, (op, communicator) in _NCCL_COLLECTIVES.items()
        for variant in ("", "Config")
    },
    "ncclSend\0": Function(layout.NCCL_CALL, layout.OP_SEND, 5, 2),
    "ncclRecv\0": Function(layout.NCCL_CALL, layout.OP_RECV, 5, 2),
    "ncclCommGetAsyncError\0": Function(layout.NCCL_POLL),
    "ncclCommSplit\0": Function(layout.NCCL_SPLIT),
    "ncclCommInitRank\0": Function(layout.NCCL_INIT),
    "ncclCommInitRankConfig\0": Function(layout.NCCL_INIT),
    "ncclCommInitRankScalable\0": Function(layout.NCCL_INIT_SCALABLE),
}
# Mangled names, up to the last argument that is read. What finishes comes before what starts.
_GROUP = "_ZN4c10d16ProcessGroupGloo"
_OUTPUTS = "St6vectorIS{}_IN2at6TensorESaIS{}_EESaIS{}_EENS_6OpTypeEm"
_GLOO = {
    f"{_GROUP}9AsyncWork14finishWorkGlooE": Function(layout.GLOO_FINISHED),
    f"{_GROUP}9AsyncWork19finishWorkGlooErrorE": Function(layout.GLOO_FAILED),
    f"{_GROUP}9AsyncWorkC2ESt10shared_ptrIN4gloo7ContextEE{_OUTPUTS.format(6, 8, 'A')}": Function(
        layout.GLOO_WORK, communicator=2, data=3
    ),
    # Older releases do not pass the group, so all of a rank's groups count as one.
    f"{_GROUP}9AsyncWorkC2E{_OUTPUTS.format(2, 4, 6)}": Function(layout.GLOO_WORK, data=2),
    f"{_GROUP}4sendERSt6vectorIN2at6Tensor": Function(layout.GLOO_TRANSFER, layout.OP_SEND),
    f"{_GROUP}4recvERSt6vectorIN2at6Tensor": Function(layout.GLOO_TRANSFER, layout.OP_RECV),
}


def functions_in(library: Elf, name: str) -> dict[int, Function]:
    """Returns the functions to probe, by their offsets in the file."""
    wanted = _GLOO if name.startswith("libtorch_cpu") else _NCCL
    found = library.functions_starting_with(list(wanted))
    return {found[offset]: function for offset, function in wanted.items() if offset in found}


class _Library:
    def __init__(self, mapped: MappedObject, functions: dict[int, Function], first: int) -> None:
        self.mapped = mapped
        self.functions = functions
        self.slots = {offset: first + index for index, offset in enumerate(functions)}
        self.links: dict[Link, list[int]] = {}  # with the offsets that each covers

    def offsets(self, polls: bool) -> list[int]:
        """Returns the offsets of the functions that have no probe."""
        probed = {offset for offsets in self.links.values() for offset in offsets}
        return [
            offset
            for offset, function in self.functions.items()
            if (function.kind == layout.NCCL_POLL) == polls and offset not in probed
        ]


class _Rank:
    def __init__(self, start_stack: int, from_the_start: bool) -> None:
        self.start_stack = start_stack  # differs after an exec
        self.from_the_start = from_the_start
        self.lock = threading.Lock()
        self.libraries: list[_Library] = []
        self.sites = layout.CallSites()
        self.hits_at_resume = [0] * layout.MAX_CALL_SITES
        self.paused = False
        self.resumed: int | None = None


class Heartbeats:
    """Probes are per process, so that one rank's pause leaves the others' counts alone."""

    def __init__(self, probes: Probes, hits_per_second: float) -> None:
        self._probes = probes
        self._sites, self._heartbeats = probes.map("call_sites"), probes.map("heartbeats")
        self._time_per_hit = int(SECOND / hits_per_second)
        self._ranks: dict[ProcessKey, _Rank] = {}
        self._files: dict[object, dict[int, Function]] = {}
        self._adding = threading.Lock()
        # Apart, so that clearing up after one job does not keep another slowed down.
        self._pacing = ThreadPoolExecutor(4, "pacing")
        self._clearing = ThreadPoolExecutor(1, "clearing")

    def __iter__(self) -> Iterator[ProcessKey]:
        return iter(list(self._ranks))

    def add(self, key: ProcessKey, just_mapped: bool) -> None:
        """Starts counting a rank's collectives. Can block."""
        with self._adding:
            found = proc.stat(key.pid)
            if not found or found.key != key:
                return
            if key in self._ranks and self._ranks[key].start_stack != found.start_stack:
                self.remove(key)
            rank = self._ranks.get(key) or _Rank(found.start_stack, just_mapped)
            known = {library.mapped.inode for library in rank.libraries}
            for mapped in mapped_objects(key.pid, LIBRARIES)[:_MAX_LIBRARIES]:
                if mapped.inode not in known:
                    known.add(mapped.inode)
                    with contextlib.suppress(BadElf, OSError, OverflowError):
                        self._add_library(key, rank, mapped, just_mapped)
        if not proc.is_alive(key):
            self.remove(key)

    def remove(self, key: ProcessKey) -> None:
        if rank := self._ranks.pop(key, None):
            self._sites.delete(c_uint32(key.pid))
            self._heartbeats.delete(c_uint32(key.pid))
            self._clearing.submit(self._detach, rank, lambda _: True)

    def read(self, key: ProcessKey) -> Heartbeat | None:
        rank, heartbeat = self._ranks.get(key), layout.Heartbeat()
        if not rank or not self._heartbeats.lookup(c_uint32(key.pid), heartbeat):
            return None
        now, paused = time.monotonic_ns(), rank.paused
        if paused and now >= heartbeat.paid_until + _SHORTEST_PAUSE and not rank.lock.locked():
            self._pacing.submit(self._resume, key, rank, list(heartbeat.hits))
        communicators = [
            _communicator(communicator)
            for communicator in heartbeat.communicators
            if communicator.in_use
        ]
        return Heartbeat(
            communicators=sorted(communicators, key=lambda each: each.time),
            reductions=heartbeat.reductions,
            hits=sum(heartbeat.hits),
            forming=bool(heartbeat.forming.result),
            from_the_start=rank.from_the_start,
            blind_until=now if paused else rank.resumed,
        )

    def pause(self, key: ProcessKey) -> None:
        """Takes off the probes that were hit, until the rank has earned more hits."""
        rank, heartbeat = self._ranks.get(key), layout.Heartbeat()
        if rank and self._heartbeats.lookup(c_uint32(key.pid), heartbeat):
            hits = [
                now - then for now, then in zip(heartbeat.hits, rank.hits_at_resume, strict=True)
            ]
            rank.paused = True
            self._pacing.submit(self._detach, rank, lambda slots: sum(hits[at] for at in slots))

    @contextlib.contextmanager
    def noting_polls(self, keys: list[ProcessKey]) -> Iterator[None]:
        """Records polls for a while only: a stuck rank polls for each piece of queued work."""
        links: list[Link] = []
        for key in keys:
            for library in list(rank.libraries) if (rank := self._ranks.get(key)) else ():
                with contextlib.suppress(OSError):
                    links += self._attach(key, library, library.offsets(polls=True))
        try:
            yield
        finally:
            for link in links:
                self._clearing.submit(self._probes.detach, link)

    def _add_library(
        self, key: ProcessKey, rank: _Rank, mapped: MappedObject, just_mapped: bool
    ) -> None:
        with _opened(key, mapped) as file:
            elf, status = Elf(partial(os.pread, file)), os.fstat(file)
            version = (status.st_dev, status.st_ino, status.st_ctime_ns)
            if len(self._files) > _MAX_KNOWN_FILES:
                self._files.clear()
            if version not in self._files:
                self._files[version] = functions_in(elf, os.path.basename(mapped.path))
            first = sum(len(library.functions) for library in rank.libraries)
            library = _Library(mapped, self._files[version], first)
            if not library.functions or first + len(library.functions) > layout.MAX_CALL_SITES:
                return
            for offset, function in library.functions.items():
                address = mapped.address + elf.address_of(offset) - elf.address_of(0)
                rank.sites.sites[library.slots[offset]] = layout.CallSite(address, *function)
        rank.sites.start, rank.sites.time_per_hit = key.start, self._time_per_hit
        if key not in self._ranks:
            heartbeat = layout.Heartbeat(paid_until=time.monotonic_ns() - _FIRST_ALLOWANCE)
            if not self._heartbeats.update(c_uint32(key.pid), heartbeat):
                return
            self._ranks[key] = rank
        self._sites.update(c_uint32(key.pid), rank.sites)
        rank.from_the_start &= just_mapped
        with rank.lock:
            library.links = self._attach(key, library, library.offsets(polls=False))
            rank.libraries.append(library)
        if key not in self._ranks:  # it has ended meanwhile
            self._detach(rank, lambda _: True)

    def _attach(
        self, key: ProcessKey, library: _Library, offsets: list[int]
    ) -> dict[Link, list[int]]:
        if not offsets:
            return {}
        with _opened(key, library.mapped) as file:
            return self._probes.attach_to_functions(
                *COLLECTIVE_PROBES, f"/proc/self/fd/{file}", offsets, key.pid
            )

    def _detach(self, rank: _Rank, urgency: Callable[[list[int]], int]) -> None:
        """Those links for whose slots that is not 0, the most urgent first."""
        with rank.lock:
            links = [
                (urgency([library.slots[offset] for offset in offsets]), link, library)
                for library in rank.libraries
                for link, offsets in library.links.items()
            ]
            for urgent, link, library in sorted(links, key=lambda each: -each[0]):
                if urgent:
                    del library.links[link]
                    self._probes.detach(link)

    def _resume(self, key: ProcessKey, rank: _Rank, hits: list[int]) -> None:
        with rank.lock, contextlib.suppress(OSError):
            if rank.paused and self._ranks.get(key) is rank:
                for library in rank.libraries:
                    library.links |= self._attach(key, library, library.offsets(polls=False))
                rank.hits_at_resume, rank.resumed = hits, time.monotonic_ns()
                rank.paused = False


@contextlib.contextmanager
def _opened(key: ProcessKey, mapped: MappedObject) -> Iterator[int]:
    if (file := open_mapped(key.pid, mapped)) is None:
        raise FileNotFoundError
    try:
        yield file
    finally:
        os.close(file)


def _communicator(entry: layout.Communicator) -> Communicator:
    numbers = range(max(entry.count - layout.RECENT_CALLS, 0) + 1, entry.count + 1)
    words = ((number, entry.recent[number % layout.RECENT_CALLS]) for number in numbers)
    has_place = 0 <= entry.rank < entry.size <= _LARGEST_GROUP
    return Communicator(
        library="gloo" if entry.is_gloo else "nccl",
        address=entry.address,
        identity=f"{entry.identity:016x}" if entry.identity else None,
        rank=entry.rank if has_place else None,
        size=entry.size if has_place else None,
        count=entry.count,
        transfers=entry.transfers,
        time=entry.time,
        last=_call(entry.last, entry.count) if entry.count or entry.transfers else None,
        recent=[_call(word, at) for at, word in words if word and word >> 48 & 0xFF == at & 0xFF],
        finished=not entry.work if entry.is_gloo and entry.count else None,
        polled=entry.polled or None,
    )


def _call(word: int, number: int) -> Call:
    op, size = word >> 56, word & layout.UNKNOWN_SIZE
    name = _OPERATIONS[op] if op < len(_OPERATIONS) else "collective"
    return Call(number, name, None if size == layout.UNKNOWN_SIZE else size)
