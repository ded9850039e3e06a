"""Answers a query from what the engine holds and what the store holds."""

import time

from rankwatch.daemon.engine import Engine
from rankwatch.daemon.queries import Queries, Query, Snapshot
from rankwatch.daemon.snapshot import snapshot
from rankwatch.model.errors import NotFound, Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.lookup import Caller
from rankwatch.model.process import SECOND
from rankwatch.model.requests import ListEvents, ListRanks, Why
from rankwatch.store import Store

STORE_DEADLINE = 5.0
# When memory already has the answer, the store could only add to it; a write waits for the disk.
SHORT_STORE_DEADLINE = 0.25
BUSY_STORE_DEADLINE = 0.01
SECURING_DEADLINE = 2.0
# A history that was shown is saved, but someone who polls must not keep the disk busy.
FRESH_ENOUGH = 2 * SECOND


async def answer(engine: Engine, caller: Caller, query: Query) -> object:
    archive = engine.archive
    await engine.settle()
    if isinstance(query, ListEvents):
        engine.announce_verdicts(only_ended=True)
    known = archive.with_unsaved(engine.tracker.jobs.values())
    concerned = [job for job in known if caller.may_see(job.uid) and _concerns(query, job)]
    for job in concerned:
        if not job.ended:
            _bring_up_to_date(engine, job, query)
    answered = [(job, snapshot(job)) for job in concerned]
    await archive.secure(answered, SECURING_DEADLINE)
    recent = [current for _, current in answered]
    events = archive.feed.entries.copy() if isinstance(query, ListEvents) else ()

    def ask(store: Store | None) -> object:
        return Queries(caller, recent, store, events).answer(query)

    deadline = STORE_DEADLINE
    if isinstance(query, Why) and _memory_has_the_answer(query, caller, recent):
        deadline = BUSY_STORE_DEADLINE if archive.is_writing else SHORT_STORE_DEADLINE
    try:
        return await archive.consult(ask, deadline)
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
        engine.inspecting.glance_at(job)
        if _is_named(query) and abs(time.time_ns() - (job.saved_at or 0)) > FRESH_ENOUGH:
            engine.archive.save(job)
    if not job.tentative:
        engine.vigil.listen_to(job)


def _is_named(query: Why) -> bool:
    return query.pid is not None or query.job is not None


def _memory_has_the_answer(query: Why, caller: Caller, recent: list[Snapshot]) -> bool:
    """What is in memory is newer than anything that is only in the store."""
    if query.pid is not None:
        entries = (entry for job in recent for entry in job.processes)
        return any(entry.is_seen_as(query.pid, caller.pid_namespace) for entry in entries)
    if query.job is not None:
        return any(job.report.job.id == query.job for job in recent)
    return False


def _concerns(query: Query, job: JobEvidence) -> bool:
    if isinstance(query, Why) and query.pid is not None:
        return any(query.pid in (key.pid, each.process.ns_pid) for key, each in job.members.items())
    if isinstance(query, Why) and query.job is not None:
        return job.id.startswith(query.job)
    return job.is_listed and not isinstance(query, ListEvents)
