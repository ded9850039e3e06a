"""Wraps bpf(2) and perf_event_open(2), for maps and batches of uprobes. Refusals raise OSError.

Taking a uprobe off waits some 0.1 s under a lock of the whole kernel; a batch waits only once.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from ctypes import addressof, c_char_p, c_int, c_int32, c_long, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

MAP_CREATE, MAP_LOOKUP, MAP_UPDATE, MAP_DELETE, MAP_NEXT_KEY, PROGRAM_LOAD = range(6)
RAW_TRACEPOINT_OPEN, BTF_LOAD, LINK_CREATE, ITERATOR_CREATE = 17, 18, 28, 33

_NUMBERS = {"x86_64": (321, 298), "aarch64": (280, 241)}
_BPF, _PERF_EVENT_OPEN = map(c_long, _NUMBERS.get(os.uname().machine, (-1, -1)))
_CLOSE_ON_EXEC = 8
_syscall = ctypes.CDLL(None, use_errno=True).syscall
# It keeps the GIL: a call on a map takes a microsecond, and getting the GIL back a millisecond.
_quick_syscall = ctypes.PyDLL(None).syscall

_MAX_KEYS = 1 << 16
_Request = c_uint64 * 4
_REQUEST_SIZE = c_long(ctypes.sizeof(_Request))

Data = ctypes.Structure | c_uint32 | c_uint64
Key = TypeVar("Key", bound=ctypes.Structure)

ATTACH_TYPE = 48
_ITERATOR = 28


class PerfEvent(ctypes.Structure):
    """struct perf_event_attr, as far as it is needed."""

    _fields_ = [
        ("type", c_uint32),
        ("size", c_uint32),
        *((name, c_uint64) for name in ("config", "period", "sampled", "read_format", "flags")),
        ("wakeup_events", c_uint32),
        ("breakpoint_type", c_uint32),
        ("name", ctypes.c_char_p),
        ("offset", c_uint64),
        ("unused", c_uint64 * 2),
        ("stack_bytes", c_uint32),
        ("clock", c_int),
    ]


def bpf(command: int, request: "ctypes.Structure | ctypes.Array[Any]") -> int:
    size = c_long(ctypes.sizeof(request))
    return _checked(_syscall(_BPF, c_long(command), ctypes.byref(request), size))


def open_perf_event(event: PerfEvent, pid: int, cpu: int) -> int:
    event.size = ctypes.sizeof(event)
    arguments = map(c_long, (pid, cpu, -1, _CLOSE_ON_EXEC))
    return _checked(_syscall(_PERF_EVENT_OPEN, ctypes.byref(event), *arguments))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create_map(
    kind: int, key_size: int, value_size: int, entries: int, flags: int = 0, name: str = ""
) -> int:
    label = (c_uint32 * 4).from_buffer_copy(name.encode()[:15].ljust(16, b"\0"))
    request = (c_uint32 * 11)(kind, key_size, value_size, entries, flags, 0, 0, *label)
    return bpf(MAP_CREATE, request)


class Map:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def lookup(self, key: Data, value: Data) -> bool:
        return self._succeeds(MAP_LOOKUP, addressof(key), addressof(value))

    def update(self, key: Data, value: Data, only_if_new: bool = False) -> bool:
        return self._succeeds(MAP_UPDATE, addressof(key), addressof(value), only_if_new)

    def delete(self, key: Data) -> bool:
        return self._succeeds(MAP_DELETE, addressof(key))

    def keys(self, kind: type[Key]) -> Iterator[Key]:
        """A deletion meanwhile starts it over, so keys can repeat."""
        previous = None
        for _ in range(_MAX_KEYS):
            key, after = kind(), addressof(previous) if previous else 0
            if not self._succeeds(MAP_NEXT_KEY, after, addressof(key)):
                return
            yield key
            previous = key

    def _succeeds(self, command: int, *arguments: int) -> bool:
        request = _Request(self.descriptor, *arguments)
        return bool(_quick_syscall(_BPF, command, request, _REQUEST_SIZE) >= 0)


class _LinkRequest(ctypes.Structure):
    _fields_ = [
        *((name, c_uint32) for name in ("program", "target", "attach_type", "link_flags")),
        ("path", c_char_p),
        *((name, c_void_p) for name in ("offsets", "reference_counters", "cookies")),
        ("count", c_uint32),
        ("flags", c_uint32),
        ("pid", c_int32),
        ("padding", c_uint32),
    ]


def attach_batch(program: int, path: str, offsets: list[int], pid: int) -> int:
    """The link's descriptor."""
    array = (c_uint64 * len(offsets))(*offsets)
    request = _LinkRequest(program, 0, ATTACH_TYPE, 0, os.fsencode(path), ctypes.addressof(array))
    request.count, request.pid = len(offsets), pid
    return bpf(LINK_CREATE, request)


def attach_iterator(program: int) -> int:
    """Returns the link's descriptor."""
    return bpf(LINK_CREATE, _LinkRequest(program, 0, _ITERATOR))


def batches_work(program: int) -> bool:
    """They came with Linux 6.6, but at first saw only one thread of a process. The fix for that
    also rejects a negative pid before it looks at the path.
    """

    def refusal(pid: int) -> int | None:
        try:
            os.close(attach_batch(program, "/", [0], pid))
        except OSError as error:
            return error.errno
        return None

    return refusal(0) == errno.EBADF and refusal(-1) == errno.EINVAL
