"""The side of a node that is asked. It reads only what `rankwatch why` would there."""

import json
import os
import pwd
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from rankwatch.cli.hosts.exchange import MARK, QUESTION, READY, REPLY, TIME, encode, line
from rankwatch.cli.lookup import ask_stacks, ask_why, own_store
from rankwatch.cli.old_records import translatable
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.diagnosis.nodes import condense, could_be_one_job
from rankwatch.model.errors import NotFound, RankwatchError, Unreachable
from rankwatch.model.listings import JobRow
from rankwatch.model.nodes import NodeReport, Question, Reply
from rankwatch.model.report import Report
from rankwatch.model.requests import TakeStacks, Why
from rankwatch.model.text import seconds_between, timestamp
from rankwatch.sources import proc
from rankwatch.sources.addresses import own_addresses
from rankwatch.sources.node import host_name

_RECENT_JOBS = 20
_JOBS_SEARCHED = 1000
_RUNS_OF_A_HOST = 4
_PODS_OF_A_HOST = 32
# A rank that has entered a collective this recently holds nobody up.
_MOVING = 1.0
_WATCHED_FOR = 0.4
_TICKS_OF_WORK = 2
_STACKS_DEADLINE = 5.0


def reply_to_the_asker() -> None:
    def send(kind: bytes, content: bytes = b"") -> None:
        sys.stdout.buffer.write(line(kind, content))
        sys.stdout.buffer.flush()

    send(READY)
    for text in sys.stdin.buffer:
        kind, _, content = text.removeprefix(MARK).partition(b" ")
        if kind == TIME:
            send(TIME, b"%d" % time.time_ns())
        elif kind == QUESTION:
            send(REPLY, encode(reply_to(Question.from_dict(json.loads(content)))))
            return


def reply_to(question: Question) -> Reply:
    reply = Reply(host_name(), "")
    with suppress(KeyError):
        reply.user = pwd.getpwuid(os.geteuid()).pw_name
    try:
        reports = _parts_like(question, reply.host) if question.like else _answers(question)
        if question.translatable:
            reports = list(map(translatable, reports))
        reply.parts = [_part(report, reply.host) for report in reports]
    except RankwatchError as error:
        reply.error, reply.message = error.code, str(error)
    reply.time = timestamp(time.time_ns())
    return reply


def _answers(question: Question) -> list[Report]:
    if question.pid is not None or question.job is not None:
        return [ask_why(Why(question.pid, question.job))]
    reports = []
    with suppress(NotFound):
        reports.append(ask_why(Why(None, None)))
    # That is all that a node sees at first of a stall on another.
    for row, report in _jobs(_RECENT_JOBS):
        if row.waiting and not row.waiting.ranks and not row.final and row.state == "running":
            reports.append(report())
    return reports


def _parts_like(question: Question, host: str) -> list[Report]:
    """Returns each host's runs that began closest to the job. Clocks are left to the asker."""
    like = question.like
    assert like and like.started
    rows = [job for job in _jobs(_JOBS_SEARCHED) if could_be_one_job(job[0], like)]
    rows.sort(key=lambda each: abs(seconds_between(like.started or "", each[0].started or "")))
    others = set(question.heard) - {host}
    runs: dict[str, list[Report]] = {}
    for _, fetch in rows:
        with suppress(NotFound):
            report = fetch()
            runs.setdefault(_host_of(report, host), []).append(report)
    return [
        report
        for ran, found in runs.items()
        if ran not in others
        for report in found[: _PODS_OF_A_HOST if like.pod else _RUNS_OF_A_HOST]
    ]


def _jobs(limit: int) -> list[tuple[JobRow, Callable[[], Report]]]:
    """Those of the daemon and of the caller's own store, each with the way to its report."""
    rows: dict[str, JobRow] = {}
    with suppress(NoDaemon):
        rows = {row.id: row for row in NodeClient().jobs(limit)}
    with suppress(Unreachable):
        rows = {row.id: row for row in own_store(NoDaemon()).jobs(limit)} | rows

    def fetcher(job: str) -> Callable[[], Report]:
        return lambda: ask_why(Why(None, job))

    return [(row, fetcher(row.id)) for row in rows.values()]


def _host_of(report: Report, otherwise: str) -> str:
    return next((finding.host for finding in report.findings if finding.host), otherwise)


def _part(report: Report, host: str) -> NodeReport:
    ran_on = _host_of(report, host)
    ranks = {finding.rank for finding in report.findings if finding.role == "rank"}
    spans_nodes = ran_on == host and len(ranks) < (report.job.world_size or 0)
    busy = _examine_quiet_ranks(report) if spans_nodes else []
    part = condense(report, ran_on, busy)
    part.first_hand = ran_on == host
    if spans_nodes and 0 in ranks and report.job.rendezvous:
        part.addresses = own_addresses()
    return part


def _examine_quiet_ranks(report: Report) -> list[tuple[int, bool]]:
    """Returns which quiet ranks use a CPU, and adds their stacks: other nodes may wait for them."""
    now = timestamp(time.time_ns())
    alive = {
        finding.pid: finding
        for finding in report.findings
        if finding.role == "rank" and finding.pid
        if not finding.exit
    }
    if report.job.stall or report.job.waiting or report.root_cause or not alive:
        return []
    lasts = [finding.collective.time for finding in alive.values() if finding.collective]
    if lasts and seconds_between(max(lasts), now) < _MOVING:
        return []
    before = {pid: _ticks(pid) for pid in alive}
    time.sleep(_WATCHED_FOR)
    after = {pid: _ticks(pid) for pid in alive}
    with suppress(RankwatchError):
        for job in ask_stacks(TakeStacks(None, report.job.id), _STACKS_DEADLINE):
            for group in job.groups:
                for pid in alive.keys() & group.pids:
                    alive[pid].stack, alive[pid].phase = group.stack, group.phase
    return [
        (pid, later - earlier >= _TICKS_OF_WORK)
        for pid in alive
        if (earlier := before[pid]) is not None and (later := after[pid]) is not None
    ]


def _ticks(pid: int) -> int | None:
    """Returns the main thread's CPU time. NCCL's own threads spin while it sleeps."""
    fields = (proc.read_file(f"/proc/{pid}/task/{pid}/stat") or b"").rpartition(b") ")[2].split()
    return int(fields[11]) + int(fields[12]) if len(fields) > 12 else None
