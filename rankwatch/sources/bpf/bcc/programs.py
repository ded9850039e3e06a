"""Loads and attaches bytecode, and asks the kernel what its eBPF can do."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_char, c_char_p, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from rankwatch.model.messages import msg
from rankwatch.sources import proc
from rankwatch.sources.bpf import syscalls
from rankwatch.sources.bpf.syscalls import create_map
from rankwatch.sources.proc import PAGE

KPROBE, RAW_TRACEPOINT = 2, 17
# The opcode, both registers, an offset and a constant.
INSTRUCTION = struct.Struct("<BBhi")
CALL, EXIT, MOVE, LOAD_WIDE = 0x85, 0x95, 0xB7, 0x18
# In the place of a source register: the constant is a map's descriptor, or a distance to call.
PSEUDO = 0x10

_BTF_MAGIC = 0xEB9F
_INTEGER, _FUNCTION, _PROTOTYPE = 1 << 24, 12 << 24, 13 << 24
_ATTEMPTS = 5
_VERIFIER_SECONDS = 60
_LOG_SIZE = (1 << 24) - 1
_LOG_END = 4000

_SET_PROGRAM = 0x40042408

_RING_BUFFER = 27
_READ_KERNEL = 113
_ADD, _JUMP_UNLESS_EQUAL, _COPY = 0x07, 0x55, 0xBF
_STACK = 10


class Subprogram(NamedTuple):
    start: int  # in instructions
    arguments: int


class _Request(ctypes.Structure):
    _fields_ = [
        ("kind", c_uint32),
        ("count", c_uint32),
        ("code", c_char_p),
        ("licence", c_char_p),
        ("log_level", c_uint32),
        ("log_size", c_uint32),
        ("log", c_void_p),
        ("kernel_version", c_uint32),
        ("flags", c_uint32),
        ("name", c_char * 16),
        *((name, c_uint32) for name in ("device", "attach_type", "btf", "function_size")),
        ("functions", c_char_p),
        ("function_count", c_uint32),
        ("padding", c_uint32),
    ]


def returning(value: int) -> bytes:
    return INSTRUCTION.pack(MOVE, 0, 0, value) + INSTRUCTION.pack(EXIT, 0, 0, 0)


def load(
    code: bytes,
    global_subprograms: Sequence[Subprogram] = (),
    kind: int = RAW_TRACEPOINT,
    attach_type: int = 0,
    name: str = "",
) -> int:
    """Its descriptor. A subprogram that is not listed is verified anew at each call."""
    request = _Request(kind, len(code) // INSTRUCTION.size, code, b"Dual BSD/GPL")
    request.name, request.attach_type = name.encode()[:15], attach_type
    if not global_subprograms:
        return _verify(request)
    functions = [Subprogram(0, 0), *global_subprograms]
    request.btf = _load_types(functions)
    request.functions = b"".join(
        struct.pack("<II", function.start, 3 + 2 * index)
        for index, function in enumerate(functions)
    )
    request.function_size, request.function_count = 8, len(functions)
    try:
        return _verify(request)
    finally:
        os.close(request.btf)


@contextlib.contextmanager
def _limited_time() -> Iterator[None]:
    """An old verifier can take minutes to give up, but a signal stops it."""

    def give_up(*_: object) -> None:
        raise TimeoutError(errno.ETIMEDOUT, msg("the kernel's verifier timed out"))

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, _VERIFIER_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _verify(request: _Request, attempts: int = _ATTEMPTS) -> int:
    try:
        with _limited_time():
            return syscalls.bpf(syscalls.PROGRAM_LOAD, request)
    except TimeoutError:
        raise
    except OSError as error:
        # Some other signal has interrupted the verifier.
        if error.errno == errno.EAGAIN and attempts > 1:
            return _verify(request, attempts - 1)
        if request.name and os.environ.get("RANKWATCH_DEBUG"):
            _print_objection(request)
        raise


def _print_objection(request: _Request) -> None:
    log = ctypes.create_string_buffer(_LOG_SIZE)
    request.log_level, request.log_size, request.log = 1, _LOG_SIZE, ctypes.addressof(log)
    try:
        os.close(syscalls.bpf(syscalls.PROGRAM_LOAD, request))
    except OSError:
        print(f"{request.name.decode()}: {log.value[-_LOG_END:].decode()}", file=sys.stderr)


def _load_types(functions: list[Subprogram]) -> int:
    """Loads the program's own BTF, which a kernel takes even if it has none itself.

    Type 1 is a word, and each function adds its prototype and itself. All are named "x".
    """
    names, words = b"\0x\0", [1, _INTEGER, 8, 64]
    for index, function in enumerate(functions):
        words += [0, _PROTOTYPE | function.arguments, 1, *[1, 1] * function.arguments]
        words += [1, _FUNCTION | (index > 0), 2 + 2 * index]
    types = struct.pack(f"<{len(words)}I", *words)
    header = struct.pack("<HBB5I", _BTF_MAGIC, 1, 0, 24, 0, len(types), len(types), len(names))
    btf = ctypes.create_string_buffer(header + types + names)
    return syscalls.bpf(syscalls.BTF_LOAD, (c_uint64 * 3)(ctypes.addressof(btf), 0, len(btf) - 1))


def to_tracepoint(program: int, name: str) -> int:
    text = ctypes.create_string_buffer(name.encode())
    request = (c_uint64 * 2)(ctypes.addressof(text), program)
    return syscalls.bpf(syscalls.RAW_TRACEPOINT_OPEN, request)


def to_kernel_function(program: int, name: str, on_return: bool = False) -> int:
    return _to_probe(program, "kprobe", name, 0, -1, on_return)


def to_user_function(program: int, path: str, offset: int, pid: int) -> int:
    return _to_probe(program, "uprobe", path, offset, pid)


def _to_probe(
    program: int, kind: str, name: str, offset: int, pid: int, on_return: bool = False
) -> int:
    """Attaches without tracefs, where a probe would outlive a crash of the daemon."""
    number = proc.read_file(f"/sys/bus/event_source/devices/{kind}/type")
    if not number:
        raise OSError(errno.ENOENT, msg("this kernel has no {kind} support", kind=kind))
    event = syscalls.PerfEvent(int(number), config=on_return, name=os.fsencode(name), offset=offset)
    # One CPU has to be named when no process is, yet the program runs on all.
    link = syscalls.open_perf_event(event, pid, 0 if pid < 0 else -1)
    try:
        fcntl.ioctl(link, _SET_PROGRAM, program)
    except OSError:
        os.close(link)
        raise
    return link


class Features(NamedTuple):
    bounded_loops: bool
    separate_reads: bool  # of user and of kernel memory
    global_subprograms: bool
    ring_buffer: bool


def find_features() -> Features:
    counts_to_two = [(MOVE, 0, 0, 0), (_ADD, 0, 0, 1), (_JUMP_UNLESS_EQUAL, 0, -2, 2)]
    onto_the_stack = [(_COPY, _STACK << 4 | 1, 0, 0), (_ADD, 1, 0, -8), (MOVE, 2, 0, 8)]
    reads_a_word = [*onto_the_stack, (MOVE, 3, 0, 0), (CALL, 0, 0, _READ_KERNEL)]
    calls_the_next = [(CALL, PSEUDO, 0, 1), (EXIT, 0, 0, 0)]
    return Features(
        bounded_loops=_loads(counts_to_two),
        separate_reads=_loads(reads_a_word),
        global_subprograms=_loads(calls_the_next, [Subprogram(len(calls_the_next), 0)]),
        ring_buffer=os.environ.get("RANKWATCH_PERF_BUFFER") != "1" and _has_ring_buffer(),
    )


def _loads(
    beginning: list[tuple[int, int, int, int]], subprograms: Sequence[Subprogram] = ()
) -> bool:
    code = b"".join(INSTRUCTION.pack(*instruction) for instruction in beginning) + returning(0)
    try:
        os.close(load(code, subprograms))
    except OSError:
        return False
    return True


def _has_ring_buffer() -> bool:
    try:
        os.close(create_map(_RING_BUFFER, 0, 0, PAGE))
    except OSError:
        return False
    return True
