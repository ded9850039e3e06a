"""A log is answered from a record only if the two agree."""

from datetime import datetime, timezone

import pytest

from rankwatch.diagnosis.logs import answer_from_record, report_from_log
from rankwatch.model.process import SECOND
from rankwatch.model.report import Exit, PythonException
from rankwatch.model.text import timestamp
from support.logs import ELSEWHERE, explain, failure_in, sample

DEATH = datetime(2024, 3, 5, 3, 4, 5, tzinfo=timezone.utc).timestamp()
BLAMES_BYSTANDER = sample("torchrun-blames-bystander")


@pytest.fixture
def record(tmp_path):
    """Makes the record of a job whose rank 1 was killed, after which rank 0 exited."""
    template = explain(tmp_path, BLAMES_BYSTANDER)

    def make(job="a", at=DEATH, pid_shift=0, contained=False, launcher="torchrun", **victim):
        time = timestamp(int(at * SECOND))
        findings = [
            each.replace(
                pid=each.pid + pid_shift,
                ns_pid=each.pid + (0 if contained else pid_shift),
                time=time,
                attempt=0,
                confidence="observed",
            )
            for each in template.findings
        ]
        findings[0] = findings[0].replace(**{"cause": "killed_by_process", **victim})
        return template.replace(
            job=template.job.replace(id=job, started=time, launcher=launcher),
            subject=None,
            root_cause=findings[0],
            findings=findings,
        )

    return make


def answer(folder, text, *records, modified=None):
    failure = failure_in(folder, text)
    failure.log.modified = modified
    return answer_from_record(failure, report_from_log(failure, ELSEWHERE), list(records))


@pytest.mark.parametrize("hours", [0, 9, -3.5])
def test_record_that_fits_in_some_time_zone(tmp_path, record, hours):
    found = answer(tmp_path, BLAMES_BYSTANDER, record(at=DEATH - 3600 * hours))
    assert found.finding(found.subject).cause == "killed_by_process"


def test_log_that_names_only_the_bystander_gets_the_true_root(tmp_path, record):
    found = answer(tmp_path, BLAMES_BYSTANDER.partition("train.py FAILED")[0], record())
    assert found.finding(found.subject).pid == 4242


@pytest.mark.parametrize(
    "difference",
    [
        {"at": DEATH - 86400},
        {"at": DEATH - 600},
        {"host": "node-b"},
        {"rank": 3},
        {"exit": Exit(None, "SIGSEGV", None)},
        {"exit": None},
        {"pid_shift": 100},
    ],
    ids=str,
)
def test_record_that_differs_is_refused(tmp_path, record, difference):
    assert answer(tmp_path, BLAMES_BYSTANDER, record(**difference)) is None


def test_container_has_its_own_pids_and_name_so_time_decides(tmp_path, record):
    inside = {"contained": True, "host": "the-node"}
    runs = [
        record(job, DEATH + delay, pid_shift=shift, **inside)
        for job, delay, shift in (("earlier", -3600, 100), ("this", 0, 200), ("later", 500, 300))
    ]
    assert answer(tmp_path, BLAMES_BYSTANDER, *runs).job.id == "this"
    assert answer(tmp_path, sample("shell"), runs[1]) is None


def test_death_after_the_file_was_written_is_another(tmp_path, record):
    assert answer(tmp_path, sample("shell"), record(), modified=DEATH + 5000)
    assert answer(tmp_path, sample("shell"), record(), modified=DEATH - 5000) is None


def test_log_without_pids_needs_one_job_at_that_time(tmp_path, record):
    text, job = sample("spawn"), record(launcher=None)
    assert answer(tmp_path, text, job, record("b", DEATH - 900, launcher=None), modified=DEATH + 1)
    assert answer(tmp_path, text, job, record("b", launcher=None), modified=DEATH + 1) is None
    assert answer(tmp_path, text, job, modified=DEATH + 900) is None
    assert answer(tmp_path, text, job) is None
    assert answer(tmp_path, text.replace("train.py", "eval.py"), job, modified=DEATH + 1) is None
    assert answer(tmp_path, text, record(), modified=DEATH + 1) is None


def test_log_without_pids_has_to_show_the_records_exception(tmp_path, record):
    raised = record(launcher=None, exception=PythonException("KeyError", "'labels'"))
    assert answer(tmp_path, sample("spawn"), record(launcher=None), modified=DEATH + 1)
    assert answer(tmp_path, sample("spawn"), raised, modified=DEATH + 1) is None


def test_log_adds_the_exception_to_a_record_that_has_only_a_status(tmp_path, record):
    job = record(cause="exit_status", exit=Exit(1, None, None))
    root = answer(tmp_path, sample("torchrun-2.2-raise"), job).root_cause
    assert (root.cause, root.confidence, root.pid) == ("cuda_oom", "inferred", 4242)
    assert root.exception.type == "torch.cuda.OutOfMemoryError"
