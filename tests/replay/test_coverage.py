"""The replays hold every cause, every kind of hang and every tier."""

from unittest import mock

import pytest

from rankwatch.diagnosis.hangs import outcome
from rankwatch.model.causes import CAUSES
from rankwatch.model.tiers import TIERS
from support import replays

KINDS_OF_HANG = {
    "blocked", "straggler", "left", "mismatch", "transport", "rendezvous", "elsewhere", "uncounted",
}  # fmt: skip


@pytest.fixture(scope="module")
def replayed():
    """The reports, and the hangs that were found on the way."""
    with mock.patch.object(outcome, "Wording", wraps=outcome.Wording) as wording:
        reports = [replays.replay(name) for name in replays.names()]
    return reports, [call.args[0] for call in wording.call_args_list]


def test_every_cause(replayed):
    found = {finding.cause for report in replayed[0] for finding in report.findings}
    found |= {report.job.stall.cause for report in replayed[0] if report.job.stall}
    assert found == CAUSES.keys()


def test_every_kind_of_hang(replayed):
    assert {hang.kind for hang in replayed[1]} >= KINDS_OF_HANG


def test_many_failures_in_every_tier(replayed):
    tiers = [report.tier for report in replayed[0] if report.root_cause or report.job.stall]
    assert len(tiers) >= 250
    assert set(tiers) >= set(TIERS)


def test_every_reason_for_a_slowdown_that_needs_no_guest(replayed):
    found = {report.job.slow.reason for report in replayed[0] if report.job.slow}
    assert {reason.removeprefix("slow.") for reason in found} == {
        "data_loader", "cpu_shared", "threads", "storage", "garbage_collection", "work", "sleep",
        "gpu_throttled", "gpu_clock", "uneven", "whole_job",
    }  # fmt: skip
