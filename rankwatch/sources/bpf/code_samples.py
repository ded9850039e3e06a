"""Samples which library a thread runs in, with a timer of the kernel and no change to its code."""

import contextlib
import mmap
import os
import re
import struct
from collections import Counter
from itertools import starmap

from rankwatch.model.process import SECOND
from rankwatch.sources import proc
from rankwatch.sources.bpf import syscalls
from rankwatch.sources.code_map import CodeMap

_SOFTWARE, _TASK_CLOCK, _WITH_ADDRESS, _SAMPLE = 1, 1, 1, 9
_WITH_STACK, _STACK_BYTES = 1 << 13, 256
_ONLY_USER_SPACE = 1 << 5 | 1 << 6
_BUFFER_SIZE = max(32 << 10, mmap.PAGESIZE)
_HEAD_AND_TAIL, _POSITIONS = 1024, struct.Struct("QQ")
_RECORD = struct.Struct("IHHQ")

_ENOUGH_SAMPLES = 5
_STRAY_SHARE = 0.2


class CodeSamples:
    """Counts samples by the kinds of `CodeMap`.

    Given such a map, a sample in the C library or the kernel counts for the code that called it.
    """

    def __init__(
        self, pid: int, threads: list[int], per_second: float, code: CodeMap | None = None
    ) -> None:
        self._code, self._stack = code or CodeMap(pid), _STACK_BYTES if code else 0
        self._buffers: list[mmap.mmap] = []
        for thread in threads:
            # Only root may sample the kernel.
            for flags in (0, _ONLY_USER_SPACE) if code else (_ONLY_USER_SPACE,):
                with contextlib.suppress(OSError):
                    self._buffers.append(_start_sampling(thread, per_second, self._stack, flags))
                    break

    @property
    def works(self) -> bool:
        return bool(self._buffers)

    def take(self) -> list[Counter[str]]:
        """Returns each thread's samples since the last call."""
        return [Counter(starmap(self._kind, _samples_in(each))) for each in self._buffers]

    def _kind(self, address: int, stack: bytes) -> str:
        kind = "system" if address >> 63 else self._code.kind_at(address) or "other"
        return (kind == "system" and self._code.caller_in(stack)) or kind


def waits_for_gpu(samples: Counter[str], did_before: bool) -> bool:
    """Whether the thread stays in the CUDA driver, which spins and reads the clock to wait.

    All of a few samples can fall into the clock.
    """
    elsewhere = samples["other"] + samples["torch"]
    strays = samples["program"] or elsewhere > _STRAY_SHARE * samples.total()
    is_held = samples.total() >= _ENOUGH_SAMPLES and not strays
    return is_held and (did_before or samples["driver"] > 0)


def threads_of(pid: int, caller: int) -> list[int]:
    """Returns the main thread, the one that knows itself as `caller`, and autograd's."""
    wanted = rb"^NSpid:.*\s%d$|^Name:\spt_autograd" % caller
    found = {pid}
    for thread in proc.threads(pid):
        if re.search(wanted, proc.read_file(f"/proc/{pid}/task/{thread}/status") or b"", re.M):
            found.add(thread)
    return sorted(found)


def _start_sampling(thread: int, per_second: float, stack: int, flags: int) -> mmap.mmap:
    """Returns the buffer. Sampling ends when that is dropped."""
    event = syscalls.PerfEvent(_SOFTWARE, config=_TASK_CLOCK, period=int(SECOND / per_second))
    event.sampled, event.flags = _WITH_ADDRESS | _WITH_STACK * bool(stack), flags
    event.stack_bytes = stack
    descriptor = syscalls.open_perf_event(event, thread, -1)
    try:
        return mmap.mmap(descriptor, mmap.PAGESIZE + _BUFFER_SIZE)
    finally:
        os.close(descriptor)


def _samples_in(buffer: mmap.mmap) -> list[tuple[int, bytes]]:
    """Returns each one's address, and the top of its stack if that was asked for."""
    head, tail = _POSITIONS.unpack_from(buffer, _HEAD_AND_TAIL)
    # Twice, for the records that wrap around.
    data, samples = buffer[mmap.PAGESIZE :] * 2 if tail < head else b"", []
    while tail < head:
        at = tail % _BUFFER_SIZE
        kind, _, size, address = _RECORD.unpack_from(data, at)
        if kind == _SAMPLE:  # a stack lies between two sizes
            samples.append((address, data[at + _RECORD.size + 8 : at + size - 8]))
        tail += size or _BUFFER_SIZE
    struct.pack_into("Q", buffer, _HEAD_AND_TAIL + 8, head)
    return samples
