"""The store's format. A released version is never edited: add a migration instead."""

import sqlite3

APPLICATION_ID = 0x726B7763  # "rkwc"
# Entry N takes a store from version N to N + 1.
MIGRATIONS = [
    [
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY,
            uid INTEGER NOT NULL,
            started TEXT NOT NULL,
            failed TEXT,
            final INTEGER NOT NULL,
            signature TEXT,
            cause TEXT,
            seconds_to_failure REAL,
            step INTEGER,
            report BLOB NOT NULL,
            evidence BLOB NOT NULL
        )""",
        "CREATE INDEX jobs_by_start ON jobs (started)",
        "CREATE INDEX jobs_by_user ON jobs (uid, started)",
        "CREATE INDEX failures_by_user ON jobs (uid, failed) WHERE failed IS NOT NULL",
        "CREATE INDEX failures ON jobs (failed) WHERE failed IS NOT NULL",
        "CREATE INDEX failures_by_command ON jobs (signature, failed) WHERE failed IS NOT NULL",
        "CREATE INDEX unfinished ON jobs (started) WHERE NOT final",
        """CREATE TABLE processes (
            job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
            finding TEXT NOT NULL,
            pid INTEGER NOT NULL,
            watcher_namespace INTEGER NOT NULL,
            ns_pid INTEGER,
            own_namespace INTEGER,
            started INTEGER NOT NULL
        )""",
        "CREATE INDEX processes_by_job ON processes (job)",
        "CREATE INDEX processes_by_pid ON processes (pid)",
        "CREATE INDEX processes_by_ns_pid ON processes (ns_pid)",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            uid INTEGER NOT NULL,
            event BLOB NOT NULL
        )""",
        "CREATE INDEX events_by_user ON events (uid, id)",
    ],
    [
        "ALTER TABLE events ADD COLUMN epoch INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE events ADD COLUMN moment INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE events ADD COLUMN pids BLOB NOT NULL DEFAULT x''",
        "UPDATE events SET moment = id",
        "CREATE INDEX events_in_order ON events (epoch, moment)",
    ],
]
VERSION = len(MIGRATIONS)


def upgrade(database: sqlite3.Connection) -> None:
    if _checked_version(database) == VERSION:
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        # Asked again under the lock, since another process may have got there first.
        for statements in MIGRATIONS[_checked_version(database) :]:
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {VERSION}")


def _checked_version(database: sqlite3.Connection) -> int:
    version, application, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise sqlite3.DatabaseError("it is another program's database")
    if version > VERSION:
        raise sqlite3.DatabaseError(
            f"it has format {version}, and this rankwatch reads up to {VERSION}; upgrade rankwatch"
        )
    return int(version)
