"""Finds a job's parts in the fleet, and merges them as `why --hosts` does."""

import contextlib
import zlib
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from rankwatch.diagnosis.nodes import check_times, job_around, merge
from rankwatch.diagnosis.nodes.node_report import UNREADABLE
from rankwatch.fleet.database import Database
from rankwatch.fleet.parts import key_of, part_in
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.listings import JobRow, job_row
from rankwatch.model.messages import msg
from rankwatch.model.nodes import (
    BAD_REPLY,
    BEHIND,
    SILENT,
    Clock,
    MergedReport,
    NodeReport,
    NodeResult,
    Reply,
)
from rankwatch.model.text import duration, printable

# After the database's own start, nodes get the time to come back.
IS_SILENT = """coalesce(
    now() > greatest(seen, pg_postmaster_start_time()) + 3 * next_within + interval '5 s', false
)"""
_PARTS = f"""
    SELECT host, job, kind, slurm_job, ranks < world_size, final, started, trouble, until, received,
        clock_ahead, clock_uncertainty, body, addresses, complete_at, now() - seen, {IS_SILENT},
        split_part(cursor, ':', 1) <> store
    FROM rankwatch.parts LEFT JOIN rankwatch.nodes USING (host)
"""
_MIN_ID_PREFIX = 4
# How long a launcher waits for the other nodes, by default.
_APART = timedelta(minutes=15)
_MAX_PARTS = 20_000
_ELSEWHERE = msg("Check that each of the job's nodes runs the daemon and `rankwatch fleet ship`.")


class _Row(NamedTuple):
    host: str
    job: str
    kind: str
    slurm_job: str | None
    spans_nodes: bool
    final: bool
    started: datetime
    trouble: datetime | None
    until: datetime
    received: datetime
    clock_ahead: float
    clock_uncertainty: float
    body: bytes
    # Of its node.
    addresses: list[str] | None
    complete_at: datetime | None
    since_seen: timedelta | None
    is_silent: bool
    has_new_store: bool | None


def why(database: Database, name: str) -> MergedReport:
    """Return the report on the job that a scheduler calls that, or whose part has such an id."""
    anchors = _rows(
        database,
        """WHERE %(key)s IN (own_name, group_name) AND %(name)s = ANY (names)
        ORDER BY trouble IS NULL, world_size = 1, trouble DESC, started DESC LIMIT 8""",
        {"key": key_of(name), "name": name},
    )
    if not anchors and len(name) >= _MIN_ID_PREFIX and name.isascii() and name.isalnum():
        anchors = _rows(database, "WHERE job >= %s AND job < %s LIMIT 2", [name, f"{name}g"])
        if anchors[1:]:
            raise BadRequest(
                msg("several job ids begin with {prefix}; give more of the id", prefix=name)
            )
    if not anchors:
        raise NotFound(
            msg(
                "the fleet has no job '{job}' that the role {role} may read; `rankwatch jobs` "
                "lists those that it has",
                job=printable(name[:64]),
                role=database.info.user,
            )
        )
    for anchor in anchors[:-1]:
        with contextlib.suppress(Unreachable):
            return _merged(database, anchor)
    return _merged(database, anchors[-1])


def jobs(database: Database, limit: int) -> list[JobRow]:
    """Return the newest jobs, each under the id of the part that has its rank 0."""
    rows = []
    for anchor in _rows(database, "WHERE is_first ORDER BY started DESC LIMIT %s", [limit]):
        with contextlib.suppress(Unreachable):
            went_well = anchor.final and not _any_trouble_near(database, anchor)
            report = _merged(database, anchor, alone=went_well)
            row = job_row(report).replace(id=anchor.job)
            rows.append(row.replace(state=part_in(anchor.body).job.state) if went_well else row)
    return rows


def _near(anchor: _Row) -> tuple[str, dict[str, object]]:
    """Return the condition on the parts that can be of the same job."""
    condition = """WHERE kind = %(kind)s AND ranks < world_size
        AND until >= %(start)s AND started <= %(end)s
        AND coalesce(slurm_job = %(slurm_job)s::text, true)"""
    start, end = anchor.started - _APART, anchor.until + _APART
    return condition, {
        "kind": anchor.kind,
        "start": start,
        "end": end,
        "slurm_job": anchor.slurm_job,
    }


