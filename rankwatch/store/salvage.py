"""Keeps a damaged store under another name, and copies out of it what can still be read."""

import contextlib
import itertools
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

_COMPRESSED = ("report", "evidence", "event")
_LAST_ROW = 1 << 48


def move_aside(path: str) -> str:
    stem = f"{path}.damaged-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    aside = next(each for each in names if not os.path.lexists(each))
    # The journal first, or it could be played back into the new file.
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{path}-journal", f"{aside}-journal")
    os.rename(path, aside)
    return aside


def salvage(damaged: str, database: sqlite3.Connection) -> int:
    """Returns how many jobs were copied. The damaged file is not changed."""
    address = f"file:{quote(os.fsencode(damaged))}?immutable=1"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as source, database:
        # Otherwise SQLite reads nothing of a file that was cut short.
        source.execute("PRAGMA writable_schema = ON")
        database.execute("BEGIN IMMEDIATE")
        copied = [_copy(source, database, table) for table in ("jobs", "processes", "events")]
    return copied[0]


def _copy(source: sqlite3.Connection, database: sqlite3.Connection, table: str) -> int:
    known = [column for _, column, *_ in database.execute(f"PRAGMA table_info({table})")]
    copied = 0
    for row in _readable_rows(source, table):
        values = {name: row[name] for name in known if name in row}
        with contextlib.suppress(zlib.error, TypeError, sqlite3.IntegrityError):
            for name in values.keys() & _COMPRESSED:
                zlib.decompress(values[name])  # for its checksum
            places = ", ".join("?" * len(values))
            statement = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({places})"
            database.execute(statement, list(values.values()))
            copied += 1
    return copied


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
