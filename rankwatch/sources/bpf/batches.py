"""One link for many uprobes, which libbpf before 1.3 does not offer.

Taking a uprobe off waits some 0.1 s under a lock of the whole kernel; a batch waits only once.
"""

import ctypes
import errno
import os
from ctypes import c_char_p, c_int32, c_uint32, c_uint64, c_void_p

from rankwatch.sources.bpf import syscalls

ATTACH_TYPE = 48


class _Request(ctypes.Structure):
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
    request = _Request(program, 0, ATTACH_TYPE, 0, os.fsencode(path), ctypes.addressof(array))
    request.count, request.pid = len(offsets), pid
    return syscalls.bpf(syscalls.LINK_CREATE, request)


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
