"""Removes the oldest records, by age and by size. The ledger lists them in the order of writing."""

import sqlite3
import time

from rankwatch.model.clusters import FIRST_POD_OWNER
from rankwatch.model.settings import Settings

_DAY = 86400
_MEGABYTE = 1_000_000
# In one transaction, so that a lowered limit does not hold up the answers.
_AT_ONCE = 200


def prune(database: sqlite3.Connection, settings: Settings) -> bool:
    """Inside a transaction. Whether more may be left to remove."""
    (age,) = database.execute("SELECT age FROM clock").fetchone()
    for _ in range(_AT_ONCE):
        record = _expired(database, age - settings.keep_days * _DAY) or _surplus(database, settings)
        if not record:
            return False
        job, event = record
        database.execute("DELETE FROM jobs WHERE id = ?", (job,))
        database.execute("DELETE FROM events WHERE id = ?", (event,))
    return True


def advance_clock(database: sqlite3.Connection, settings: Settings) -> None:
    """The store keeps its own time, so that a wrong wall clock cannot expire all at once."""
    longest_step = settings.keep_days * _DAY / 10
    database.execute(
        "UPDATE clock SET age = age + max(0, min(:now - wall, :most)), wall = :now",
        {"now": time.time(), "most": longest_step},
    )


def _expired(database: sqlite3.Connection, before: float) -> tuple[str, int] | None:
    oldest = database.execute("SELECT job, event, age FROM ledger ORDER BY id LIMIT 1").fetchone()
    return oldest[:2] if oldest and oldest[2] < before else None


def _surplus(database: sqlite3.Connection, settings: Settings) -> tuple[str, int] | None:
    """Always of the user who holds the most, and never that user's latest job."""
    uid, most, total = database.execute("SELECT uid, max(size), sum(size) FROM usage").fetchone()
    if uid is None or (
        most <= settings.user_megabytes * _MEGABYTE
        and total <= settings.store_megabytes * _MEGABYTE
    ):
        return None
    record: tuple[str, int] | None = database.execute(
        "SELECT job, event FROM ledger WHERE uid = :uid AND id IS NOT"
        " (SELECT id FROM ledger WHERE uid = :uid AND job IS NOT NULL ORDER BY id DESC LIMIT 1)"
        " ORDER BY id LIMIT 1",
        {"uid": uid},
    ).fetchone()
    # Each pod is an owner, mostly of one job.
    oldest_of_a_pod = "SELECT job, event FROM ledger WHERE uid >= ? ORDER BY id LIMIT 1"
    if not record and total > settings.store_megabytes * _MEGABYTE:
        record = database.execute(oldest_of_a_pod, (FIRST_POD_OWNER,)).fetchone()
    return record
