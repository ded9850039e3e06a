"""The store's file: the caller's alone, opened again if it is replaced, set aside if damaged."""

import contextlib
import errno
import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rankwatch.model.errors import Unreachable
from rankwatch.model.messages import msg
from rankwatch.store import schema
from rankwatch.store.damage import UNCOPIED, is_damage

LOCK_WAIT_SECONDS = 10.0
_CACHE_KIB = 256
# A disk that damages each new file must not be filled with them.
_SECONDS_BETWEEN_REPLACEMENTS = 3600


class Replaced(Unreachable):
    """The store was damaged, and a new one has taken its place. Another try may work."""


class NoRoom(Unreachable):
    """The disk is full or read-only, or fails in a way that SQLite cannot tell from that."""


class Locked(Unreachable):
    """Another process holds the store's lock."""


class StoreFile:
    """Only a writer creates or replaces it. A reader that finds damage leaves word of that."""

    def __init__(self, path: str, is_writer: bool, lock_wait: float = LOCK_WAIT_SECONDS) -> None:
        self.path = path
        self.set_aside: list[str] = []
        self._is_writer = is_writer
        self._lock_wait = lock_wait
        self._suspect = f"{path}.suspect"
        self._database: sqlite3.Connection | None = None
        self._identity: tuple[int, int] | None = None
        self._replaced_at: float | None = None
        self._not_damage: str | None = None

    @property
    def was_reached(self) -> bool:
        """Whether the file system has ever given access to the file."""
        return self._identity is not None

    @contextmanager
    def using(self, action: str) -> Iterator[sqlite3.Connection]:
        try:
            database = self._for_reading() if action == "read" else self._connection()
            if self._is_writer and os.path.lexists(self._suspect) and self._may_replace():
                raise sqlite3.DatabaseError(msg("a reader found it damaged"))
            yield database
        except (OSError, sqlite3.Error, zlib.error, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            problem = {
                "open": msg(
                    "cannot open the store {path}: {reason}", path=self.path, reason=reason
                ),
                "read": msg(
                    "cannot read the store {path}: {reason}", path=self.path, reason=reason
                ),
                "write": msg(
                    "cannot write the store {path}: {reason}", path=self.path, reason=reason
                ),
            }[action]
            raise self._failure(error, problem) from None

    def finish_salvage(self) -> None:
        """Copy from the damaged files whose copying was cut short."""
        for name in _names_beside(self.path):
            if name.endswith(UNCOPIED):
                from rankwatch.store.salvage import salvage

                with self.using("write") as database, contextlib.suppress(OSError, sqlite3.Error):
                    salvage(name.removesuffix(UNCOPIED), database)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _failure(self, error: Exception, problem: str) -> Unreachable:
        if _is_lack_of_room(error):
            return NoRoom(problem)
        if isinstance(error, sqlite3.OperationalError) and str(error).endswith("is locked"):
            return Locked(problem)
        self.close()
        # Checking reads the whole file, and a write is tried again and again.
        if problem == self._not_damage or not is_damage(error, self.path):
            self._not_damage = problem
            return Unreachable(problem)
        if self._is_writer:
            return self._replace(problem)
        # A writer might never read the damaged part.
        with contextlib.suppress(OSError):
            os.mknod(self._suspect, 0o600)
        return Unreachable(
            msg(
                "{problem}; the daemon or the next `rankwatch run` will move the damaged file "
                "away, and recover what it can",
                problem=problem,
            )
        )

    def _for_reading(self) -> sqlite3.Connection:
        """A store that a full disk has kept from being made is known to hold nothing."""
        try:
            return self._connection()
        except (OSError, sqlite3.Error) as error:
            has_content = os.path.exists(self.path) and os.path.getsize(self.path)
            if has_content or not _is_lack_of_room(error):
                raise
        return _empty_store()

    def _connection(self) -> sqlite3.Connection:
        if self._database and self._is_still_there():
            return self._database
        self.close()
        if self._is_writer:
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        self._identity = _claim(self.path, self._is_writer)
        database = sqlite3.connect(
            self.path, timeout=self._lock_wait, isolation_level=None, check_same_thread=False
        )
        try:
            # The service may write to no temporary folder, and a job's text belongs in none.
            database.execute("PRAGMA temp_store = MEMORY")
            schema.upgrade(database, only_reads=not self._is_writer)
            # The rollback journal, unlike WAL, also works in a home folder on NFS.
            database.execute("PRAGMA journal_mode = TRUNCATE")
            database.execute("PRAGMA foreign_keys = ON")
            database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        except BaseException:
            database.close()
            raise
        self._database = database
        return database

    def _is_still_there(self) -> bool:
        try:
            status = os.lstat(self.path)
        except FileNotFoundError:
            return False
        return (status.st_dev, status.st_ino) == self._identity

    def _may_replace(self) -> bool:
        last = self._replaced_at
        return last is None or time.monotonic() - last >= _SECONDS_BETWEEN_REPLACEMENTS

    def _replace(self, problem: str) -> Unreachable:
        from rankwatch.store.salvage import move_aside, salvage

        if not self._may_replace():
            return Unreachable(problem)
        try:
            if not self._is_still_there():
                return Replaced(
                    msg(
                        "{problem}; another rankwatch process has replaced the file",
                        problem=problem,
                    )
                )
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._suspect)
            aside = move_aside(self.path)
        except OSError as error:
            return Unreachable(
                msg(
                    "{problem}, and the file cannot be moved away: {reason}",
                    problem=problem,
                    reason=error.strerror,
                )
            )
        self._replaced_at = time.monotonic()
        self.set_aside.append(aside)
        try:
            count = salvage(aside, self._connection())
            outcome = msg("{number} of its jobs were copied to a new one", number=count)
        except (OSError, sqlite3.Error) as error:
            outcome = msg("its jobs will be copied later: {reason}", reason=error)
        return Replaced(
            msg(
                "{problem}; it is kept as {path}, and {outcome}",
                problem=problem,
                path=aside,
                outcome=outcome,
            )
        )


@cache
def _empty_store() -> sqlite3.Connection:
    return schema.in_memory(schema.VERSION)


def _names_beside(path: str) -> list[str]:
    folder = os.path.dirname(path)
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def _is_lack_of_room(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    signs = ("disk is full", "disk I/O error", "unable to open database file")
    return isinstance(error, sqlite3.OperationalError) and str(error).endswith(signs)


def _claim(path: str, create: bool) -> tuple[int, int]:
    """Makes sure that the file is the caller's alone. SQLite gives its journal the same mode."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    if create:
        flags |= os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o600)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(msg("it is not a regular file"))
        if status.st_uid != os.geteuid():
            raise OSError(msg("it belongs to uid {uid}", uid=status.st_uid))
        if status.st_mode & 0o077:
            os.fchmod(descriptor, 0o600)
        return status.st_dev, status.st_ino
    finally:
        os.close(descriptor)
