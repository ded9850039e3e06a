"""Ranks nodes and GPUs by the root causes that were their own fault. docs/fleet.md has the rule."""

from collections import defaultdict
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from math import sqrt

from rankwatch.fleet.database import Database
from rankwatch.fleet.reading import IS_SILENT
from rankwatch.model.fleet import FaultRow, GpuRow, NodeRow
from rankwatch.model.messages import with_source

# The short one finds a node that has just broken after a long good record.
WINDOWS = (timedelta(days=28), timedelta(days=1))
_ONE_INCIDENT = timedelta(minutes=1)
_NODES_OF_A_PROGRAMS_FAULT = 3
_BAD_RATE = 0.01
# One-sided 99.9%, since thousands of nodes are tested at once.
_STANDARD_DEVIATIONS = 3.1
_EVIDENCE = 5
_ORDER = ("bad", "suspect", "silent", "ok")


def rank_nodes(database: Database, host: str | None = None) -> list[NodeRow]:
    """Return the nodes that have faults or are silent, the worst first. With `host`, that one."""
    faults: defaultdict[str, list[FaultRow]] = defaultdict(list)
    for node, *values, trouble, hosts in database.execute(
        """SELECT host, job, owner, fault, coalesce(fault_summary, ''), gpu, trouble, hosts
        FROM rankwatch.faults WHERE coalesce(host = %s::text, true) ORDER BY trouble""",
        [host],
    ):
        fault = FaultRow(_text(trouble), *values)
        # Only the English is stored. A sentence without values is its own template.
        fault.summary = with_source(fault.summary, [fault.summary, {}])
        faults[node].append(fault.replace(follows_the_program=hosts >= _NODES_OF_A_PROGRAMS_FAULT))
    counts = ", ".join(
        ["(SELECT count(*) FROM rankwatch.parts WHERE host = nodes.host AND started > now() - %s)"]
        * len(WINDOWS)
    )
    nodes = database.execute(
        f"""SELECT host, seen, {IS_SILENT}, now(), {counts} FROM rankwatch.nodes
        WHERE coalesce(host = %s::text, host = ANY (%s) OR {IS_SILENT})""",
        [*WINDOWS, host, list(faults)],
    )
    rows = [
        judge(node, faults[node], jobs, now, is_silent).replace(last_report=_text(seen))
        for node, seen, is_silent, now, *jobs in nodes
    ]
    rows = [row for row in rows if host or row.state != "ok"]
    return sorted(rows, key=lambda row: (_ORDER.index(row.state), -row.score, row.host))


def judge(
    host: str, faults: list[FaultRow], jobs: list[int], now: datetime, is_silent: bool
) -> NodeRow:
    """`faults` are in order of time, and `jobs` has the count for each of WINDOWS."""
    own = [fault for fault in faults if not fault.follows_the_program]
    score, is_bad = 0.0, False
    for window, count in zip(WINDOWS, jobs, strict=True):
        recent = [fault for fault in own if datetime.fromisoformat(fault.time) > now - window]
        incidents = _incidents(recent)
        rate = _least_rate(incidents, max(count, incidents))
        score = max(score, rate)
        is_bad |= rate >= _BAD_RATE and incidents > 1 and _users(recent) > 1
    state = "bad" if is_bad else "suspect" if own else "silent" if is_silent else "ok"
    of_gpus = {gpu: [each for each in own if each.gpu == gpu] for gpu in {each.gpu for each in own}}
    gpus = [GpuRow(gpu, _incidents(its), _users(its)) for gpu, its in of_gpus.items() if gpu]
    gpus.sort(key=lambda gpu: (-gpu.faults, gpu.id))
    evidence = (own or faults)[: -_EVIDENCE - 1 : -1]
    return NodeRow(host, state, _incidents(own), _users(own), jobs[0], score, None, gpus, evidence)


def _incidents(faults: list[FaultRow]) -> int:
    """One broken GPU or link can end several jobs at once."""
    times = [datetime.fromisoformat(fault.time) for fault in faults]
    gaps = (later - earlier for earlier, later in pairwise(times))
    return bool(times) + sum(gap > _ONE_INCIDENT for gap in gaps)


def _users(faults: list[FaultRow]) -> int:
    return len({fault.owner for fault in faults})


def _least_rate(faults: int, jobs: int) -> float:
    """Return the lower end of Wilson's interval for the share of jobs that met a fault."""
    if not faults:
        return 0.0
    square = _STANDARD_DEVIATIONS**2
    spread = _STANDARD_DEVIATIONS * sqrt(faults * (jobs - faults) / jobs + square / 4)
    return round((faults + square / 2 - spread) / (jobs + square), 5)


def _text(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).isoformat(timespec="microseconds")
