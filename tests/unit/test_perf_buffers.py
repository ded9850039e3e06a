"""Records of several CPUs, laid out as the kernel does."""

import mmap
import struct

from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.bcc.buffers import CpuBuffer, in_order
from rankwatch.sources.proc import PAGE

HEAD = 1024


def event(text):
    return bytes(layout.Header(size=len(bytes(layout.Header())) + len(text))) + text


def sample(time, text):
    padded = event(text) + b"\xff" * (-(len(event(text)) + 4) % 8)
    return struct.pack("<IHHQI", 9, 0, 20 + len(padded), time, len(padded)) + padded


def lost(count):
    return struct.pack("<IHHQQ", 2, 0, 24, 2**63, count)


def buffer_with(*records, tail=0):
    memory, data = mmap.mmap(-1, 2 * PAGE), b"".join(records)
    for index, byte in enumerate(data):
        memory[PAGE + (tail + index) % PAGE] = byte
    struct.pack_into("<QQ", memory, HEAD, tail + len(data), tail)
    return CpuBuffer(memory)


def test_cpus_are_merged_by_time_and_later_records_wait():
    first = buffer_with(sample(2, b"exec"), sample(9, b"later"))
    second = buffer_with(sample(1, b"fork"), sample(3, b"exit"))
    assert in_order([first, second], until=5) == [event(b"fork"), event(b"exec"), event(b"exit")]
    assert (first.is_empty(), second.is_empty()) == (False, True)
    assert in_order([first, second], until=9) == [event(b"later")]


def test_record_that_wraps_around_is_whole_and_unpadded():
    for room in range(8, 80, 8):
        buffer = buffer_with(sample(1, b"python train.py"), tail=3 * PAGE - room)
        assert in_order([buffer], until=1) == [event(b"python train.py")]


def test_losses_are_added_up():
    buffer = buffer_with(lost(3), sample(1, b"kept"), lost(4))
    assert (in_order([buffer], until=1), buffer.dropped) == ([event(b"kept")], 7)
