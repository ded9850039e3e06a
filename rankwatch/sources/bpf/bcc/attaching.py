"""Attaches a loaded program. Each function returns a descriptor; closing that detaches it."""

import ctypes
import errno
import fcntl
import os
from ctypes import c_uint64

from rankwatch.sources import proc
from rankwatch.sources.bpf import syscalls

_SET_PROGRAM = 0x40042408


def to_tracepoint(program: int, name: str) -> int:
    text = ctypes.create_string_buffer(name.encode())
    request = (c_uint64 * 2)(ctypes.addressof(text), program)
    return syscalls.bpf(syscalls.RAW_TRACEPOINT_OPEN, request)


def to_kernel_function(program: int, name: str) -> int:
    return _to_probe(program, "kprobe", name, 0, -1)


def to_user_function(program: int, path: str, offset: int, pid: int) -> int:
    return _to_probe(program, "uprobe", path, offset, pid)


def _to_probe(program: int, kind: str, name: str, offset: int, pid: int) -> int:
    """Not through tracefs, where a probe would outlive a crash of the daemon."""
    number = proc.read_file(f"/sys/bus/event_source/devices/{kind}/type")
    if not number:
        raise OSError(errno.ENOENT, f"this kernel has no {kind}s")
    event = syscalls.PerfEvent(int(number), name=os.fsencode(name), offset=offset)
    # One CPU has to be named when no process is, yet the program runs on all.
    link = syscalls.open_perf_event(event, pid, 0 if pid < 0 else -1)
    try:
        fcntl.ioctl(link, _SET_PROGRAM, program)
    except OSError:
        os.close(link)
        raise
    return link
