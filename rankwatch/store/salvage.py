"""Keeps a damaged store under another name, and copies out of it what can still be read."""

import contextlib
import itertools
import os
import re
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from rankwatch.model.text import timestamp
from rankwatch.store import schema
from rankwatch.store.damage import UNCOPIED, has_own_schema
from rankwatch.store.unsaved import Note, Notes

_COMPRESSED = ("report", "evidence", "event")
_LAST_ROW = 1 << 48
# The schema of this version fits on the first page, and has every column that is copied.
_SMALL_SCHEMA = 2
_PAGE_COUNT = slice(28, 32)  # in the header; 0 stands for the file's size
_TIME = re.compile(r"[0-9T:.+-]+")
_LATEST = "SELECT uid, max(failed) FROM jobs {} WHERE failed IS NOT NULL GROUP BY uid"


def move_aside(path: str) -> str:
    stem = f"{path}.damaged-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    aside = next(each for each in names if not os.path.lexists(each))
    os.mknod(aside + UNCOPIED, 0o600)
    # The journal first, or it could be played back into the new file.
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{path}-journal", f"{aside}-journal")
    os.rename(path, aside)
    return aside


def salvage(damaged: str, database: sqlite3.Connection) -> int:
    """Return how many jobs were copied. The damaged file is not changed.

    If this raises or is cut short, nothing is copied, and it can be done again.
    """
    jobs: set[str] = set()
    with database:
        database.execute("BEGIN IMMEDIATE")
        if os.path.exists(damaged):
            with _opened(damaged) as source:
                jobs = {row["id"] for row in _copy(source, database, "jobs")}
                sum(1 for _ in _copy(source, database, "processes", jobs))
                sum(1 for _ in _copy(source, database, "names", jobs))
                sum(1 for _ in _copy(source, database, "events"))
                Notes(os.path.dirname(damaged)).leave(_lost_failures(source, database, damaged))
    with contextlib.suppress(FileNotFoundError):
        os.unlink(damaged + UNCOPIED)
    return len(jobs)


@contextlib.contextmanager
def _opened(damaged: str) -> Iterator[sqlite3.Connection]:
    """Open the file or, if its header or schema is damaged, a copy with a new first page."""
    with _read_only(damaged) as source:
        try:
            is_readable = has_own_schema(source)
        except (sqlite3.Error, UnicodeError):
            is_readable = False
        if is_readable:
            yield source
            return
    mended = f"{damaged}.mended"
    try:
        page = _first_page(mended)
        with open(damaged, "rb") as original, open(mended, "wb") as copy:
            original.seek(copy.write(page))
            shutil.copyfileobj(original, copy)
        with _read_only(mended) as source:
            yield source
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(mended)


def _first_page(scratch: str) -> bytearray:
    """Make a first page that fits any store, since each began with its tables on the same pages."""
    os.close(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600))
    with contextlib.closing(sqlite3.connect(scratch, isolation_level=None)) as new:
        new.execute("PRAGMA journal_mode = OFF")
        new.execute("PRAGMA synchronous = OFF")
        schema.migrate_new(new, _SMALL_SCHEMA)
        (size,) = new.execute("PRAGMA page_size").fetchone()
    with open(scratch, "rb") as file:
        page = bytearray(file.read(size))
    page[_PAGE_COUNT] = bytes(4)
    return page


def _read_only(path: str) -> contextlib.closing[sqlite3.Connection]:
    source = sqlite3.connect(f"file:{quote(os.fsencode(path))}?immutable=1", uri=True)
    # Otherwise SQLite reads nothing of a file that was cut short.
    source.execute("PRAGMA writable_schema = ON")
    return contextlib.closing(source)


def _copy(
    source: sqlite3.Connection,
    database: sqlite3.Connection,
    table: str,
    of_jobs: set[str] | None = None,
) -> Iterator[dict[str, Any]]:
    """Copy the rows that are whole and not there yet, and yield each."""
    known = [column for _, column, *_ in database.execute(f"PRAGMA table_info({table})")]
    for row in _readable_rows(source, table):
        if of_jobs is not None and row["job"] not in of_jobs:
            continue
        values = {name: row[name] for name in known if name in row}
        with contextlib.suppress(zlib.error, TypeError, sqlite3.IntegrityError):
            for name in values.keys() & _COMPRESSED:
                zlib.decompress(values[name])  # for its checksum
            places = ", ".join("?" * len(values))
            statement = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({places})"
            database.execute(statement, list(values.values()))
            yield values


def _lost_failures(
    source: sqlite3.Connection, database: sqlite3.Connection, damaged: str
) -> list[tuple[Note, bytes]]:
    """Return a note for each user whose latest failure was not copied, or may not have been."""
    copied = dict(database.execute(_LATEST.format("")))
    for way in ("INDEXED BY failures_by_user", "NOT INDEXED"):
        with contextlib.suppress(sqlite3.Error, UnicodeError):
            latest = dict(source.execute(_LATEST.format(way)))
            break
    else:
        last_written = timestamp(os.stat(damaged).st_mtime_ns)
        latest = dict.fromkeys([os.geteuid(), *copied], last_written)
    return [
        (Note(uid, "", failed), b"")
        for uid, failed in latest.items()
        if isinstance(uid, int) and isinstance(failed, str) and _TIME.fullmatch(failed)
        if failed > str(copied.get(uid, ""))
    ]


def _readable_rows(source: sqlite3.Connection, table: str) -> Iterator[dict[str, Any]]:
    """A damaged page ends a scan, so each row is looked up by itself, in leaps after a failure."""
    after, failures = 0, 0
    while after < _LAST_ROW:
        try:
            cursor = source.execute(
                f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 1", (after,)
            )
            row = cursor.fetchone()
        except (sqlite3.Error, UnicodeError):
            failures += 1
            after += 1 << (failures // 64)
            continue
        if not row:
            return
        after, failures = max(row[0], after + 1), 0
        yield dict(zip((each[0] for each in cursor.description[1:]), row[1:], strict=True))
