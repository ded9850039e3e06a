"""Reads the kernel's ring buffer, or its perf buffers, without libbpf."""

import contextlib
import ctypes
import errno
import mmap
import os
import select
import struct
import threading
import time
from collections.abc import Iterator
from ctypes import c_uint32

from rankwatch.model.messages import msg
from rankwatch.sources.bpf import layout, syscalls
from rankwatch.sources.bpf.loader import MAX_RECORDS_AT_ONCE
from rankwatch.sources.bpf.syscalls import Map
from rankwatch.sources.proc import PAGE

_RING_HEADER = 8
_BUSY, _DISCARDED = 1 << 31, 1 << 30

_SOFTWARE, _BPF_OUTPUT = 1, 10
_WITH_TIME, _WITH_DATA = 1 << 2, 1 << 10
_USE_CLOCK = 1 << 25
_HEAD, _TAIL = 1024, 1032
_LOST, _SAMPLE = 2, 9
_PERF_HEADER = struct.Struct("<IHHQ")  # the kind, flags, the size and a sample's time
_SAMPLE_START = _PERF_HEADER.size + 4
# Powers of two. A deep stack takes 25 KiB.
_SMALLEST, _LARGEST, _ALL_CPUS = 128 << 10, 1 << 20, 8 << 20

_ordering = threading.Lock()


def _fence() -> None:
    """Acts as the memory barrier that arm64 needs, by releasing and taking a lock."""
    for _ in range(2):
        with _ordering:
            pass


def _position(memory: mmap.mmap, offset: int = 0) -> int:
    """Reads a position in a single access, as the kernel moves it meanwhile."""
    with memoryview(memory) as view, view.cast("Q") as words:
        position = words[offset // 8]
    _fence()
    return position


def _set_position(memory: mmap.mmap, offset: int, position: int) -> None:
    _fence()
    ctypes.c_uint64.from_buffer(memory, offset).value = position
    _fence()


class RingBuffer:
    dropped = 0

    def __init__(self, ring: Map, size: int) -> None:
        self._descriptor, self._size = ring.descriptor, size
        self._consumer = mmap.mmap(ring.descriptor, PAGE)
        # The kernel maps the data twice, so that no record wraps around.
        self._data = mmap.mmap(ring.descriptor, PAGE + 2 * size, prot=mmap.PROT_READ, offset=PAGE)

    def fileno(self) -> int:
        return self._descriptor

    def read(self) -> list[bytes]:
        records: list[bytes] = []
        consumed = _position(self._consumer)
        while consumed < _position(self._data) and len(records) < MAX_RECORDS_AT_ONCE:
            start = PAGE + consumed % self._size + _RING_HEADER
            header = _position(self._data, start - _RING_HEADER)
            if header & _BUSY:
                break
            size = header & (_DISCARDED - 1)
            if not header & _DISCARDED:
                records.append(self._data[start : start + size])
            consumed += (_RING_HEADER + size + 7) & ~7
            _set_position(self._consumer, 0, consumed)
        return records

    def close(self) -> None:
        self._consumer.close()
        self._data.close()


class CpuBuffer:
    """One CPU's records, after a page that says where they begin and end."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._size = len(memory) - PAGE
        self.dropped = 0

    def is_empty(self) -> bool:
        return _position(self._memory, _HEAD) == _position(self._memory, _TAIL)

    def take(self, until: int) -> Iterator[tuple[int, bytes]]:
        """Each with the time at which it was sent."""
        head, tail = _position(self._memory, _HEAD), _position(self._memory, _TAIL)
        while tail < head:
            kind, _, size, sent = _PERF_HEADER.unpack(self._bytes(tail, _PERF_HEADER.size))
            if kind == _SAMPLE:
                if sent > until:
                    break
                padded = self._bytes(tail + _SAMPLE_START, size - _SAMPLE_START)
                yield sent, padded[: layout.Header.from_buffer_copy(padded).size]
            elif kind == _LOST:
                self.dropped += int.from_bytes(self._bytes(tail + _PERF_HEADER.size, 8), "little")
            tail += size
        _set_position(self._memory, _TAIL, tail)

    def _bytes(self, position: int, size: int) -> bytes:
        start = PAGE + position % self._size
        first = self._memory[start : start + size]
        return first + self._memory[PAGE : PAGE + size - len(first)]


def in_order(buffers: list[CpuBuffer], until: int) -> list[bytes]:
    """What was sent after the read began has to wait. Its cause may have reached a buffer that
    had been read by then, and a fork must not follow its child's exit.
    """
    taken = [record for buffer in buffers for record in buffer.take(until)]
    return [record for _, record in sorted(taken, key=lambda each: each[0])]


class PerfBuffers:
    """The probes count what they send on a CPU that comes online later as lost."""

    def __init__(self, table: Map, cpus: int) -> None:
        self._buffers: list[CpuBuffer] = []
        size = min(max(_ALL_CPUS >> (cpus - 1).bit_length(), _SMALLEST), _LARGEST)
        with contextlib.ExitStack() as opened:
            self._poll = opened.enter_context(select.epoll())
            # A perf buffer announces each record only once, so this stands for those that wait.
            self._waiting = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            opened.callback(os.close, self._waiting)
            self._poll.register(self._waiting, select.EPOLLIN)
            for cpu in range(cpus):
                if (event := _open_output(cpu)) is None:
                    continue
                opened.callback(os.close, event)
                self._buffers.append(CpuBuffer(opened.enter_context(mmap.mmap(event, PAGE + size))))
                self._poll.register(event, select.EPOLLIN)
                if not table.update(c_uint32(cpu), c_uint32(event)):
                    raise OSError(
                        errno.EINVAL, msg("cannot create a perf buffer for CPU {cpu}", cpu=cpu)
                    )
            self._opened = opened.pop_all()
        # Adding this to an event loop swallows the announcements so far.
        os.eventfd_write(self._waiting, 1)

    @property
    def dropped(self) -> int:
        return sum(buffer.dropped for buffer in self._buffers)

    def fileno(self) -> int:
        return self._poll.fileno()

    def read(self) -> list[bytes]:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._waiting)
        now = time.monotonic_ns()
        filled = [buffer for buffer in self._buffers if not buffer.is_empty()]
        records = in_order(filled, now)
        if not all(buffer.is_empty() for buffer in filled):
            os.eventfd_write(self._waiting, 1)
        return records

    def close(self) -> None:
        self._opened.close()


def _open_output(cpu: int) -> int | None:
    """Opens a CPU's buffer. None for a CPU that is offline."""
    event = syscalls.PerfEvent(_SOFTWARE, config=_BPF_OUTPUT, period=1, wakeup_events=1)
    event.sampled, event.flags = _WITH_TIME | _WITH_DATA, _USE_CLOCK
    event.clock = time.CLOCK_MONOTONIC
    try:
        return syscalls.open_perf_event(event, -1, cpu)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
    return None
