"""Opens files that a job names, with its user's rights. It can swap any for a link or a device.

So no link is followed, nothing but a folder or a regular file is opened, and both with the rights
of the job's user. Everything here can block.
"""

import contextlib
import ctypes
import os
import pwd
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankwatch.sources import proc
from rankwatch.sources.memory.guard import GUARD

NO_GROUP = 65534
# The C library's own setgroups would change every thread.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81}.get(os.uname().machine)
_MAX_STATUS = 1 << 20  # a user can be in 65536 groups
_QUERY = -1
_libc = ctypes.CDLL(None)

_MAX_MAPS = 4 << 20
_FIRST_PAGE = re.compile(rb"^(\w+)-(\w+) r... 0+ \S+ (\d+) +(/.*)$", re.M)
# overlayfs can put the layer's number above these bits.
_INODE_BITS = 0xFFFFFFFF


class Rights(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]

    @property
    def differ_from_ours(self) -> bool:
        """Whether acting with these rights changes anything. Only root has any to give up."""
        return os.geteuid() == 0 and self.uid != 0


def rights_of(pid: int) -> Rights | None:
    """Returns a process's rights. None if it is setuid or non-dumpable, and so closed to its user.

    An exec can change that, so ask after opening or reading what it is to vouch for. None too
    while the guard declines: earlier rights cannot vouch for anything.
    """
    status = proc.read_file(f"/proc/{pid}/status", _MAX_STATUS) or b""
    uids, gids, groups = (
        tuple(map(int, proc.field(status, name))) for name in (b"Uid", b"Gid", b"Groups")
    )
    try:
        owner = os.stat(f"/proc/{pid}/status").st_uid
    except OSError:
        return None
    if not uids:
        return None
    rights = Rights(uids[0], gids[0], groups)
    # The entries of a non-dumpable process belong to root. Only root could read them anyway.
    is_closed = {*uids} != {owner} or len({*gids}) > 1
    return None if is_closed and rights.differ_from_ours else rights


def rights_of_user(uid: int, relatives: Iterable[int]) -> Rights:
    """Returns a user's rights, for a process that has gone. Can block on a directory service."""
    for rights in map(rights_of, relatives):
        if rights and rights.uid == uid:
            return rights
    try:
        account = pwd.getpwuid(uid)
        return Rights(uid, account.pw_gid, tuple(os.getgrouplist(account.pw_name, account.pw_gid)))
    except (KeyError, OSError):
        return Rights(uid, NO_GROUP, ())


@contextlib.contextmanager
def acting_as(rights: Rights) -> Iterator[None]:
    """Uses these rights on files, in this thread. Raises PermissionError rather than stay root.

    The kernel withholds the capabilities that override permissions meanwhile. The real and
    effective ids stay root's, so the user gains no right to signal or trace the daemon.
    """
    if not rights.differ_from_ours:
        yield
        return
    own = Rights(0, os.getegid(), tuple(os.getgroups()))
    try:
        if not _become(rights):
            raise PermissionError(f"cannot act as uid {rights.uid}")
        yield
    finally:
        _become(own)


def _become(rights: Rights) -> bool:
    groups = (ctypes.c_uint * len(rights.groups))(*rights.groups)
    has_groups = _SETGROUPS and not _libc.syscall(_SETGROUPS, len(groups), groups)
    _libc.setfsgid(ctypes.c_uint(rights.gid))
    _libc.setfsuid(ctypes.c_uint(rights.uid))
    # Neither reports a failure, but each returns the current id.
    now = (ctypes.c_uint(call(_QUERY)).value for call in (_libc.setfsuid, _libc.setfsgid))
    return bool(has_groups) and tuple(now) == (rights.uid, rights.gid)


class MappedObject(NamedTuple):
    address: int
    end: int
    inode: int
    path: str


def mapped_objects(pid: int, name: re.Pattern[bytes]) -> list[MappedObject]:
    """The files with such a name whose start the process has mapped."""
    try:
        found = _FIRST_PAGE.findall(proc.read_whole(f"/proc/{pid}/maps", _MAX_MAPS))
    except OSError:
        return []
    return [
        MappedObject(int(address, 16), int(end, 16), int(inode), os.fsdecode(path))
        for address, end, inode, path in found
        if name.match(os.path.basename(path))
    ]


def open_file(pid: int, path: str, rights: Rights, inode: int | None = None) -> int | None:
    """Opens the path as that process sees it. With `inode`, only if it is still that file."""
    try:
        with _located(pid, path, rights) as handle:
            return _reopen(handle, rights, inode)
    except (OSError, ValueError):
        return None


def open_regular(link: str, inode: int | None = None, rights: Rights | None = None) -> int | None:
    """Opens a link that the kernel keeps to an open file, such as /proc/PID/fd/1, and no other."""
    try:
        with _closing(os.open(link, os.O_PATH)) as handle:
            return _reopen(handle, rights or own_rights(), inode)
    except (OSError, ValueError):
        return None


def open_mapped(pid: int, mapped: MappedObject) -> int | None:
    """Opens a library to put probes on it, which holds the process's memory for long."""
    if not GUARD.allows(pid, for_long=True) or not (rights := rights_of(pid)):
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
    """Returns the path's inode. It opens nothing, so a link to another disk is followed."""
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
