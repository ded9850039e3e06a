"""Opens files that a job names. It can swap any of them for a link, a pipe or a device.

So no link is followed, nothing but a folder or a regular file is opened, and both with the rights
of the job's user. Everything here can block.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.sources.rights import Rights, acting_as, rights_of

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


def open_file(pid: int, path: str, rights: Rights, inode: int | None = None) -> int | None:
    """As that process sees the path. With `inode`, only if it is still the file that it had."""
    try:
        with _located(pid, path, rights) as handle:
            return _reopen(handle, rights, inode)
    except (OSError, ValueError):
        return None


def open_regular(link: str, inode: int | None = None, rights: Rights | None = None) -> int | None:
    """Only for a link that the kernel keeps to an open file, such as /proc/PID/fd/1."""
    try:
        with _closing(os.open(link, os.O_PATH)) as handle:
            return _reopen(handle, rights or own_rights(), inode)
    except (OSError, ValueError):
        return None


def open_mapped(pid: int, mapped: MappedObject) -> int | None:
    if not (rights := rights_of(pid)):
        return None
    file = open_file(pid, mapped.path, rights, mapped.inode)
    # This still leads to a library that has been replaced, but needs CAP_SYS_ADMIN.
    link = f"/proc/{pid}/map_files/{mapped.address:x}-{mapped.end:x}"
    return open_regular(link, mapped.inode, rights) if file is None else file


@contextlib.contextmanager
def open_folder(pid: int, path: str, rights: Rights) -> Iterator[int]:
    """Raises OSError."""
    with _located(pid, path, rights) as handle, acting_as(rights):
        folder = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle)
    with _closing(folder):
        yield folder


def inode_at(pid: int, path: str, rights: Rights) -> int | None:
    """It opens nothing, so a link on the way, as from ~/.cache to another disk, is followed."""
    try:
        with _closing(os.open(f"/proc/{pid}/root", os.O_PATH)) as root, acting_as(rights):
            return os.lstat(path.lstrip("/"), dir_fd=root).st_ino
    except (OSError, ValueError):
        return None


def own_rights() -> Rights:
    return Rights(os.geteuid(), os.getegid(), ())


@contextlib.contextmanager
def _located(pid: int, path: str, rights: Rights) -> Iterator[int]:
    """A path from the kernel has no link and no "..", so one that has was tampered with."""
    handle = os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        with acting_as(rights):
            for name in filter(None, path.split("/")):
                if name == "..":
                    raise FileNotFoundError(path)
                with _closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=handle)) as inner:
                    os.dup2(inner, handle, inheritable=False)
        yield handle
    finally:
        os.close(handle)


def _reopen(handle: int, rights: Rights, inode: int | None) -> int | None:
    with acting_as(rights):
        status = os.fstat(handle)
        same = inode is None or not (status.st_ino ^ inode) & _INODE_BITS
        if not stat.S_ISREG(status.st_mode) or not same:
            return None
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
