"""Reads and writes the store. Every call can block, and raises Unreachable when it fails."""

import os
import sqlite3
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgpack

from rankwatch.model.errors import Unreachable
from rankwatch.model.feed import FeedEntry, Position
from rankwatch.model.listings import EventRow
from rankwatch.model.lookup import PastDeath, PidEntry
from rankwatch.model.record import Record
from rankwatch.model.report import Report
from rankwatch.model.text import seconds_between
from rankwatch.store import schema

FILE_NAME = "rankwatch.db"
_LOCK_WAIT_SECONDS = 10
_CACHE_KIB = 256
_MAX_PID_MATCHES = 50
_MAX_DEATHS = 99


class StoredJob(Record):
    uid: int
    report: Report


def state_folder() -> str:
    if configured := os.environ.get("RANKWATCH_STATE_DIR"):
        return os.path.abspath(configured)
    if os.geteuid() == 0:
        return "/var/lib/rankwatch"
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    return os.path.join(base, "rankwatch")


class Store:
    """Where a method takes `uid`, None stands for all users."""

    def __init__(self, folder: str, *, create: bool) -> None:
        self.path = os.path.join(folder, FILE_NAME)
        with self._reporting("open"):
            if create:
                os.makedirs(folder, mode=0o700, exist_ok=True)
            _claim(self.path, create)
            self._database = sqlite3.connect(
                self.path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            schema.upgrade(self._database)
            # The rollback journal, unlike WAL, also works in a home folder on NFS.
            self._database.execute("PRAGMA journal_mode = TRUNCATE")
            self._database.execute("PRAGMA foreign_keys = ON")
            self._database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    @staticmethod
    def may_exist(folder: str) -> bool:
        try:
            os.lstat(os.path.join(folder, FILE_NAME))
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def save(
        self, job: StoredJob, evidence: object, processes: list[PidEntry], signature: str | None
    ) -> None:
        report = job.report
        root = report.root_cause
        failed = (root.time or report.job.started) if root else None
        row = (report.job.id, job.uid, report.job.started, failed, report.final, signature)
        death = (
            (
                root.cause,
                seconds_between(report.job.started, root.time),
                root.step and root.step.number,
            )
            if root and root.time and report.job.started
            else (None, None, None)
        )
        blobs = _pack(report.to_dict()), _pack(evidence)
        with self._reporting("write"), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("DELETE FROM jobs WHERE id = ?", row[:1])
            database.execute("INSERT INTO jobs VALUES (?,?,?,?,?,?,?,?,?,?,?)", row + death + blobs)
            database.executemany(
                "INSERT INTO processes VALUES (:job, :finding, :pid, :watcher_namespace,"
                " :ns_pid, :own_namespace, :started)",
                map(vars, processes),
            )

    def add_events(self, entries: list[FeedEntry]) -> None:
        rows = (
            (each.uid, _pack(each.event.to_dict()), *each.position, each.pids) for each in entries
        )
        with self._reporting("write"), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            database.executemany(
                "INSERT INTO events (uid, event, epoch, moment, pids) VALUES (?,?,?,?,?)", rows
            )

    def events(self, uid: int | None, limit: int) -> list[EventRow]:
        """The latest, oldest first."""
        found = self._events(f"{_of(uid)} ORDER BY id DESC", limit, uid=uid)
        return [entry.event.replace(id=id) for id, entry in found[::-1]]

    def end_of_feed(self, limit: int) -> list[FeedEntry]:
        """Oldest first."""
        found = self._events("1 ORDER BY epoch DESC, moment DESC", limit)
        return [entry for _, entry in found[::-1]]

    def feed_after(self, position: Position, uid: int | None, limit: int) -> list[FeedEntry]:
        selection = f"(epoch, moment) > (:epoch, :moment) AND {_of(uid)} ORDER BY epoch, moment"
        start = {"epoch": position.epoch, "moment": position.moment}
        return [entry for _, entry in self._events(selection, limit, uid=uid, **start)]

    def deaths(self, signature: str, other_than: str) -> list[PastDeath]:
        """Of the same command, oldest first."""
        query = (
            "SELECT cause, seconds_to_failure, step FROM jobs WHERE signature = ? AND id != ?"
            f" AND failed IS NOT NULL AND cause IS NOT NULL"
            f" ORDER BY failed DESC LIMIT {_MAX_DEATHS}"
        )
        with self._reporting("read"):
            rows = self._database.execute(query, (signature, other_than)).fetchall()
            return [PastDeath(*row) for row in rows[::-1]]

    def delete(self, job: str) -> None:
        with self._reporting("write"):
            self._database.execute("DELETE FROM jobs WHERE id = ?", (job,))

    def job(self, job: str, uid: int | None) -> StoredJob | None:
        return next(iter(self._jobs("id = :id", uid, id=job)), None)

    def ids_starting_with(self, prefix: str, uid: int | None) -> list[str]:
        query = f"SELECT id FROM jobs WHERE id >= :id AND id < :id || 'g' AND {_of(uid)} LIMIT 2"
        with self._reporting("read"):
            return [job for (job,) in self._database.execute(query, {"id": prefix, "uid": uid})]

    def latest_failure(self, uid: int | None) -> list[StoredJob]:
        return self._jobs("failed IS NOT NULL", uid, order="failed DESC LIMIT 1")

    def newest(self, uid: int | None, limit: int) -> list[StoredJob]:
        return self._jobs("1", uid, order="started DESC LIMIT :limit", limit=limit)

    def unfinished(self, uid: int | None) -> list[StoredJob]:
        return self._jobs("NOT final", uid)

    def evidence(self, job: str) -> object:
        """As plain data; None when the job is not stored."""
        with self._reporting("read"):
            row = self._database.execute(
                "SELECT evidence FROM jobs WHERE id = ?", (job,)
            ).fetchone()
            return _unpack(row[0]) if row else None

    def processes(self, pid: int, uid: int | None) -> list[PidEntry]:
        query = (
            "SELECT processes.* FROM processes CROSS JOIN jobs ON jobs.id = job"
            f" WHERE (pid = :pid OR ns_pid = :pid) AND {_of(uid)}"
            f" ORDER BY pid = :pid DESC, processes.started DESC LIMIT {_MAX_PID_MATCHES}"
        )
        with self._reporting("read"):
            rows = self._database.execute(query, {"pid": pid, "uid": uid})
            return [PidEntry(*row) for row in rows]

    def close(self) -> None:
        self._database.close()

    def _jobs(
        self, condition: str, uid: int | None, order: str = "started", **values: object
    ) -> list[StoredJob]:
        query = f"SELECT uid, report FROM jobs WHERE {condition} AND {_of(uid)} ORDER BY {order}"
        with self._reporting("read"):
            rows = self._database.execute(query, {"uid": uid, **values}).fetchall()
            return [StoredJob(owner, Report.from_dict(_unpack(report))) for owner, report in rows]

    def _events(self, selection: str, limit: int, **values: object) -> list[tuple[int, FeedEntry]]:
        query = f"SELECT id, uid, event, epoch, moment, pids FROM events WHERE {selection} LIMIT :n"
        found = []
        with self._reporting("read"):
            rows = self._database.execute(query, {"n": limit, **values}).fetchall()
            for id, uid, packed, epoch, moment, pids in rows:
                position = Position(epoch, moment)
                event = EventRow.from_dict(_unpack(packed)).replace(cursor=position.cursor)
                found.append((id, FeedEntry(position, uid, event, pids, saved=True)))
        return found

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, zlib.error, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise Unreachable(f"cannot {action} the store {self.path}: {reason}") from None


def _of(uid: int | None) -> str:
    return "1" if uid is None else "uid = :uid"


def _claim(path: str, create: bool) -> None:
    """Makes sure that the file is the caller's alone. SQLite gives its journal the same mode."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    if create:
        flags |= os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o600)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        if status.st_uid != os.geteuid():
            raise OSError(f"it belongs to uid {status.st_uid}")
        if status.st_mode & 0o077:
            os.fchmod(descriptor, 0o600)
    finally:
        os.close(descriptor)


def _pack(data: object) -> bytes:
    return zlib.compress(msgpack.packb(data), 1)


def _unpack(blob: bytes) -> object:
    return msgpack.unpackb(zlib.decompress(blob))
