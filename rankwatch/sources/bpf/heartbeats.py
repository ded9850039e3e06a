"""Puts probes on each rank's NCCL and gloo calls, reads their counts, and bounds their cost."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint32
from functools import partial

from rankwatch.model.heartbeats import Backlog, Call, Communicator, Heartbeat
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.backlog import Backlogs, identity_name, operation_name
from rankwatch.sources.bpf.code_samples import CodeSamples, threads_of, waits_for_gpu
from rankwatch.sources.bpf.functions import (
    LIBRARIES,
    Function,
    functions_in,
    op_offset_in,
    work_checks_in,
)
from rankwatch.sources.bpf.loader import COLLECTIVE_PROBES, Link, Probes
from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import MappedObject, mapped_objects, open_mapped
from rankwatch.sources.rank_state import has_nccl_watchdog

_FIRST_ALLOWANCE = 4 * SECOND
# Putting probes on or taking them off can hold up every fork on the node.
_SHORTEST_PAUSE = 300 * SECOND
_ON_ITS_WAY_OUT = 5 * SECOND
_LARGEST_GROUP = 1 << 20
_MAX_LIBRARIES = 4
_MAX_KNOWN_FILES = 64
# Once half the table is in use, a launcher with this many gets no more.
_RANKS_OF_ONE_LAUNCHER = 16
SAMPLES_A_SECOND_IN_A_PAUSE = 50
_SAMPLES_A_SECOND_IN_A_SILENCE = 1000
# Those that have no name, of the nccl2 backend and of old releases, turn once a second.
_SLOWEST_WATCHDOG_SECONDS = 1.2

# Each set is put on and taken off together.
_CALLS = (
    layout.NCCL_CALL, layout.GLOO_WORK, layout.GLOO_TRANSFER, layout.GLOO_FINISHED,
    layout.GLOO_FAILED,
)  # fmt: skip
_RARE = (layout.NCCL_ABORT, layout.NCCL_SPLIT, layout.NCCL_INIT, layout.NCCL_INIT_SCALABLE)
_POLLS = (layout.NCCL_POLL, layout.NCCL_WORK)


class _Library:
    def __init__(self, mapped: MappedObject, functions: dict[int, Function], first: int) -> None:
        self.mapped = mapped
        self.functions = functions
        self.slots = {offset: first + index for index, offset in enumerate(functions)}
        self.links: dict[Link, list[int]] = {}  # with the offsets that each covers

    def offsets(self, kinds: tuple[int, ...]) -> list[int]:
        """Returns the offsets of the functions that have no probe."""
        probed = {offset for offsets in self.links.values() for offset in offsets}
        return [
            offset
            for offset, function in self.functions.items()
            if function.kind in kinds and offset not in probed
        ]


class _Rank:
    def __init__(self, start_stack: int, parent: int, from_the_start: bool) -> None:
        self.parent = parent
        self.start_stack = start_stack  # differs after an exec
        self.from_the_start = from_the_start
        self.lock = threading.Lock()
        self.libraries: list[_Library] = []
        self.sites = layout.CallSites()
        self.hits_at_resume = [0] * layout.MAX_CALL_SITES
        self.paused = False
        self.resumed: int | None = None
        self.next_try = 0  # when its pause ends if no silence comes first
        self.samples: CodeSamples | None = None  # during a pause
        self.ran: int | None = None
        self.last_used: Communicator | None = None
        self.work_checks_sought = False
        self.backlog: Backlog | None = None

    @property
    def work_checks(self) -> list[Function]:
        functions = (each for library in self.libraries for each in library.functions.values())
        return [each for each in functions if each.kind == layout.NCCL_WORK]


class Heartbeats:
    """Probes are per process, so that one rank's pause leaves the others' counts alone."""

    def __init__(self, probes: Probes, hits_per_second: float) -> None:
        self._probes = probes
        self._sites, self._heartbeats = probes.map("call_sites"), probes.map("heartbeats")
        self._backlogs = Backlogs(probes)
        self._time_per_hit = int(SECOND / hits_per_second)
        self._ranks: dict[ProcessKey, _Rank] = {}
        self.refused: set[ProcessKey] = set()  # for lack of room
        self._files: dict[object, dict[int, Function]] = {}
        self._adding = threading.Lock()
        # Apart, so that clearing up after one job does not keep another slowed down.
        self._pacing = ThreadPoolExecutor(4, "pacing")
        self._clearing = ThreadPoolExecutor(1, "clearing")

    def __iter__(self) -> Iterator[ProcessKey]:
        return iter([*list(self._ranks), *list(self.refused)])

    def add(self, key: ProcessKey, just_mapped: bool) -> None:
        """Starts counting a rank's collectives. Can block."""
        with self._adding:
            found = proc.stat(key.pid)
            if not found or found.key != key:
                return
            if key in self._ranks and self._ranks[key].start_stack != found.start_stack:
                self.remove(key)
            rank = self._ranks.get(key) or _Rank(found.start_stack, found.parent, just_mapped)
            known = {library.mapped.inode for library in rank.libraries}
            for mapped in mapped_objects(key.pid, LIBRARIES)[:_MAX_LIBRARIES]:
                if mapped.inode not in known:
                    known.add(mapped.inode)
                    with contextlib.suppress(BadElf, OSError, OverflowError):
                        self._add_library(key, rank, mapped, just_mapped)
        if not proc.is_alive(key):
            self.remove(key)

    def remove(self, key: ProcessKey) -> None:
        self.refused.discard(key)
        if rank := self._ranks.pop(key, None):
            self._sites.delete(c_uint32(key.pid))
            self._heartbeats.delete(c_uint32(key.pid))
            self._clearing.submit(self._detach, rank, lambda _: True)

    def read(self, key: ProcessKey) -> Heartbeat | None:
        rank, heartbeat = self._ranks.get(key), layout.Heartbeat()
        if not rank or not self._heartbeats.lookup(c_uint32(key.pid), heartbeat):
            return None
        now, paused = time.monotonic_ns(), rank.paused
        if paused and now >= max(heartbeat.paid_until, rank.next_try) and not rank.lock.locked():
            self._pacing.submit(self._resume, key, rank)
        samples = rank.samples
        if samples and any(each["program"] for each in samples.take()):
            rank.ran = rank.ran and now
        communicators = [
            _communicator(communicator)
            for communicator in heartbeat.communicators
            if communicator.in_use
        ]
        # Communicators that form later can push out all that it has used.
        if used := [each for each in communicators if each.last]:
            rank.last_used = max(used, key=lambda each: each.time)
        elif rank.last_used:
            communicators.append(rank.last_used)
        latest = rank.last_used.time if rank.last_used else 0
        is_after_abort = 0 < heartbeat.aborted <= latest < heartbeat.aborted + _ON_ITS_WAY_OUT
        if rank.backlog and (paused or latest > rank.backlog.time) and not is_after_abort:
            rank.backlog = None
        return Heartbeat(
            communicators=sorted(communicators, key=lambda each: each.time),
            reductions=heartbeat.reductions,
            hits=sum(heartbeat.hits),
            forming=bool(heartbeat.forming.result),
            from_the_start=rank.from_the_start,
            blind_until=now if paused else rank.resumed,
            ran=rank.ran,
            aborted=heartbeat.aborted or None,
            backlog=rank.backlog,
            caller=heartbeat.caller,
        )

    def pause(self, key: ProcessKey) -> None:
        """Takes off the probes on calls that were hit, and samples whether the rank runs on."""
        rank, heartbeat = self._ranks.get(key), layout.Heartbeat()
        if rank and self._heartbeats.lookup(c_uint32(key.pid), heartbeat):
            rank.paused, rank.ran = True, time.monotonic_ns()
            rank.next_try = rank.ran + _SHORTEST_PAUSE
            self._pacing.submit(self._pause, key, rank, heartbeat)

    def resume(self, keys: list[ProcessKey]) -> None:
        """Ends the pauses of a silent job's ranks. Blocks."""
        ranks = {key: rank for key in keys if (rank := self._ranks.get(key))}
        for rank in ranks.values():
            rank.ran = None  # of all at once, or the last would pass for the job's sign of life
        for key, rank in ranks.items():
            self._resume(key, rank)

    @contextlib.contextmanager
    def noting_polls(self, keys: list[ProcessKey]) -> Iterator[float]:
        """Finds each rank's backlog. Yields the least number of seconds that this needs.

        It is for a while only: a stuck rank polls for each piece of queued work.
        """
        ranks = {key: rank for key in keys if (rank := self._ranks.get(key))}
        links: list[Link] = []
        samples: dict[ProcessKey, CodeSamples] = {}
        blind, began = set(), time.monotonic_ns()
        self._backlogs.clear(list(ranks))
        try:
            for key, rank in ranks.items():
                self._add_work_checks(key, rank)
                try:
                    for library in list(rank.libraries):
                        links += self._attach(key, library, library.offsets(_POLLS))
                except OSError:
                    blind.add(key)
                threads = threads_of(key.pid, self._raw(key).caller)
                samples[key] = CodeSamples(key.pid, threads, _SAMPLES_A_SECOND_IN_A_SILENCE)
            unnamed = [not has_nccl_watchdog(key.pid) for key in ranks]
            may_be_slow = any(unnamed) and any(each.work_checks for each in ranks.values())
            yield _SLOWEST_WATCHDOG_SECONDS if may_be_slow else 0
            backlogs = self._backlogs.take(list(ranks), began)
            # With the blocking wait there is no watchdog. Some releases do not name theirs.
            works = (work for each in backlogs.values() for work in each.unfinished)
            has_watchdog = any(not work.is_awaited for work in works) or not all(unnamed)
            for key, found in backlogs.items():
                rank = ranks[key]
                found.shows_work = has_watchdog and bool(rank.work_checks) and key not in blind
                did_wait = bool(rank.backlog and rank.backlog.waits_for_gpu_since)
                if any(waits_for_gpu(each, did_wait) for each in samples[key].take()):
                    found.waits_for_gpu_since = began
                rank.backlog = found.after(rank.backlog)
        finally:
            for link in links:
                self._clearing.submit(self._probes.detach, link)

    def _raw(self, key: ProcessKey) -> layout.Heartbeat:
        heartbeat = layout.Heartbeat()
        self._heartbeats.lookup(c_uint32(key.pid), heartbeat)
        return heartbeat

    def _add_work_checks(self, key: ProcessKey, rank: _Rank) -> None:
        """Only at the first silence, since it reads all of PyTorch's symbols."""
        with self._adding, contextlib.suppress(BadElf, OSError, OverflowError):
            if rank.work_checks_sought:
                return
            rank.work_checks_sought = True
            # The lowest of each, since with large pages several segments can map a file's start.
            mapped = reversed(mapped_objects(key.pid, LIBRARIES))
            torch = {os.path.basename(each.path): each for each in mapped}
            cpu, cuda = torch.get("libtorch_cpu.so"), torch.get("libtorch_cuda.so")
            if not cpu or not cuda:
                return
            with _opened(key, cpu) as file:
                find = partial(work_checks_in, op_at=op_offset_in(Elf(partial(os.pread, file))))
            library = self._with_sites(key, rank, cuda, find, "work")
            if library and self._ranks.get(key) is rank:
                self._sites.update(c_uint32(key.pid), rank.sites)
                rank.libraries.append(library)

    def _with_sites(
        self,
        key: ProcessKey,
        rank: _Rank,
        mapped: MappedObject,
        find: Callable[[Elf], dict[int, Function]],
        purpose: str,
    ) -> _Library | None:
        """Enters a library's functions among the rank's call sites, if it has any and they fit."""
        with _opened(key, mapped) as file:
            elf, status = Elf(partial(os.pread, file)), os.fstat(file)
            version = (status.st_dev, status.st_ino, status.st_ctime_ns, purpose)
            if len(self._files) > _MAX_KNOWN_FILES:
                self._files.clear()
            if version not in self._files:
                self._files[version] = find(elf)
            first = sum(len(library.functions) for library in rank.libraries)
            library = _Library(mapped, self._files[version], first)
            if not library.functions or first + len(library.functions) > layout.MAX_CALL_SITES:
                return None
            for offset, function in library.functions.items():
                address = mapped.address + elf.address_of(offset) - elf.address_of(0)
                rank.sites.sites[library.slots[offset]] = layout.CallSite(address, *function)
        return library

    def _add_library(
        self, key: ProcessKey, rank: _Rank, mapped: MappedObject, just_mapped: bool
    ) -> None:
        find = partial(functions_in, name=os.path.basename(mapped.path))
        if not (library := self._with_sites(key, rank, mapped, find, "calls")):
            return
        rank.sites.start, rank.sites.time_per_hit = key.start, self._time_per_hit
        if key not in self._ranks:
            heartbeat = layout.Heartbeat(paid_until=time.monotonic_ns() - _FIRST_ALLOWANCE)
            if not self._has_room(rank) or not self._heartbeats.update(
                c_uint32(key.pid), heartbeat
            ):
                self.refused.add(key)
                return
            self._ranks[key] = rank
        self._sites.update(c_uint32(key.pid), rank.sites)
        rank.from_the_start &= just_mapped
        with rank.lock:
            library.links = self._attach(key, library, library.offsets(_CALLS))
            rank.libraries.append(library)
            library.links |= self._attach(key, library, library.offsets(_RARE))
        if key not in self._ranks:  # it has ended meanwhile
            self._detach(rank, lambda _: True)

    def _has_room(self, rank: _Rank) -> bool:
        parents = [each.parent for each in list(self._ranks.values())]
        is_crowded = len(parents) >= self._probes.entries["heartbeats"] // 2
        return not is_crowded or parents.count(rank.parent) < _RANKS_OF_ONE_LAUNCHER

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

    def _pause(self, key: ProcessKey, rank: _Rank, heartbeat: layout.Heartbeat) -> None:
        hits = [
            now - then if site.kind in _CALLS else 0
            for now, then, site in zip(
                heartbeat.hits, rank.hits_at_resume, rank.sites.sites, strict=True
            )
        ]
        self._detach(rank, lambda slots: sum(hits[at] for at in slots) if rank.paused else 0)
        with rank.lock:
            if rank.paused and not rank.samples:
                threads = threads_of(key.pid, heartbeat.caller)
                rank.samples = CodeSamples(key.pid, threads, SAMPLES_A_SECOND_IN_A_PAUSE)

    def _resume(self, key: ProcessKey, rank: _Rank) -> None:
        with rank.lock, contextlib.suppress(OSError):
            if rank.paused and self._ranks.get(key) is rank:
                rank.hits_at_resume = list(self._raw(key).hits)
                for library in rank.libraries:
                    library.links |= self._attach(key, library, library.offsets(_CALLS))
                rank.resumed, rank.paused = time.monotonic_ns(), False
                rank.samples = rank.ran = None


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
        identity=identity_name(entry.identity),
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
    return Call(number, operation_name(op), None if size == layout.UNKNOWN_SIZE else size)
