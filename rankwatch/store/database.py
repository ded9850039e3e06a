"""Reads and writes the store. Every call can block, and raises Unreachable when it fails."""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import msgpack

from rankwatch.model.feed import FeedEntry, Position
from rankwatch.model.listings import EventRow
from rankwatch.model.lookup import (
    CLOCK_SLACK,
    MAX_PAST_DEATHS,
    PastDeath,
    PidEntry,
    deaths_of_others,
)
from rankwatch.model.record import Record, from_plain, to_plain
from rankwatch.model.report import Report
from rankwatch.model.requests import RECENT
from rankwatch.model.settings import Settings
from rankwatch.model.text import seconds_between, timestamp
from rankwatch.store import retention
from rankwatch.store.file import LOCK_WAIT_SECONDS, NoRoom, Replaced, StoreFile
from rankwatch.store.unsaved import Note, Notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE_NAME = "rankwatch.db"
_MAX_PID_MATCHES = 50
_MAX_NAME_MATCHES = 32
_WRITTEN_LAST = 16
_RECENT_CHANGES = 1000
_ROWS_IN_A_STATEMENT = 64  # SQLite before 3.32 takes 999 values
_PID_COLUMNS = attrgetter(
    "job", "finding", "pid", "watcher_namespace", "ns_pid", "own_namespace", "started"
)
_DAY = 86400 * 10**9  # `SECOND` would make `why` import `typing`


class StoredJob(Record):
    uid: int
    report: Report


class WholeJob(Record):
    job: StoredJob
    evidence: object  # as plain data
    processes: list[PidEntry]
    signature: str | None


