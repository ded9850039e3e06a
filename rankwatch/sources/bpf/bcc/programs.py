"""Has the kernel verify and load bytecode."""

import contextlib
import ctypes
import errno
import os
import signal
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_char, c_char_p, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from rankwatch.sources.bpf import syscalls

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
        struct.pack("<II", each.start, 3 + 2 * index) for index, each in enumerate(functions)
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
        raise TimeoutError(errno.ETIMEDOUT, "its verifier takes too long")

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
    """BTF of the program alone, which a kernel takes even if it has none of its own.

    Type 1 is a word, and each function adds its prototype and itself. All are named "x".
    """
    names, words = b"\0x\0", [1, _INTEGER, 8, 64]
    for index, each in enumerate(functions):
        words += [0, _PROTOTYPE | each.arguments, 1, *[1, 1] * each.arguments]
        words += [1, _FUNCTION | (index > 0), 2 + 2 * index]
    types = struct.pack(f"<{len(words)}I", *words)
    header = struct.pack("<HBB5I", _BTF_MAGIC, 1, 0, 24, 0, len(types), len(types), len(names))
    btf = ctypes.create_string_buffer(header + types + names)
    return syscalls.bpf(syscalls.BTF_LOAD, (c_uint64 * 3)(ctypes.addressof(btf), 0, len(btf) - 1))
