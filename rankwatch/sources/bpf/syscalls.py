"""bpf(2) and perf_event_open(2), which the C library does not wrap. Refusals raise OSError."""

import ctypes
import os
from ctypes import c_int, c_long, c_uint32, c_uint64
from typing import Any

MAP_CREATE, MAP_LOOKUP, MAP_UPDATE, MAP_DELETE, MAP_NEXT_KEY, PROGRAM_LOAD = range(6)
RAW_TRACEPOINT_OPEN, BTF_LOAD, LINK_CREATE = 17, 18, 28

_NUMBERS = {"x86_64": (321, 298), "aarch64": (280, 241)}
_BPF, _PERF_EVENT_OPEN = map(c_long, _NUMBERS.get(os.uname().machine, (-1, -1)))
_CLOSE_ON_EXEC = 8
_syscall = ctypes.CDLL(None, use_errno=True).syscall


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
        ("unused", c_uint32 * 5),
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