class Changes(Record):
    store: str  # its own random id
    number: int  # of the last of these
    jobs: list[str]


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
    """Where a method takes `uid`, None stands for all users.

    With `limits`, writing removes what they no longer allow. With `await_room`, a full disk does
    not keep it from being made. `trouble` says what went wrong at the start without stopping it.
    With `open_later`, making it touches no file.
    """

    def __init__(
        self,
        folder: str,
        *,
        create: bool,
        limits: Settings | None = None,
        await_room: bool = False,
        open_later: bool = False,
        lock_wait: float = LOCK_WAIT_SECONDS,
    ) -> None:
        self.path = os.path.join(folder, FILE_NAME)
        self.trouble: str | None = None
        self.notes = Notes(folder)
        self._file = StoreFile(self.path, create, lock_wait)
        self._limits = limits
        try:
            if not open_later:
                self.open()
        except (Replaced, NoRoom) as error:
            if isinstance(error, NoRoom) and not await_room:
                raise
            self.trouble = str(error)

    def open(self) -> None:
        with self._file.using("open"):
            pass

    @property
    def was_reached(self) -> bool:
        return self._file.was_reached

    @property
    def set_aside(self) -> list[str]:
        """The damaged files that this one has replaced."""
        return self._file.set_aside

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
        self.save_all([WholeJob(job, evidence, processes, signature)])

    def save_all(self, jobs: list[WholeJob]) -> None:
        by_id = {each.job.report.job.id: each for each in jobs}
        rows = [_row(each) for each in by_id.values()]
        processes = [_PID_COLUMNS(entry) for each in by_id.values() for entry in each.processes]
        names = [(id, name) for id, each in by_id.items() for name in {*each.job.report.job.names}]
        with self._writing() as database:
            _for_all(database, "DELETE FROM jobs WHERE id IN ({})", [row[:1] for row in rows])
            _pull_back_the_future(database, "started", [row[2] for row in rows])
            _pull_back_the_future(database, "failed", [row[3] for row in rows])
            _for_all(database, "INSERT INTO jobs VALUES {}", rows)
            _for_all(database, "INSERT INTO processes VALUES {}", processes)
            _for_all(database, "INSERT INTO names VALUES {}", names)

    def leave_notes(self, jobs: list[WholeJob]) -> set[str]:
        """Note jobs that could not be saved, and return the ids of those that are kept whole.

        It does not use the database, so it may be called while another thread is stuck in that.
        """
        return self.notes.leave([(note_on(each.job), _packed_if_final(each)) for each in jobs])

    def noted_job(self, note: Note) -> WholeJob | None:
        """Return the job that the note holds, if it holds one."""
        try:
            job, evidence, processes, signature = _unpack(self.notes.content(note))
            entries = from_plain(list[PidEntry], processes)
            return WholeJob(StoredJob.from_dict(job), evidence, entries, signature)
        except (zlib.error, ValueError, TypeError):
            return None

    def catch_up(self) -> None:
        """Save what earlier trouble has left beside the store, and remove outdated notes."""
        self._file.finish_salvage()
        days = self._limits.keep_days if self._limits else None
        expired = timestamp(time.time_ns() - int(days * _DAY)) if days else ""
        for note in self.notes.all():
            whole = self.noted_job(note)
            stored = self.job(note.job, None)
            if whole and not (stored and stored.report.final):
                self.save_all([whole])
            if whole or (note.failed < expired if note.failed else not stored):
                self.notes.remove([note])

    def add_events(self, entries: list[FeedEntry]) -> None:
        rows = [
            (each.uid, _pack(each.event.to_dict(messages=True)), *each.position, each.pids)
            for each in entries
        ]
        with self._writing() as database:
            statement = "INSERT INTO events (uid, event, epoch, moment, pids) VALUES {}"
            _for_all(database, statement, rows)

    def prune(self) -> bool:
        """For a store that nothing is written to. Whether to do it again at once."""
        with self._writing() as database:
            return bool(self._limits and retention.prune(database, self._limits))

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
        return deaths_of_others(self.deaths_by_job(signature), other_than)

    def deaths_by_job(self, signature: str) -> dict[str, PastDeath]:
        """The latest of a command, oldest first, with one to spare for the job that asks."""
        query = (
            "SELECT id, cause, seconds_to_failure, step FROM jobs WHERE signature = ?"
            " AND failed IS NOT NULL AND cause IS NOT NULL ORDER BY failed DESC LIMIT ?"
        )
        with self._file.using("read") as database:
            rows = database.execute(query, (signature, MAX_PAST_DEATHS + 1)).fetchall()
            return {job: PastDeath(*death) for job, *death in rows[::-1]}

    def delete(self, job: str) -> None:
        with self._file.using("write") as database:
            database.execute("DELETE FROM jobs WHERE id = ?", (job,))

    def job(self, job: str, uid: int | None) -> StoredJob | None:
        return next(iter(self._jobs("id = :id", uid, id=job)), None)

    def ids_starting_with(self, prefix: str, uid: int | None) -> list[str]:
        query = f"SELECT id FROM jobs WHERE id >= :id AND id < :id || 'g' AND {_of(uid)} LIMIT 2"
        with self._file.using("read") as database:
            return [job for (job,) in database.execute(query, {"id": prefix, "uid": uid})]

    def named(self, name: str, uid: int | None) -> list[StoredJob]:
        """The latest jobs that their scheduler knows by that name, failures first."""
        condition = "id IN (SELECT job FROM names WHERE name = :name)"
        order = f"failed DESC, started DESC LIMIT {_MAX_NAME_MATCHES}"
        return self._jobs(condition, uid, order=order, name=name)

    def changes(self, after: str | None, uid: int | None, limit: int) -> Changes:
        """Return the jobs that were written since a cursor, in that order.

        A cursor of another store, or none, stands for the beginning. `RECENT` skips old jobs.
        """
        query = (
            "SELECT changes.id, job FROM changes CROSS JOIN jobs ON jobs.id = job"
            f" WHERE changes.id > :after AND {_of(uid)} ORDER BY changes.id LIMIT :limit"
        )
        with self._file.using("read") as database:
            own, last = database.execute(
                "SELECT id, (SELECT ifnull(max(seq), 0) FROM sqlite_sequence"
                " WHERE name = 'changes') FROM identity"
            ).fetchone()
            store, _, digits = (after or "").partition(":")
            is_valid = store == own and digits.isascii() and digits.isdigit() and len(digits) < 19
            # A store that was restored from a backup has gone back.
            start = int(digits) if is_valid and int(digits) <= last else 0
            start = max(last - _RECENT_CHANGES, 0) if after == RECENT else start
            rows = database.execute(query, {"after": start, "uid": uid, "limit": limit}).fetchall()
            return Changes(own, rows[-1][0] if rows else start, [job for _, job in rows])

    def unfinished_ids(self, uid: int | None) -> list[str]:
        with self._file.using("read") as database:
            query = f"SELECT id FROM jobs WHERE NOT final AND {_of(uid)}"
            return [job for (job,) in database.execute(query, {"uid": uid})]

    def latest_failure(self, uid: int | None) -> list[StoredJob]:
        """It also looks at the rows written last, since damage to an index can go unnoticed."""
        indexed = f"failed IS NOT NULL AND {_of(uid)} ORDER BY failed DESC LIMIT 1"
        candidates = (
            f"SELECT * FROM (SELECT rowid FROM jobs WHERE {indexed}) UNION ALL"
            f" SELECT * FROM (SELECT rowid FROM jobs ORDER BY rowid DESC LIMIT {_WRITTEN_LAST})"
        )
        condition = f"rowid IN ({candidates}) AND failed IS NOT NULL"
        return self._jobs(condition, uid, order="failed DESC LIMIT 1", table="jobs NOT INDEXED")

    def last_ended_failures(self, among: int) -> list[str]:
        """The ids of those among the jobs written last, oldest first."""
        query = "SELECT id, failed, final FROM jobs ORDER BY rowid DESC LIMIT ?"
        with self._file.using("read") as database:
            rows = database.execute(query, (among,)).fetchall()
            return [job for job, failed, final in rows[::-1] if failed and final]

    def newest(self, uid: int | None, limit: int) -> list[StoredJob]:
        return self._jobs("1", uid, order="started DESC LIMIT :limit", limit=limit)

    def unfinished(self, uid: int | None) -> list[StoredJob]:
        return self._jobs("NOT final", uid)

    def evidence(self, job: str) -> object:
        """As plain data; None when the job is not stored."""
        for note in self.notes.all():
            if note.job == job and (whole := self.noted_job(note)):
                return whole.evidence
        with self._file.using("read") as database:
            row = database.execute("SELECT evidence FROM jobs WHERE id = ?", (job,)).fetchone()
            return _unpack(row[0]) if row else None

    def processes(self, pid: int, uid: int | None) -> list[PidEntry]:
        query = (
            "SELECT processes.* FROM processes CROSS JOIN jobs ON jobs.id = job"
            f" WHERE (pid = :pid OR ns_pid = :pid) AND {_of(uid)}"
            f" ORDER BY pid = :pid DESC, processes.started DESC LIMIT {_MAX_PID_MATCHES}"
        )
        with self._file.using("read") as database:
            rows = database.execute(query, {"pid": pid, "uid": uid})
            return [PidEntry(*row) for row in rows]

    def close(self) -> None:
        self._file.close()

    def _jobs(
        self,
        condition: str,
        uid: int | None,
        order: str = "started",
        table: str = "jobs",
        **values: object,
    ) -> list[StoredJob]:
        query = f"SELECT uid, report FROM {table} WHERE {condition} AND {_of(uid)} ORDER BY {order}"
        with self._file.using("read") as database:
            rows = database.execute(query, {"uid": uid, **values}).fetchall()
            return [StoredJob(owner, Report.from_dict(_unpack(report))) for owner, report in rows]

    def _events(self, selection: str, limit: int, **values: object) -> list[tuple[int, FeedEntry]]:
        query = f"SELECT id, uid, event, epoch, moment, pids FROM events WHERE {selection} LIMIT :n"
        found = []
        with self._file.using("read") as database:
            rows = database.execute(query, {"n": limit, **values}).fetchall()
            for id, uid, packed, epoch, moment, pids in rows:
                position = Position(epoch, moment)
                event = EventRow.from_dict(_unpack(packed)).replace(cursor=position.cursor)
                found.append((id, FeedEntry(position, uid, event, pids, saved=True)))
        return found

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._file.using("write") as database, database:
            database.execute("BEGIN IMMEDIATE")
            if self._limits:
                retention.advance_clock(database, self._limits)
            yield database
            if self._limits:
                retention.prune(database, self._limits)


