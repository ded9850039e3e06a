"""Samples which library a thread runs in, with a timer of the kernel and no change to its code."""

import contextlib
import mmap
import os
import re
import struct
from bisect import bisect_right
from collections import Counter

from rankwatch.model.process import SECOND
from rankwatch.sources import proc
from rankwatch.sources.bpf import syscalls

_SOFTWARE, _TASK_CLOCK, _WITH_ADDRESS, _SAMPLE = 1, 1, 1, 9
_ONLY_USER_SPACE = 1 << 5 | 1 << 6
_BUFFER_SIZE = 4 * mmap.PAGESIZE
_HEAD_AND_TAIL, _POSITIONS = 1024, struct.Struct("QQ")
_RECORD = struct.Struct("IHHQ")

_CODE = re.compile(rb"^(\w+)-(\w+) ..x. \S+ \S+ \d+ +(.+)$", re.M)
_KINDS = re.compile(
    rb"(?P<program>(lib)?python)|(?P<driver>libcuda(rt)?[.-]|libnvidia)"
    rb"|(?P<system>lib(c|pthread|rt|stdc\+\+)[.-]|ld-|\[vdso)"
)
_MAX_MAPS = 4 << 20
_ENOUGH_SAMPLES = 5
_STRAY_SHARE = 0.2


class CodeSamples:
    """Counts samples as of the "program", the CUDA "driver", the "system" or "other" code."""

    def __init__(self, pid: int, threads: list[int], per_second: int) -> None:
        self._regions = _code_of(pid)
        self._buffers: list[mmap.mmap] = []
        for thread in threads:
            with contextlib.suppress(OSError):
                self._buffers.append(_start_sampling(thread, per_second))

    def take(self) -> list[Counter[str]]:
        """Returns each thread's samples since the last call."""
        return [Counter(map(self._kind_at, _addresses_in(each))) for each in self._buffers]

    def _kind_at(self, address: int) -> str:
        index = bisect_right(self._regions, address, key=lambda region: region[0]) - 1
        is_inside = index >= 0 and address < self._regions[index][1]
        return self._regions[index][2] if is_inside else "other"


def waits_for_gpu(samples: Counter[str], did_before: bool) -> bool:
    """Whether the thread stays in the CUDA driver, which spins and reads the clock to wait.

    All of a few samples can fall into the clock.
    """
    strays = samples["program"] or samples["other"] > _STRAY_SHARE * samples.total()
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


def _code_of(pid: int) -> list[tuple[int, int, str]]:
    try:
        program = os.readlink(b"/proc/%d/exe" % pid)
        regions = _CODE.findall(proc.read_whole(f"/proc/{pid}/maps", _MAX_MAPS))
    except OSError:
        return []
    return [
        (int(start, 16), int(end, 16), kind)
        for start, end, path in regions
        if (named := _KINDS.match(b"python" if path == program else os.path.basename(path)))
        if (kind := named.lastgroup)
    ]


def _start_sampling(thread: int, per_second: int) -> mmap.mmap:
    """Returns the buffer. Sampling ends when that is dropped."""
    event = syscalls.PerfEvent(_SOFTWARE, config=_TASK_CLOCK, period=SECOND // per_second)
    event.sampled, event.flags = _WITH_ADDRESS, _ONLY_USER_SPACE
    descriptor = syscalls.open_perf_event(event, thread, -1)
    try:
        return mmap.mmap(descriptor, mmap.PAGESIZE + _BUFFER_SIZE)
    finally:
        os.close(descriptor)


def _addresses_in(buffer: mmap.mmap) -> list[int]:
    head, tail = _POSITIONS.unpack_from(buffer, _HEAD_AND_TAIL)
    # Twice, for the records that wrap around.
    data, addresses = buffer[mmap.PAGESIZE :] * 2, []
    while tail < head:
        kind, _, size, address = _RECORD.unpack_from(data, tail % _BUFFER_SIZE)
        if kind == _SAMPLE:
            addresses.append(address)
        tail += size or _BUFFER_SIZE
    struct.pack_into("Q", buffer, _HEAD_AND_TAIL + 8, head)
    return addresses
