"""How much work the saving of a burst of jobs takes, and what each of them then knows."""

import asyncio
from unittest import mock

import pytest

from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.model.job_events import EarlierDeathsFound
from rankwatch.query import safe_diagnosis
from rankwatch.store import Store
from support import replays

NAME = "segfault.libbpf.catalogue-cause-segfault-segfault"


@pytest.mark.parametrize("asked_first", [False, True])
def test_runs_of_a_burst_count_those_before_them_and_are_diagnosed_once(tmp_path, asked_first):
    evidence = replays.bundle(NAME).evidence
    jobs = [evidence.replace(id=f"run{number}", earlier_deaths=[]) for number in range(41)]
    writer = StoreWriter(Store(tmp_path, create=True))

    def apply(events):
        for event in events:
            if isinstance(event, EarlierDeathsFound):
                event.job.earlier_deaths = event.deaths
                writer.save(event.job)

    async def save(burst, asked=False):
        for job in burst:
            writer.save(job)
            writer.find_earlier_deaths(job)
            assert not asked or writer.report_on(job, afresh=True).root_cause.recurrence
        await writer.flush()

    async def play():
        await save(jobs[:3])
        await save(jobs[3:], asked_first)

    writer.apply = apply
    with mock.patch.object(safe_diagnosis, "diagnose", wraps=safe_diagnosis.diagnose) as diagnose:
        asyncio.run(play())
        assert all(writer.report_on(job).root_cause for job in jobs)
    assert (diagnose.call_count, writer.unsaved) == (41, {})
    store = Store(tmp_path, create=False)
    counts = [store.job(job.id, None).report.root_cause.recurrence.count for job in jobs[1:]]
    assert counts == list(range(2, 42))


def test_change_to_an_ended_job_gives_a_new_report():
    job, writer = replays.bundle(NAME).evidence, StoreWriter(None)
    assert writer.report_on(job).job.gpu_note != "new"
    job.gpu_note = "new"
    writer.save(job)
    assert writer.report_on(job).job.gpu_note == "new"
