"""Sends this node's parts to the fleet.

The node's store is the spool, and the database keeps the cursor in the same transaction as the
parts. So the shipper has no state to lose, and sends nothing twice.
"""

import random
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import psycopg

from rankwatch.fleet.database import Database, connect, reason_of
from rankwatch.fleet.parts import row_of
from rankwatch.model.errors import BadRequest, RankwatchError
from rankwatch.model.fleet import ChangePage
from rankwatch.model.messages import msg
from rankwatch.model.nodes import Clock

# Takes a cursor, and the seconds to wait for a change.
Source = Callable[[str | None, float], ChangePage]

_IDLE_FACTOR = 4
# A job is saved several times as it starts, and as it ends.
_SHORTEST_PAUSE = 0.5
_FIRST_RETRY = 0.5
_LONGEST_RETRY = 10.0
_BETWEEN_REMOVALS = 3600.0
_CLOCK_READINGS = 3


class Shipper:
    """`interval` is the longest between two reports while a job runs. `warn` takes one line."""

    def __init__(
        self,
        url: str,
        host: str,
        source: Source,
        warn: Callable[[str], None],
        interval: float | None = None,
        addresses: list[str] | None = None,
    ) -> None:
        self._url, self._host, self._source, self._warn = url, host, source, warn
        self._interval, self._addresses = interval, addresses or []
        self._cursor: str | None = None
        self._has_jobs = True
        self._next_removal = 0.0

    def ship(self, waiting: ChangePage | None = None) -> int:
        """Send all that the fleet lacks, and return how many parts that was.

        `waiting` is a page that was just read from the last cursor.
        """
        count = 0
        with connect(self._url) as database:
            clock = _read_clock(database)
            known, self._cursor = self._cursor, self._enrol(database)
            page = waiting if known == self._cursor else None
            while True:
                page = page or self._source(self._cursor, 0)
                if (sent := self._send(database, page, clock)) is None:
                    self._cursor = self._enrol(database)
                elif page.unfinished is not None:
                    break
                count, page = count + (sent or 0), None
            if time.monotonic() >= self._next_removal:
                database.execute("SELECT rankwatch.remove_expired()")
                self._next_removal = time.monotonic() + _BETWEEN_REMOVALS * random.uniform(0.5, 1.5)
        return count + sent

    def ship_forever(self) -> NoReturn:
        """Ship each change as it comes. Each problem is told once, and tried again."""
        problem, pause, page = None, _FIRST_RETRY, None
        while True:
            try:
                self.ship(page)
                if problem:
                    self._warn(msg("shipping again"))
                problem, pause = None, _FIRST_RETRY
                time.sleep(_SHORTEST_PAUSE)
                page = self._source(self._cursor, self._next_within() or 0)
            except RankwatchError as error:
                if str(error) != problem:
                    self._warn(msg("{problem}; trying again", problem=error))
                problem, page = str(error), None
                # At random, so that thousands of nodes do not all come back at once.
                time.sleep(pause * random.uniform(0.5, 1.5))
                pause = min(2 * pause, _LONGEST_RETRY)

    def _next_within(self) -> float | None:
        return self._interval and self._interval * (1 if self._has_jobs else _IDLE_FACTOR)

    def _enrol(self, database: Database) -> str | None:
        """Return this node's cursor."""
        query = "SELECT cursor FROM rankwatch.nodes WHERE host = %s"
        if row := database.execute(query, [self._host]).fetchone():
            return row[0] and str(row[0])
        try:
            database.execute(
                "INSERT INTO rankwatch.nodes (host) VALUES (%s) ON CONFLICT DO NOTHING",
                [self._host],
            )
        except psycopg.errors.InsufficientPrivilege:
            raise self._refusal(database) from None
        return None

    def _refusal(self, database: Database) -> BadRequest:
        return BadRequest(
            msg(
                "the fleet's role {role} may not write for {host}: the role must have the node's "
                "name and be in rankwatch_node, or be in rankwatch_any_node",
                role=database.info.user,
                host=self._host,
            )
        )

    def _send(self, database: Database, page: ChangePage, clock: Clock) -> int | None:
        """Return how many parts were written, or None if another shipper was there first."""
        store, count = page.cursor.partition(":")[0], 0
        self._has_jobs = page.unfinished != []
        within = self._next_within()
        with database.transaction():
            moved = database.execute(
                """UPDATE rankwatch.nodes SET
                    cursor = %s, seen = now(), addresses = %s,
                    next_within = coalesce(%s, next_within),
                    complete_at = CASE WHEN %s THEN now() ELSE complete_at END
                WHERE host = %s AND cursor IS NOT DISTINCT FROM %s""",
                [
                    page.cursor, self._addresses, within and timedelta(seconds=within),
                    page.unfinished is not None, self._host, self._cursor,
                ],
            )  # fmt: skip
            if not moved.rowcount:
                return None
            # A store in a shared home folder also has other nodes' jobs.
            for change in [each for each in page.changes if each.part.host == self._host]:
                try:
                    with database.transaction():
                        _replace(database, row_of(change, store, clock))
                    count += 1
                except (ValueError, OverflowError) as error:
                    self._warn(
                        msg("left out job {job}: {reason}", job=change.part.job.id, reason=error)
                    )
                except (psycopg.DataError, psycopg.IntegrityError) as error:
                    self._warn(
                        msg(
                            "left out job {job}: {reason}",
                            job=change.part.job.id,
                            reason=reason_of(error),
                        )
                    )
            if page.unfinished is not None:
                # What turned out to be no job, such as the script around one.
                database.execute(
                    "DELETE FROM rankwatch.parts"
                    " WHERE host = %s AND NOT final AND store = %s AND job <> ALL (%s)",
                    [self._host, store, page.unfinished],
                )
        self._cursor = page.cursor
        return count


def _replace(database: Database, row: dict[str, object]) -> None:
    # Not an upsert, which would need the right to read every column.
    database.execute("DELETE FROM rankwatch.parts WHERE job = %(job)s AND host = %(host)s", row)
    values = ", ".join(f"%({name})s" for name in row)
    database.execute(f"INSERT INTO rankwatch.parts ({', '.join(row)}) VALUES ({values})", row)


def _read_clock(database: Database) -> Clock:
    """Return how far this node's clock is ahead of the database's."""

    def reading() -> Clock:
        before = time.time()
        ((theirs,),) = database.execute("SELECT extract(epoch FROM clock_timestamp())::float8")
        after = time.time()
        return Clock((before + after) / 2 - theirs, abs(after - before) / 2)

    return min((reading() for _ in range(_CLOCK_READINGS)), key=lambda each: each.uncertainty)
