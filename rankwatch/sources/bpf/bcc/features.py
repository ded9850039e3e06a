"""Asks the kernel what its eBPF can do. Versions would mislead, since vendors backport."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.sources.bpf.bcc import programs
from rankwatch.sources.bpf.bcc.programs import CALL, INSTRUCTION, MOVE, PSEUDO, Subprogram
from rankwatch.sources.bpf.maps import create_map
from rankwatch.sources.proc import PAGE

_RING_BUFFER = 27
_READ_KERNEL = 113
_ADD, _JUMP_UNLESS_EQUAL, _COPY = 0x07, 0x55, 0xBF
_STACK = 10


class Features(NamedTuple):
    bounded_loops: bool
    separate_reads: bool  # of user and of kernel memory
    global_subprograms: bool
    ring_buffer: bool


def find_features() -> Features:
    counts_to_two = [(MOVE, 0, 0, 0), (_ADD, 0, 0, 1), (_JUMP_UNLESS_EQUAL, 0, -2, 2)]
    onto_the_stack = [(_COPY, _STACK << 4 | 1, 0, 0), (_ADD, 1, 0, -8), (MOVE, 2, 0, 8)]
    reads_a_word = [*onto_the_stack, (MOVE, 3, 0, 0), (CALL, 0, 0, _READ_KERNEL)]
    calls_the_next = [(CALL, PSEUDO, 0, 1), (programs.EXIT, 0, 0, 0)]
    return Features(
        bounded_loops=_loads(counts_to_two),
        separate_reads=_loads(reads_a_word),
        global_subprograms=_loads(calls_the_next, [Subprogram(len(calls_the_next), 0)]),
        ring_buffer=os.environ.get("RANKWATCH_PERF_BUFFER") != "1" and _has_ring_buffer(),
    )


def _loads(
    beginning: list[tuple[int, int, int, int]], subprograms: Sequence[Subprogram] = ()
) -> bool:
    code = b"".join(INSTRUCTION.pack(*each) for each in beginning) + programs.returning(0)
    try:
        os.close(programs.load(code, subprograms))
    except OSError:
        return False
    return True


def _has_ring_buffer() -> bool:
    try:
        os.close(create_map(_RING_BUFFER, 0, 0, PAGE))
    except OSError:
        return False
    return True
