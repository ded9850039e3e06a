"""Notes on jobs that the store could not take, each a file beside it.

A note's name says whose job it was and when it failed, so an empty one still tells `why` that the
store is behind. An empty file needs no blocks. Where there is room, a note also holds the job.
"""

import contextlib
import os
import stat
import zlib

from rankwatch.model.record import Record

_PREFIX = "unsaved"
_IN_MEMORY = "/dev/shm"
# For each user; of failures and of other jobs alike, so that those push out no failure.
MAX_NOTES = 200


class Note(Record):
    uid: int
    job: str  # empty where damage has left only the time
    failed: str | None  # the time of its root cause

    @property
    def name(self) -> str:
        return f"{_PREFIX}_{self.uid}_{self.job}_{self.failed or ''}"


class Notes:
    """The notes of one store. No call raises."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # For a folder that is read-only, hangs or has no inode left. It gets only empty notes.
        digest = zlib.crc32(os.fsencode(os.path.abspath(folder)))
        self._spare = f"{_IN_MEMORY}/rankwatch-{os.geteuid()}-{digest:08x}"

    def all(self) -> list[Note]:
        return [note for _, note in self._listed(self._spare) + self._listed(self._folder)]

    def content(self, note: Note) -> bytes:
        try:
            with open(f"{self._folder}/{note.name}", "rb", opener=_own_file) as file:
                return file.read()
        except OSError:
            return b""

    def leave(self, notes: list[tuple[Note, bytes]]) -> set[str]:
        """Write each in place of its job's earlier one. Return the jobs whose content is kept."""
        with contextlib.suppress(OSError):
            os.mkdir(self._spare, 0o700)
        if self._is_usable(self._spare):
            for note, _ in notes:
                _write(f"{self._spare}/{note.name}", b"")
            self._tidy(self._spare, [note for note, _ in notes])
        written, whole = [], set()
        for note, content in notes:
            path = f"{self._folder}/{note.name}"
            if content and _write(path, content):
                whole.add(note.job)
            elif not _write(path, b""):
                continue
            written.append(note)
        self._tidy(self._folder, written)
        self._remove(self._spare, {(note.uid, note.job) for note in written})
        return whole

    def remove(self, notes: list[Note]) -> None:
        for folder in (self._spare, self._folder):
            self._remove(folder, {(note.uid, note.job) for note in notes})

    def _remove(self, folder: str, jobs: set[tuple[int, str]]) -> None:
        _unlink([path for path, note in self._listed(folder) if (note.uid, note.job) in jobs])
        if folder == self._spare:
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _tidy(self, folder: str, new: list[Note]) -> None:
        """Remove the notes that the new ones replace, and the oldest beyond the limit."""
        names = {(note.uid, note.job): note.name for note in new}
        kinds: dict[tuple[int, bool], list[str]] = {}
        for path, note in self._listed(folder):
            if names.get((note.uid, note.job), note.name) != note.name:
                _unlink([path])
            else:
                kinds.setdefault((note.uid, bool(note.failed)), []).append(path)
        for paths in kinds.values():
            if len(paths) > MAX_NOTES:
                with contextlib.suppress(OSError):
                    _unlink(sorted(paths, key=os.path.getmtime)[:-MAX_NOTES])

    def _listed(self, folder: str) -> list[tuple[str, Note]]:
        found = []
        with contextlib.suppress(OSError):
            for name in os.listdir(folder) if self._is_usable(folder) else []:
                match name.split("_"):
                    case [prefix, uid, job, failed] if prefix == _PREFIX and uid.isdecimal():
                        found.append((f"{folder}/{name}", Note(int(uid), job, failed or None)))
        return found

    def _is_usable(self, folder: str) -> bool:
        """Anybody can have made the spare folder first."""
        if folder != self._spare:
            return True
        try:
            status = os.lstat(folder)
        except OSError:
            return False
        return (status.st_uid, status.st_mode) == (os.geteuid(), stat.S_IFDIR | 0o700)


def _own_file(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError
    return descriptor


def _write(path: str, content: bytes) -> bool:
    """Write all or nothing, and return whether it worked. Without content, it only creates."""
    target = f"{os.path.dirname(path)}/.{_PREFIX}-{os.getpid()}" if content else path
    try:
        with open(target, "wb" if content else "ab", opener=_own_file) as file:
            file.write(content)
        if content:
            os.rename(target, path)
    except OSError:
        _unlink([target] if content else [])
        return False
    return True


def _unlink(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
