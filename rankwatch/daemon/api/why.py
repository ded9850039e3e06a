"""Answers queries from memory and the store, and holds back a `why` until its verdict is settled.

A launcher asks before it has stopped the other ranks, and its job is not final while it lives.
So neither can be waited for. What can is a quiet spell, which is longer for a weaker verdict.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankwatch.daemon.api.callers import Turn, process_meant
from rankwatch.daemon.engine import Engine
from rankwatch.model.bundle import Bundle
from rankwatch.model.causes import cause_info
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.lookup import Caller
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.report import Report
from rankwatch.model.requests import ListEvents, ListRanks, Why
from rankwatch.query.bundles import from_store, make_bundle
from rankwatch.query.reports import Queries, Query, Snapshot
from rankwatch.query.safe_diagnosis import report_on
from rankwatch.query.snapshot import snapshot
from rankwatch.sources import proc
from rankwatch.store import Store

if TYPE_CHECKING:
    from rankwatch.daemon.engine import Engine

STORE_DEADLINE = 5.0
# When memory already has the answer, the store could only add to it; a write waits for the disk.
SHORT_STORE_DEADLINE = 0.25
BUSY_STORE_DEADLINE = 0.01
SAVING_DEADLINE = 2.0
# A history that was shown is saved, but someone who polls must not keep the disk busy.
FRESH_ENOUGH = 2 * SECOND

# Seconds after the latest exit in the job.
FOR_LATE_EVIDENCE = 0.25  # the kernel log, the memory's holders, the name of a symbol
FOR_A_STRONG_VERDICT = 1.0
FOR_A_WEAK_VERDICT = 3.0
FOR_A_PEER_THAT_IS_LEAVING = 10.0
# Not everything that is waited for wakes the engine.
_POLL_INTERVAL = 0.25


async def answer(engine: Engine, caller: Caller, query: Query) -> object:
    """Answer a query from the jobs in memory and those in the store."""
    writer = engine.writer
    await engine.settle()
    if isinstance(query, ListEvents):
        engine.announce_verdicts(only_ended=True)
    known = writer.with_unsaved(engine.tracker.jobs.values())
    concerned = [job for job in known if caller.may_see(job.owner) and _concerns(query, job)]
    for job in concerned:
        if not job.ended:
            _bring_up_to_date(engine, job, query)
    answered = [(job, snapshot(job, writer.report_on(job, afresh=True))) for job in concerned]
    await writer.save_answered(answered, SAVING_DEADLINE)
    recent = [current for _, current in answered]
    events = writer.feed.entries.copy() if isinstance(query, ListEvents) else ()

    def ask(store: Store | None) -> object:
        return Queries(caller, recent, store, events).answer(query)

    deadline = STORE_DEADLINE
    if isinstance(query, Why) and _memory_has_the_answer(query, caller, recent):
        deadline = BUSY_STORE_DEADLINE if writer.is_writing else SHORT_STORE_DEADLINE
    try:
        return await writer.ask_store(ask, deadline)
    except Unreachable as error:
        # What runs now is all in memory. Otherwise "none" could be a wrong answer.
        if not recent and not events and not isinstance(query, ListRanks):
            raise
        try:
            return ask(None)
        except NotFound:
            raise error from None


def _bring_up_to_date(engine: Engine, job: JobEvidence, query: Query) -> None:
    if isinstance(query, Why):
        engine.processes.read_recent_output(job)
        if _is_named(query) and abs(time.time_ns() - (job.saved_at or 0)) > FRESH_ENOUGH:
            engine.writer.save(job)
    if not job.tentative:
        engine.hangs.update_silence(job)


def _is_named(query: Why) -> bool:
    return query.pid is not None or query.job is not None


def _memory_has_the_answer(query: Why, caller: Caller, recent: list[Snapshot]) -> bool:
    """Whether the subject is in memory, and so newer than anything that is only in the store."""
    if query.pid is not None:
        entries = (entry for job in recent for entry in job.processes)
        return any(entry.is_seen_as(query.pid, caller.pid_namespace) for entry in entries)
    if query.job is not None:
        return any(job.report.job.id == query.job for job in recent)
    return False


def _concerns(query: Query, job: JobEvidence) -> bool:
    if isinstance(query, Why) and query.pid is not None:
        return any(
            query.pid in (key.pid, member.process.ns_pid) for key, member in job.members.items()
        )
    if isinstance(query, Why) and query.job is not None:
        return job.answers_to(query.job)
    return job.is_listed and not isinstance(query, ListEvents)


async def await_verdict(
    engine: Engine, caller: Caller, query: Why, turn: Turn = contextlib.nullcontext
) -> None:
    """Wait until the subject has ended and its verdict is unlikely to change."""
    if (query.pid is None) == (query.job is None):
        raise BadRequest("to wait, give either a pid or a job")
    deadline = time.monotonic() + query.wait
    process = await engine.background.call(process_meant, caller, query.pid or 0)
    key = process.key if process and caller.may_watch(process.uid) else None
    was_alive = key and proc.is_alive(key)
    await engine.settle()

    def find() -> tuple[JobEvidence, Member | None] | None:
        return _subject(engine, caller, query, key)

    def has_ended() -> bool:
        found = find()
        return _has_ended(*found) if found else not (key and proc.is_alive(key))

    while (left := deadline - time.monotonic()) > 0:
        if not has_ended():
            await _until(engine, has_ended, min(left, _POLL_INTERVAL))
            continue
        await engine.settle()
        if not (found := find()):
            break
        async with turn():
            engine.processes.read_recent_output(found[0])
            unsettled = _seconds_unsettled(*found)
        if unsettled <= 0:
            break
        await asyncio.sleep(min(unsettled, left, _POLL_INTERVAL))
    # The store may know of an earlier process with that pid, which is not what was asked.
    if was_alive and not find():
        raise NotFound(
            f"no watched job has pid {query.pid}; its launcher can register() it as a rank"
        )


async def _until(engine: Engine, condition: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(engine.until(condition), seconds)


def _subject(
    engine: Engine, caller: Caller, query: Why, key: ProcessKey | None
) -> tuple[JobEvidence, Member | None] | None:
    """Return the job and the process asked about. With no process, it is the whole job."""
    known = engine.writer.with_unsaved(engine.tracker.jobs.values())
    jobs = [job for job in known if caller.may_see(job.owner)]
    if query.job is not None:
        named = [job for job in jobs if query.job in job.names][-1:]
        named = named or [job for job in jobs if job.id.startswith(query.job)]
        return (named[0], None) if len(named) == 1 else None
    matches = [
        (job, member)
        for job in jobs
        for member in job.members.values()
        if (member.key == key if key else job.is_seen_as(member, query.pid, caller.pid_namespace))
    ]
    if not matches:
        return None
    job, member = max(matches, key=lambda match: (match[1].key.start, match[0].started))
    # Nobody can wait for their own end.
    return job, None if member.key.pid == caller.pid else member


def _has_ended(job: JobEvidence, member: Member | None) -> bool:
    if member:
        return not member.alive
    return job.ranks_are_dead or any(rank.exit and rank.exit.status for rank in job.current_ranks)


def _seconds_unsettled(job: JobEvidence, member: Member | None) -> float:
    if member and member.exit and member.exit.status == 0:
        return 0
    dead = [other for other in job.members.values() if other.exit and other.exit.status != 0]
    last_exit = max((failed.exit.time or 0 for failed in dead if failed.exit), default=0)
    return _quiet_needed(job, dead) - (time.monotonic_ns() - last_exit) / SECOND


def _quiet_needed(job: JobEvidence, dead: list[Member]) -> float:
    if job.ranks_are_dead:
        return FOR_LATE_EVIDENCE
    root = report_on(job).root_cause
    if root and root.confidence == "observed" and not cause_info(root.cause).may_hide_another:
        return FOR_LATE_EVIDENCE if cause_info(root.cause).is_sudden else FOR_A_STRONG_VERDICT
    # It has closed its connections, and may yet print the exception that began it all.
    leaving = (job.members.get(peer) for member in dead for peer in member.disconnected_by)
    if any(peer and peer.alive and peer.role == "rank" for peer in leaving):
        return FOR_A_PEER_THAT_IS_LEAVING
    return FOR_A_WEAK_VERDICT


async def bundle_for(engine: Engine, answer: Report) -> Bundle:
    """Return the bundle of a job. The caller got `answer` from `why`, and so may see the job."""
    for job in engine.writer.with_unsaved(engine.tracker.jobs.values()):
        if job.id == answer.job.id:
            return make_bundle(job, answer.subject)
    return await engine.writer.ask_store(lambda store: from_store(store, answer), STORE_DEADLINE)