def _any_trouble_near(database: Database, anchor: _Row) -> bool:
    if anchor.trouble or not anchor.spans_nodes:
        return bool(anchor.trouble)
    condition, values = _near(anchor)
    query = (
        f"SELECT FROM rankwatch.parts {condition} AND (trouble IS NOT NULL OR NOT final) LIMIT 1"
    )
    return bool(database.execute(query, values).rowcount)


def _merged(database: Database, anchor: _Row, alone: bool = False) -> MergedReport:
    rows = {anchor.job: anchor}
    if anchor.spans_nodes and not alone:
        condition, values = _near(anchor)
        near = _rows(database, f"{condition} ORDER BY started DESC LIMIT {_MAX_PARTS}", values)
        rows = {row.job: row for row in near} | rows
    parts, unreadable = {}, {}
    for row in rows.values():
        try:
            parts[row.job] = _checked_part(row)
        except (zlib.error, *UNREADABLE) as error:
            unreadable[row.host] = msg(
                "its record of the job cannot be read: {reason}", reason=printable(str(error))[:80]
            )
    if anchor.job not in parts:
        raise Unreachable(
            msg(
                "job {job} on {host}: {problem}",
                job=printable(anchor.job),
                host=anchor.host,
                problem=unreadable[anchor.host],
            )
        )

    # The first pass finds the job's parts. Only then is it known when its trouble began.
    match = job_around([_result([rows[job]], parts, None) for job in parts], anchor.job)
    own = [rows[view.job.id] for view in match.views]
    trouble = min((row.trouble for row in own if row.trouble), default=None)
    by_host: dict[str, list[_Row]] = {}
    for row in own:
        by_host.setdefault(row.host, []).append(row)
    results = [_result(each, parts, trouble) for each in by_host.values()]
    if len(by_host) < len(own) or any(result.state for result in results):
        match = job_around(results, anchor.job)
    match.others = []
    if match.missing:
        bad = unreadable.keys() - by_host.keys()
        results += [NodeResult(host, state=BAD_REPLY, reason=unreadable[host]) for host in bad]
    return merge(match, results, _ELSEWHERE)


def _checked_part(row: _Row) -> NodeReport:
    """Return the part, under the host and the id that its node was allowed to write."""
    part = part_in(row.body)
    job = part.job.replace(id=row.job)
    part = part.replace(host=row.host, job=job, addresses=row.addresses or [])
    check_times(Reply(row.host, _on_its_clock(row, row.received), parts=[part]))
    return part


def _result(rows: list[_Row], parts: dict[str, NodeReport], trouble: datetime | None) -> NodeResult:
    """Return what one node has shipped, as if it had been asked."""
    row = max(rows, key=lambda each: (not each.final, each.received))
    state = reason = None
    if not row.final and row.has_new_store:
        state, reason = SILENT, msg("it restarted without its records")
    elif not row.final and (row.is_silent or row.since_seen is None):
        seconds = row.since_seen and row.since_seen.total_seconds()
        state, reason = (
            SILENT,
            msg("no report for {duration}", duration=duration(seconds)) if seconds else None,
        )
    elif not (row.final or row.trouble) and trouble and (row.complete_at or row.received) < trouble:
        state = BEHIND
    known_until = row.received if row.final else max(row.received, row.complete_at or row.received)
    own = [parts[each.job].replace(first_hand=not state) for each in rows]
    reply = Reply(row.host, _on_its_clock(row, known_until), parts=own)
    return NodeResult(row.host, reply, Clock(row.clock_ahead, row.clock_uncertainty), state, reason)


def _on_its_clock(row: _Row, moment: datetime) -> str:
    return (moment + timedelta(seconds=row.clock_ahead)).isoformat(timespec="microseconds")


def _rows(database: Database, condition: str, values: Any) -> list[_Row]:
    return [_Row(*row) for row in database.execute(_PARTS + condition, values, binary=True)]
