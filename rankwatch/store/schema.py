"""The store's format. A released version is never edited: add a migration instead."""

import sqlite3
import zlib

import msgpack

from rankwatch.model.messages import msg

APPLICATION_ID = 0x726B7763  # "rkwc"
# A reader that cannot write uses a store as it is from this version on.
OLDEST_READABLE = 3
# So many of the latest jobs get their Slurm id in the migration, which has to read each.
_NAMED = 2000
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
    # Kept by triggers, so that a watcher which was running during the upgrade can go on writing.
    # A size includes about what the record's keys and indexes take.
    [
        "CREATE TABLE clock (wall REAL NOT NULL, age REAL NOT NULL)",
        "INSERT INTO clock VALUES (strftime('%s', 'now'), 0)",
        "CREATE TABLE usage (uid INTEGER PRIMARY KEY, size INTEGER NOT NULL)",
        """CREATE TABLE ledger (
            id INTEGER PRIMARY KEY,
            job TEXT UNIQUE REFERENCES jobs ON DELETE CASCADE,
            event INTEGER UNIQUE REFERENCES events ON DELETE CASCADE,
            uid INTEGER NOT NULL,
            age REAL NOT NULL,
            size INTEGER NOT NULL
        )""",
        "CREATE INDEX ledger_by_user ON ledger (uid)",
        """CREATE TRIGGER entered AFTER INSERT ON ledger BEGIN
            INSERT OR IGNORE INTO usage VALUES (new.uid, 0);
            UPDATE usage SET size = size + new.size WHERE uid = new.uid;
        END""",
        """CREATE TRIGGER resized AFTER UPDATE ON ledger BEGIN
            UPDATE usage SET size = size + new.size - old.size WHERE uid = new.uid;
        END""",
        """CREATE TRIGGER struck AFTER DELETE ON ledger BEGIN
            UPDATE usage SET size = size - old.size WHERE uid = old.uid;
            DELETE FROM usage WHERE uid = old.uid AND size <= 0;
        END""",
        """INSERT INTO ledger (event, uid, age, size)
            SELECT id, uid, 0, length(event) + length(pids) + 150 FROM events ORDER BY id""",
        """INSERT INTO ledger (job, uid, age, size)
            SELECT id, uid, 0, length(report) + length(evidence) + 1500
                + 150 * (SELECT count(*) FROM processes WHERE job = jobs.id)
            FROM jobs ORDER BY rowid""",
        """CREATE TRIGGER job_stored AFTER INSERT ON jobs BEGIN
            INSERT INTO ledger (job, uid, age, size)
            SELECT new.id, new.uid, age, length(new.report) + length(new.evidence) + 1500
            FROM clock;
        END""",
        """CREATE TRIGGER process_stored AFTER INSERT ON processes BEGIN
            UPDATE ledger SET size = size + 150 WHERE job = new.job;
        END""",
        """CREATE TRIGGER event_stored AFTER INSERT ON events BEGIN
            INSERT INTO ledger (event, uid, age, size)
            SELECT new.id, new.uid, age, length(new.event) + length(new.pids) + 150 FROM clock;
        END""",
    ],
    # A scheduler's names for a job, and the order of writing, for readers that follow the store.
    [
        "CREATE TABLE names (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, name TEXT)",
        "CREATE INDEX names_by_job ON names (job)",
        "CREATE INDEX names_in_order ON names (name)",
        f"""INSERT INTO names SELECT * FROM (
            SELECT id, slurm_job_in(report) AS name FROM jobs ORDER BY rowid DESC LIMIT {_NAMED}
        ) WHERE name IS NOT NULL""",
        "CREATE TABLE identity (id TEXT NOT NULL)",
        "INSERT INTO identity VALUES (lower(hex(randomblob(8))))",
        """CREATE TABLE changes (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            job TEXT UNIQUE NOT NULL REFERENCES jobs ON DELETE CASCADE
        )""",
        "INSERT INTO changes (job) SELECT id FROM jobs ORDER BY rowid",
        """CREATE TRIGGER job_changed AFTER INSERT ON jobs BEGIN
            INSERT INTO changes (job) VALUES (new.id);
        END""",
    ],
]
VERSION = len(MIGRATIONS)


def upgrade(database: sqlite3.Connection, only_reads: bool = False) -> None:
    if (version := _checked_version(database)) == VERSION:
        return
    try:
        _migrate_in_place(database)
    except sqlite3.OperationalError:
        if not only_reads or version < OLDEST_READABLE:
            raise
        database.execute("CREATE TEMP TABLE names (job, name)")


def _migrate_in_place(database: sqlite3.Connection) -> None:
    with database:
        database.execute("BEGIN IMMEDIATE")
        # Asked again under the lock, since another process may have got there first.
        _execute(database, MIGRATIONS[_checked_version(database) :])
        database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {VERSION}")


def in_memory(version: int) -> sqlite3.Connection:
    """Return an empty store of that version."""
    database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    migrate_new(database, version)
    return database


def migrate_new(database: sqlite3.Connection, version: int) -> None:
    _execute(database, MIGRATIONS[: max(version, 0)])


def _execute(database: sqlite3.Connection, migrations: list[list[str]]) -> None:
    database.create_function("slurm_job_in", 1, _slurm_job_in)
    for statements in migrations:
        for statement in statements:
            database.execute(statement)


def _slurm_job_in(report: bytes) -> str | None:
    try:
        number = msgpack.unpackb(zlib.decompress(report))["job"]["slurm_job"]
    except (zlib.error, ValueError, TypeError, KeyError):
        return None
    return number if isinstance(number, str) else None


def _checked_version(database: sqlite3.Connection) -> int:
    version, application, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise sqlite3.NotSupportedError(msg("it is another program's database"))
    if version > VERSION:
        raise sqlite3.NotSupportedError(
            msg(
                "it has format {version}, and this rankwatch reads up to {newest}; upgrade "
                "rankwatch",
                version=version,
                newest=VERSION,
            )
        )
    return int(version)
