"""Whether a retry can help, and whether to avoid the node."""

import pytest

from rankwatch.diagnosis import with_retry_advice
from rankwatch.model.gpus import Gpu, GpuError, GpuProcess
from rankwatch.model.report import Holder, PythonException, Recurrence, Report, Stall
from rankwatch.model.stalls import Link
from rankwatch.model.xids import meaning_of
from support.logs import explain, sample

AGAIN = Recurrence(3, [60, 61, 62], "This command has died this way 3 times.")


def answers(report):
    assert report.retry_reason and report.avoid_node_reason
    return report.retry_can_help, report.avoid_node


@pytest.fixture
def report(tmp_path):
    return explain(tmp_path, sample("torchrun-1.8"))


def judged(report, cause, **changes):
    root = report.root_cause.replace(cause=cause, **changes)
    return answers(with_retry_advice(report.replace(root_cause=root, findings=[root])))


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("slurm-preempted", (True, False)),
        ("slurm-time-limit", (None, False)),
        ("slurm-oom", (None, False)),
        ("torchrun-hangup", (True, False)),
        ("torchrun-record", (False, None)),
        ("torchrun-peer-on-another-node", (None, None)),
        ("torchrun-with-a-strangers-oom-kill", (None, None)),
        ("nccl-timeout", (None, None)),
    ],
)
def test_reports_from_logs(tmp_path, log, expected):
    assert answers(explain(tmp_path, sample(log))) == expected


@pytest.mark.parametrize(
    ("own", "strangers", "pattern", "recurrence", "expected"),
    [
        (95, 2, "spike", None, (None, False)),
        (95, 2, "spike", AGAIN, (False, False)),
        (30, 65, "neighbour", None, (True, None)),
        (30, 65, "neighbour", AGAIN, (True, None)),
        (65, 30, "leak", None, (None, None)),
        (20, 0, None, None, (None, None)),
    ],
)
def test_oom_kill_by_who_held_the_memory(report, own, strangers, pattern, recurrence, expected):
    holders = [Holder("rank", "rank 0", own), Holder("process", "java", strangers)]
    memory = report.root_cause.memory.replace(limit=100, holders=holders, pattern=pattern)
    assert judged(report, "oom_host", memory=memory, recurrence=recurrence) == expected


@pytest.mark.parametrize(("rank", "expected"), [(None, (True, None)), (1, (None, False))])
def test_cuda_oom_by_who_held_the_gpu(report, rank, expected):
    gpus = [Gpu(0, total=100, others=[GpuProcess(7, 60, rank=rank)])]
    assert judged(report, "cuda_oom", gpus=gpus) == expected


@pytest.mark.parametrize(
    ("xids", "expected"),
    [
        ([79], (True, True)),
        ([48], (True, True)),
        ([119], (True, True)),
        ([31], (False, False)),
        ([63, 94, 13], (False, False)),  # it had survived the first two
        ([109], (True, None)),
    ],
)
def test_gpu_fault_by_the_error_that_ended_it(report, xids, expected):
    errors = [GpuError("", each, *meaning_of(each, True)[:3]) for each in xids]
    summary = f"Rank 0 had a fault on GPU 0: {errors[-1].meaning}."
    assert judged(report, "gpu_fault", gpus=[Gpu(0, errors=errors)], summary=summary) == expected


@pytest.mark.parametrize(
    ("kind", "message", "expected"),
    [
        ("NameError", "name 'x' is not defined", (False, False)),
        ("ValueError", "the batch is empty", (None, False)),
        ("OSError", "[Errno 5] Input/output error", (None, None)),
        ("RuntimeError", "Address already in use", (True, None)),
        ("RuntimeError", "CUDA error: unknown error", (None, None)),
        ("RuntimeError", "CUDA error: uncorrectable ECC error encountered", (True, True)),
    ],
)
def test_exceptions(report, kind, message, expected):
    assert judged(report, "python_exception", exception=PythonException(kind, message)) == expected


def test_lost_gpu_means_another_node_whatever_the_cause(report):
    assert judged(report, "exit_status", gpus=[Gpu(0, lost=True)]) == (None, True)


@pytest.mark.parametrize(
    ("cause", "up", "expected"),
    [
        ("hang_mismatch", True, (False, False)),
        ("hang_transport", True, (True, None)),
        ("hang_transport", False, (True, True)),
    ],
)
def test_stalls(report, cause, up, expected):
    stall = Stall("", cause=cause, links=[Link("ib0", "infiniband", up, "")])
    stalled = report.replace(root_cause=None, job=report.job.replace(stall=stall))
    assert answers(with_retry_advice(stalled)) == expected


def test_healthy_job_and_older_report_say_nothing(report):
    older = {key: each for key, each in report.to_dict().items() if "retry" not in key}
    del older["avoid_node"], older["avoid_node_reason"]
    for each in (Report.from_dict(older), with_retry_advice(report.replace(root_cause=None))):
        assert (each.retry_can_help, each.avoid_node, each.retry_reason) == (None, None, None)
