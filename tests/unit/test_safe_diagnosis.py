"""What is answered and stored when diagnosis raises, or gives a report that cannot be stored."""

import asyncio

import pytest

from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.diagnosis import diagnose
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.listings import job_row, rank_rows
from rankwatch.model.report import Report
from rankwatch.query import safe_diagnosis
from rankwatch.render.answer import render_answer
from rankwatch.store import Store
from support import replays


def raises(job):
    raise KeyError("a bug")


def overflows(job):
    return diagnose(job).replace(schema=1 << 64)


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(safe_diagnosis.failures, "count", 0)
    name = next(name for name in replays.names() if name.startswith("segfault"))
    return replays.bundle(name).evidence


def save_twice(folder, job):
    async def save():
        writer = StoreWriter(Store(folder, create=True))
        for _ in range(2):
            writer.save(job)
            await writer.flush()
        return writer

    return asyncio.run(save())


@pytest.mark.parametrize("bug", [raises, overflows])
def test_evidence_is_stored_with_an_unknown_cause_and_counted_once(tmp_path, monkeypatch, job, bug):
    monkeypatch.setattr(safe_diagnosis, "diagnose", bug)
    job.id = bug.__name__
    assert save_twice(tmp_path, job).dropped_jobs == 0
    store = Store(tmp_path, create=False)
    assert store.job(job.id, None).report.root_cause.cause == "unknown"
    assert diagnose(JobEvidence.from_dict(store.evidence(job.id))).root_cause.cause == "segfault"
    assert safe_diagnosis.failures.count == 1


def test_job_whose_evidence_cannot_be_stored_counts_as_dropped(tmp_path, job):
    assert save_twice(tmp_path, job.replace(id="large", written_at=1 << 64)).dropped_jobs > 0


def test_any_recorded_job_can_be_answered_without_diagnosis():
    for name in replays.names():
        report = safe_diagnosis.undiagnosed_report(replays.bundle(name).evidence)
        assert Report.from_dict(report.to_dict()) == report
        assert {row.cause for row in rank_rows(report)} <= {"running", "unknown"}
        assert job_row(report).state != "completed"
        assert (report.retry_can_help, report.avoid_node) == (None, None)
        answer = " ".join(render_answer(report).split())
        assert "diagnosis" in answer or report.job.state == "running", name
