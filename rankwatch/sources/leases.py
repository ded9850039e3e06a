"""Shows whether a watcher still lives to one that cannot see its pid, as in another container.

Each locks one byte of a file in the state folder, and the kernel unlocks that when it dies.
"""

import fcntl
import os
import struct

_FILE = "watchers.lock"
_LOCK = struct.Struct("hhqqi0q")


def take_lease(folder: str) -> int | None:
    """Takes a lease for this process's lifetime. None where the file system has no locks."""
    lease = int.from_bytes(os.urandom(7), "big")
    try:
        descriptor = os.open(f"{folder}/{_FILE}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _lock_on(lease))
    except OSError:
        return None
    return lease


def has_lapsed(folder: str, lease: int) -> bool:
    try:
        with open(f"{folder}/{_FILE}", "rb") as file:
            found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _lock_on(lease))
    except OSError:
        return False
    return bool(_LOCK.unpack(found)[0] == fcntl.F_UNLCK)


def _lock_on(lease: int) -> bytes:
    return _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, lease, 1, 0)
