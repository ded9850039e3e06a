"""The end of an output stream, with the times at which its parts appeared. Can block."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.sources import proc
from rankwatch.sources.job_files import open_regular, rights_of_user
from rankwatch.sources.output import Mark, Tail
from rankwatch.sources.streams import copier

MOST = 2 * copier.CHUNK
_RING_NAME = re.compile("/memfd:" + copier.RING_NAME.format(*[r"(\d+)"] * 4))
# Files are stamped from a clock that lags by a tick, and a start is known to one.
_COARSE_CLOCK = 30_000_000
_OWN_MESSAGE = b"rankwatch: "
_LOG_NAME = re.compile(r"/.*\.log$")
# A log is opened at the start, and a rank can have thousands of descriptors.
_EARLY_DESCRIPTORS = range(3, 20)
Identity = tuple[int, int]  # a device and an inode


class Copy(NamedTuple):
    """Where a `run` has the ring of its copier open."""

    pid: int
    descriptor: int
    uid: int


class Beginning(NamedTuple):
    """A job's start. If it is recent, what its files hold is its own, unless shown to be older."""

    time: int
    is_recent: bool
    sizes: dict[Identity, int]  # of the files that its `run` was given


class FileStream:
    """What was in the file before it was first seen is not the job's, unless that began it."""

    def __init__(self, descriptor: int, start: int) -> None:
        self.descriptor = descriptor
        self._start = self._size = start
        self._marks: deque[tuple[int, int]] = deque(maxlen=copier.MARKS)
        self._checked = 0

    def has_grown(self) -> bool:
        status, now = os.fstat(self.descriptor), time.monotonic_ns()
        size, before = status.st_size, self._size
        checked, self._checked = self._checked, now
        if size < before:  # it was rotated
            self._start = before = 0
            self._marks.clear()
        self._size = size
        if size <= before:
            return False
        # On a busy node this comes late. A file server's clock counts only where it can be right.
        written = now - (time.time_ns() - status.st_mtime_ns) + _COARSE_CLOCK
        self._marks.append((before, written if checked and checked < written < now else now))
        # What `run` says of a stall is no sign of the job's life.
        return os.pread(self.descriptor, len(_OWN_MESSAGE), before) != _OWN_MESSAGE

    def tail(self, most: int) -> Tail | None:
        start = max(self._start, self._size - most)
        data = os.pread(self.descriptor, self._size - start, start)
        return _tail(data, start, list(self._marks), cut=start > self._start)


class CopiedStream:
    """The job's user can write anything to the ring, so it is only ever read, within bounds."""

    def __init__(self, descriptor: int, source: Identity, sink: Identity) -> None:
        self.descriptor, self.source, self.sink = descriptor, source, sink
        self._written = 0

    def has_grown(self) -> bool:
        before, self._written = self._written, self._counts()[0]
        return self._written != before

    def tail(self, most: int) -> Tail | None:
        written, made = self._counts()
        ring = os.pread(self.descriptor, copier.RING_SIZE, 0).ljust(copier.RING_SIZE, b"\0")
        # Whatever has been written meanwhile took the place of the oldest bytes.
        intact = copier.DATA_SIZE - copier.CHUNK - (self._counts()[0] - written)
        size = max(min(written, most, intact), 0)
        split = copier.DATA_START + written % copier.DATA_SIZE
        data = (ring[split:] + ring[copier.DATA_START : split])[copier.DATA_SIZE - size :]
        marks = [
            copier.PAIR.unpack_from(ring, copier.PAIR.size * (1 + number % copier.MARKS))
            for number in range(max(made - copier.MARKS // 2, 0), made)
        ]
        return _tail(data, written - size, marks, cut=written > size)

    def _counts(self) -> tuple[int, ...]:
        size = copier.PAIR.size
        return copier.PAIR.unpack(os.pread(self.descriptor, size, 0).ljust(size, b"\0"))


Stream = FileStream | CopiedStream


def destination(pid: int, number: int) -> Identity | None:
    try:
        status = os.stat(f"/proc/{pid}/fd/{number}")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def own_log(pid: int) -> int | None:
    """Returns the descriptor of a file that the process has open, and that is named like a log."""
    for number in _EARLY_DESCRIPTORS:
        with contextlib.suppress(OSError):
            if _LOG_NAME.match(os.readlink(f"/proc/{pid}/fd/{number}")):
                return number
    return None


def output_sizes(pid: int) -> dict[Identity, int]:
    sizes = {}
    for number in (1, 2):
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{number}")
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sizes


def open_file(
    pid: int, number: int, identity: Identity, uid: int, beginning: Beginning
) -> FileStream | None:
    info = b"\n" + (proc.read_file(f"/proc/{pid}/fdinfo/{number}") or b"")
    flags = int(next(iter(proc.field(info, b"flags")), b"0"), 8)
    descriptor = _open_own(pid, number, uid) if flags & os.O_ACCMODE else None
    if descriptor is None:
        return None
    status = os.fstat(descriptor)
    if (status.st_dev, status.st_ino) != identity:
        os.close(descriptor)
        return None
    is_older = status.st_mtime_ns < beginning.time - _COARSE_CLOCK
    if not beginning.is_recent or is_older or flags & os.O_APPEND:
        return FileStream(descriptor, status.st_size)
    return FileStream(descriptor, min(beginning.sizes.get(identity, 0), status.st_size))


def open_copy(copy: Copy) -> CopiedStream | None:
    descriptor = _open_own(*copy)
    if descriptor is None:
        return None
    if not (name := _RING_NAME.match(os.readlink(f"/proc/self/fd/{descriptor}"))):
        os.close(descriptor)
        return None
    numbers = [int(number) for number in name.groups()]
    return CopiedStream(descriptor, (numbers[0], numbers[1]), (numbers[2], numbers[3]))


def _open_own(pid: int, number: int, uid: int) -> int | None:
    """Opens a process's file, but as root only if it is that user's."""
    descriptor = open_regular(f"/proc/{pid}/fd/{number}", rights=rights_of_user(uid, [pid]))
    if descriptor is None:
        return None
    if uid in (os.fstat(descriptor).st_uid, os.geteuid()):
        return descriptor
    os.close(descriptor)
    return None


def _tail(data: bytes, start: int, marks: Sequence[tuple[int, ...]], cut: bool) -> Tail | None:
    now = time.monotonic_ns()
    known = [Mark(position - start, min(at, now), "unknown") for position, at in marks]
    return Tail(data, known, cut) if data and known else None
