"""Lends one thread the rights of a job's user, so that the kernel decides what it may open."""

import contextlib
import ctypes
import os
import pwd
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankwatch.sources import proc

NO_GROUP = 65534
# The C library's own setgroups would change every thread.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81}.get(os.uname().machine)
_MAX_STATUS = 1 << 20  # a user can be in 65536 groups
_QUERY = -1
_libc = ctypes.CDLL(None)


class Rights(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]

    @property
    def differ_from_ours(self) -> bool:
        """Without root there is nothing to give up."""
        return os.geteuid() == 0 and self.uid != 0


def rights_of(pid: int) -> Rights | None:
    """None for a process that the kernel closes to its own user: a setuid or non-dumpable one.

    An exec can change that, so ask after opening or reading what it is to vouch for.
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
    """For a process that has gone. Can block on a directory service."""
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
    """On files, and in this thread only. Raises PermissionError rather than go on as root.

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
    now = (ctypes.c_uint(each(_QUERY)).value for each in (_libc.setfsuid, _libc.setfsgid))
    return bool(has_groups) and tuple(now) == (rights.uid, rights.gid)
