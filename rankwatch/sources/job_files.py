"""Opens files that a job names. It can swap any of them for a link, a pipe or a device.

Everything here can block.
"""

import os
import re
import stat
from typing import NamedTuple

_MAX_MAPS = 4 << 20
_FIRST_PAGE = re.compile(rb"^(\w+)-(\w+) r... 0+ \S+ (\d+) +(/.*)$", re.M)
# overlayfs can put the layer's number above these bits.
_INODE_BITS = 0xFFFFFFFF


class MappedObject(NamedTuple):
    address: int
    end: int
    inode: int
    path: str


def mapped_objects(pid: int, name: re.Pattern[bytes]) -> list[MappedObject]:
    """The files with such a name whose start the process has mapped."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            found = _FIRST_PAGE.findall(maps.read(_MAX_MAPS))
    except OSError:
        return []
    return [
        MappedObject(int(address, 16), int(end, 16), int(inode), os.fsdecode(path))
        for address, end, inode, path in found
        if name.match(os.path.basename(path))
    ]


def open_regular(path: str, inode: int | None = None) -> int | None:
    """With `inode`, only if it is still the file that the job had."""
    try:
        handle = os.open(path, os.O_PATH)
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(handle)
        same = inode is None or not (status.st_ino ^ inode) & _INODE_BITS
        if stat.S_ISREG(status.st_mode) and same:
            return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        pass
    finally:
        os.close(handle)
    return None
