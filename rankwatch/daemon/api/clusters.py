"""Serves the shipper and the Kubernetes agent: saved jobs go out, and facts about pods come in."""

import asyncio
import contextlib
import time
from functools import partial

from rankwatch.daemon.api.callers import Turn
from rankwatch.daemon.api.why import STORE_DEADLINE
from rankwatch.daemon.engine import Engine
from rankwatch.model.errors import BadRequest, NotFound
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.fleet import ChangePage
from rankwatch.model.job_events import PodDescribed
from rankwatch.model.lookup import Caller
from rankwatch.model.masking import mask_text
from rankwatch.model.requests import DescribePod, FollowJobs
from rankwatch.store import Store

_MESSAGE = 300


async def next_changes(
    engine: Engine, caller: Caller, request: FollowJobs, turn: Turn
) -> ChangePage:
    """Return the jobs saved after the cursor, and wait for one as long as the request allows."""
    from rankwatch.query.changes import changes_after  # late, since most nodes ship nothing

    def read(after: str | None, store: Store | None) -> ChangePage:
        assert store
        return changes_after(store, caller, after)

    deadline, after = time.monotonic() + request.wait, request.after
    while True:
        written = engine.writer.written
        async with turn():
            page = await engine.writer.ask_store(partial(read, after), STORE_DEADLINE)
        if page.changes or page.unfinished is None or (left := deadline - time.monotonic()) <= 0:
            return page
        after = page.cursor
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(written.wait(), left)


async def describe_pod(engine: Engine, caller: Caller, request: DescribePod) -> None:
    """Add to a job what Kubernetes says of its pod, which can be long after its end."""
    if caller.only is not None:
        raise BadRequest("only root and the daemon's own pod may describe a pod")

    def in_memory() -> JobEvidence | None:
        return engine.tracker.jobs.get(request.job) or engine.writer.unsaved.get(request.job)

    def read(store: Store | None) -> JobEvidence | None:
        plain = store and store.evidence(request.job)
        return JobEvidence.from_dict(plain) if plain else None

    stored = None if in_memory() else await engine.writer.ask_store(read, STORE_DEADLINE)
    job = in_memory() or stored
    if not job or not job.pod or job.pod.uid != request.pod.uid:
        raise NotFound("that pod has no such job")
    ending = request.ending
    ending = ending and ending.replace(message=mask_text(ending.message)[:_MESSAGE])
    engine.apply([PodDescribed(job, request.pod, request.workload, ending)])
