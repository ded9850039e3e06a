"""System calls that `os` lacks in a Python built against old headers, such as conda-forge's 3.10.

Whether the kernel has them is a separate matter: if not, they raise OSError as usual.
"""

import errno
import os
import time

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360}
_PIDFD_OPEN = 434  # on all of those
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """Returns the descriptor of a new file in memory. It is closed on exec."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call(_MEMFD_CREATE.get(os.uname().machine), os.fsencode(name), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    """Returns a descriptor that becomes readable when the process exits."""
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _call(_PIDFD_OPEN, pid, 0)


def cpu_time(pid: int) -> int | None:
    """Returns the nanoseconds that its threads have run, or None if that cannot be told.

    It tells cheaply whether a process can have changed. Unlike a read of /proc/PID/stat, it does
    not hold the process's memory, which would keep that of an OOM victim from being freed.
    """
    try:
        # The clock that clock_getcpuclockid(3) gives. Some sandboxes leave it at zero.
        return time.clock_gettime_ns(~pid << 3 | 2) or None
    except OSError:
        return None


def inotify_init() -> int:
    """Returns the descriptor of a new inotify instance. It is closed on exec."""
    return _from_libc("inotify_init1", os.O_CLOEXEC)


def inotify_add_watch(inotify: int, path: str, mask: int) -> int:
    return _from_libc("inotify_add_watch", inotify, os.fsencode(path), mask)


def inotify_remove_watch(inotify: int, watch: int) -> None:
    _from_libc("inotify_rm_watch", inotify, watch)


def setns(descriptor: int, kind: int) -> None:
    """Moves the calling thread into the namespace."""
    _from_libc("setns", descriptor, kind)


def _call(number: int | None, *arguments: int | bytes) -> int:
    """By number, since the C library beside such a Python can be too old for a wrapper."""
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    return _from_libc("syscall", number, *arguments)


def _from_libc(name: str, *arguments: int | bytes) -> int:
    import ctypes

    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result: int = ctypes.CDLL(None, use_errno=True)[name](*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