def note_on(job: StoredJob) -> Note:
    report, root = job.report, job.report.root_cause
    return Note(job.uid, report.job.id, (root.time or report.job.started) if root else None)


def death_in(report: Report) -> PastDeath | None:
    root, started = report.root_cause, report.job.started
    if not (root and root.time and started):
        return None
    step = root.step.number if root.step else None
    return PastDeath(root.cause, seconds_between(started, root.time), step)


def _packed_if_final(whole: WholeJob) -> bytes:
    if not whole.job.report.final:
        return b""
    try:
        job = StoredJob(whole.job.uid, whole.job.report).to_dict(messages=True)
        return _pack([job, whole.evidence, to_plain(whole.processes), whole.signature])
    except (OverflowError, TypeError, ValueError):
        return b""


def _row(whole: WholeJob) -> tuple[object, ...]:
    report = whole.job.report
    job, death = report.job, death_in(report)
    keys = (job.id, whole.job.uid, job.started, note_on(whole.job).failed, report.final)
    how = (death.cause, death.seconds, death.step) if death else (None, None, None)
    packed = _pack(report.to_dict(messages=True)), _pack(whole.evidence)
    return *keys, whole.signature, *how, *packed


def _for_all(
    database: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]
) -> None:
    """Run the statement with many rows in the place of {}.

    `executemany` lets go of the GIL for each row, and a busy event loop is slow to give it back.
    """
    while rows:
        # A power of two, since each form of the statement is compiled and kept.
        count = min(1 << len(rows).bit_length() - 1, _ROWS_IN_A_STATEMENT)
        some, rows = rows[:count], rows[count:]
        places = ",".join(f"({','.join('?' * len(row))})" for row in some)
        database.execute(statement.format(places), [value for row in some for value in row])


def _pull_back_the_future(database: sqlite3.Connection, column: str, new: list[object]) -> None:
    """After the clock was set back, older jobs would sort as newer. Their reports stay as is."""
    if first := min((each for each in new if isinstance(each, str)), default=None):
        future = timestamp(time.time_ns() + CLOCK_SLACK)
        just_before = first[:-1]
        database.execute(f"UPDATE jobs SET {column} = ? WHERE {column} > ?", (just_before, future))


def _of(uid: int | None) -> str:
    return "1" if uid is None else "uid = :uid"


def _pack(data: object) -> bytes:
    return zlib.compress(msgpack.packb(data), 1)


def _unpack(blob: object) -> "Any":
    if not isinstance(blob, bytes):
        raise zlib.error("a record is not compressed data")
    return msgpack.unpackb(zlib.decompress(blob))
