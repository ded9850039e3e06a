"""Who holds a lock on a file, from /proc/locks. Can block."""

import re

from rankwatch.sources.job_files import inode_at
from rankwatch.sources.rights import rights_of

_MAX_TABLE = 1 << 20
_KIND = rb"\w+ +\w+ +\w+"


def holder_awaited_by(waiter: int) -> int | None:
    """A lock's waiters are listed under its number, with an arrow."""
    table = _table()
    waits = re.search(rb"^(\d+): +-> +%b +%d " % (_KIND, waiter), table, re.M)
    return _pid(waits and re.search(rb"^%b: +%b +(\d+) " % (waits[1], _KIND), table, re.M))


def holder_of(path: str, seen_by: int) -> int | None:
    rights = rights_of(seen_by)
    inode = inode_at(seen_by, path, rights) if rights else None
    if inode is None:
        return None
    # Not by device, which stat and the table give differently on btrfs and overlayfs.
    return _pid(re.search(rb"^\d+: +%b +(\d+) \w+:\w+:%d " % (_KIND, inode), _table(), re.M))


def _table() -> bytes:
    try:
        with open("/proc/locks", "rb") as locks:
            return locks.read(_MAX_TABLE)
    except OSError:
        return b""


def _pid(match: re.Match[bytes] | None) -> int | None:
    return (int(match[1]) or None) if match else None
