"""Answers `bundle`, from memory or from the store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankwatch.daemon.recovery import abandoned_job
from rankwatch.daemon.sharing import make_bundle
from rankwatch.model.bundle import Bundle
from rankwatch.model.errors import NotFound, Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.record import Malformed
from rankwatch.model.report import Report
from rankwatch.store import Store

if TYPE_CHECKING:
    from rankwatch.daemon.engine import Engine

STORE_DEADLINE = 5.0


async def bundle_for(engine: Engine, answer: Report) -> Bundle:
    """`answer` is what `why` gave the caller, which shows that the job is theirs to see."""
    for job in engine.archive.with_unsaved(engine.tracker.jobs.values()):
        if job.id == answer.job.id:
            return make_bundle(job, answer.subject)
    return await engine.archive.consult(lambda store: from_store(store, answer), STORE_DEADLINE)


def from_store(store: Store | None, answer: Report) -> Bundle:
    stored = store.evidence(answer.job.id) if store else None
    if not store or stored is None:
        raise NotFound(f"the evidence of job {answer.job.id} is no longer kept")
    try:
        job = JobEvidence.from_dict(stored)
    except Malformed as error:
        raise Unreachable(f"job {answer.job.id} in {store.path} cannot be read: {error}") from None
    if not job.ended:
        job = abandoned_job(store, job.id) or job
    return make_bundle(job, answer.subject)
