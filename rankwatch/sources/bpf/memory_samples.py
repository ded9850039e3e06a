"""Reads the memory of processes through the iterator of bpf/memory_samples.c."""

import ctypes
import time
from ctypes import c_uint32

from rankwatch.model.process import ProcessKey, ProcessMemory
from rankwatch.sources.bpf import layout, syscalls
from rankwatch.sources.bpf.loader import Link
from rankwatch.sources.proc import PAGE


def read_samples(iterator: Link) -> dict[ProcessKey, ProcessMemory]:
    """Returns the memory of each process that is watched or large."""
    with open(
        syscalls.bpf(syscalls.ITERATOR_CREATE, (c_uint32 * 2)(iterator.handle)), "rb"
    ) as file:
        data = file.read()
    now, found = time.monotonic_ns(), {}
    for offset in range(0, len(data), ctypes.sizeof(layout.MemorySample)):
        sample = layout.MemorySample.from_buffer_copy(data, offset)
        memory = sample.memory
        resident = memory.anon, memory.file, memory.shmem
        # The kernel raises its mark only when memory is given back.
        peak, pinned = max(memory.peak, sum(resident)), max(sample.locked, sample.pinned)
        sizes = (pages * PAGE for pages in (*resident, memory.swap, peak, pinned))
        found[ProcessKey(sample.key.pid, sample.key.start)] = ProcessMemory(now, *sizes)
    return found
