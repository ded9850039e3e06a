"""Tells a damaged store from one that merely cannot be used at the moment."""

import contextlib
import sqlite3
import zlib

from rankwatch.store import schema

# An empty file of this ending lies beside a damaged one until its records have been copied.
UNCOPIED = ".uncopied"
# The header's bytes for the file format's write and read versions, which are 1 or 2.
_FORMAT_VERSIONS = slice(18, 20)
# Python 3.10 gives no error codes.
_DAMAGE = ("unsupported file format", "Could not decode to UTF-8")


def is_damage(error: Exception, path: str) -> bool:
    """Whether damage explains the error. The caller has no connection to the file open."""
    if isinstance(error, OSError | sqlite3.NotSupportedError):
        return False
    if _proves_damage(error):
        return True
    try:
        if not _has_known_format(path):
            return True
        return not str(error).endswith("readonly database") and not _is_sound(path)
    except (OSError, sqlite3.Error, UnicodeError) as further:
        return _proves_damage(further)


def has_own_schema(database: sqlite3.Connection) -> bool:
    """Whether its tables, indexes and triggers are those of its version."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    with contextlib.closing(schema.in_memory(version)) as new:
        return _schema_of(database) == _schema_of(new)


def _proves_damage(error: Exception) -> bool:
    # Python has a subclass for each other kind of SQLite's errors.
    if type(error) in (sqlite3.DatabaseError, zlib.error, UnicodeDecodeError):
        return True
    return isinstance(error, sqlite3.OperationalError) and str(error).startswith(_DAMAGE)


def _has_known_format(path: str) -> bool:
    """SQLite takes a file of another format for read-only."""
    with open(path, "rb") as file:
        return set(file.read(100)[_FORMAT_VERSIONS]) <= {1, 2}


def _is_sound(path: str) -> bool:
    with contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
        database.execute("PRAGMA temp_store = MEMORY")
        if database.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            return False
        # Damage does not rename or drop a table cleanly. Whoever did may yet undo it.
        with contextlib.closing(schema.in_memory(1)) as first:
            was_edited = _schema_of(first).keys() - _schema_of(database).keys()
        return any(kind == "table" for kind, _ in was_edited) or has_own_schema(database)


def _schema_of(database: sqlite3.Connection) -> dict[tuple[str, str], str]:
    query = "SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'"
    return {(kind, name): sql for kind, name, sql in database.execute(query)}
