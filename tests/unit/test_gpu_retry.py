"""What a program is told to do about a GPU's error agrees with what the user is told."""

import pytest

from rankwatch.diagnosis import diagnose
from rankwatch.model.gpu_evidence import GpuIncident
from rankwatch.model.xids import MEANINGS
from support.endings import FAILURE, RANK, job_that_raised

PCI = "0000:3b:00"
FATAL = [xid for xid, meaning in MEANINGS.items() if meaning.action]


def report_after(*xids):
    """None stands for a rise in NVML's count of uncorrectable errors."""
    job = job_that_raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    job.members[RANK].gpu_incidents = [GpuIncident(FAILURE - 1, PCI, xid) for xid in xids]
    return diagnose(job)


@pytest.mark.parametrize("xid", FATAL)
def test_node_is_avoided_only_if_the_advice_is_to_leave_it(xid):
    report = report_after(xid)
    assert report.root_cause.reason == f"gpu.xid_{xid}"
    leave = "on another node" in report.root_cause.advice[0]
    assert report.avoid_node in ((None,) if MEANINGS[xid].blame == "unclear" else (leave,))


@pytest.mark.parametrize(
    ("xids", "reason", "avoid"),
    [
        ([94], "gpu.xid_94", False),
        ([None, 94], "gpu.xid_94", False),
        ([94, 95], "gpu.xid_95", True),
        ([None, 31], "gpu.ecc_count", True),
        ([], "gpu.ecc", True),
    ],
)
def test_contained_memory_error_needs_only_a_retry(xids, reason, avoid):
    report = report_after(*xids)
    assert (report.root_cause.reason, report.retry_can_help) == (reason, True)
    assert report.avoid_node is avoid
