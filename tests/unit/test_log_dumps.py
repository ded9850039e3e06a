"""`why --log` on Flight Recorder dumps, alone and beside a log."""

import pytest

from support.dumps import DUMPS, NAME, copy, recorded, write
from support.large_jobs import torchruns_account, traceback
from support.logs import answer, explain_files

# The cause, the rank at fault if one is named, and words of the answer.
CASES = {
    "skip": (
        "hang_mismatch",
        1,
        "rank 1 in broadcast of size 1,024, but ranks 0, 2 in all_reduce of size 1,024 at "
        "nccl_scenarios.py:119",
    ),
    "sleeper": ("collective_timeout", 1, "Rank 1 did not reach all_reduce number 11 at nccl_"),
    "hung_kernel": ("hang_transport", None, "all_reduce number 11 at nccl_scenarios.py:34, so"),
    "crossed": (
        "collective_timeout",
        None,
        "in different process groups: rank 0 in all_reduce number 4",
    ),
    "pipeline": ("collective_timeout", None, "rank 0 in recv; rank 1 in recv at nccl_"),
    "batch": ("collective_timeout", None, "rank 0 in a batch of sends and receives at batch.py"),
}
ENDED = torchruns_account(0, 1, -6, size=2)


def timeout(number):
    return (
        "[rank0]:[E305 03:04:05.000000000 ProcessGroupNCCL.cpp:741] [PG GUID 0(default_pg) Rank 0] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType=ALLREDUCE"
        ", NumelIn=1024, NumelOut=1024, Timeout(ms)=6000) ran for 6024 milliseconds before timing "
        "out.\n"
    )


@pytest.mark.parametrize("scenario", CASES)
def test_dumps_alone(tmp_path, scenario):
    cause, rank, words = CASES[scenario]
    report = explain_files(copy(tmp_path, scenario))
    assert words in answer(report)
    assert report.root_cause.cause == cause
    assert rank in (None, report.root_cause.rank)


def test_dumps_name_the_rank_that_the_log_cannot(tmp_path):
    (log := tmp_path / "job.log").write_text(timeout(11) + ENDED)
    assert "did not reach" not in answer(explain_files(log))
    for path in copy(tmp_path, "sleeper").glob(f"{NAME}*"):
        path.rename(tmp_path / f"dump.x{path.name[-1]}")
    root = explain_files(tmp_path).root_cause
    assert (root.rank, root.summary[:31]) == (1, "Rank 1 did not reach all_reduce")


@pytest.mark.parametrize("text", [timeout(12), traceback("KeyError: 'lr'", prefix="[rank0]: ")])
def test_dumps_of_another_failure_are_left_out(tmp_path, text):
    (log := tmp_path / "job.log").write_text(text + ENDED)
    alone, beside = explain_files(log), explain_files(copy(tmp_path, "skip"))
    assert beside.root_cause.summary == alone.root_cause.summary
    assert "Ignored: 3 Flight Recorder dumps that are not from this failure." in answer(beside)


@pytest.mark.parametrize("later", [-3600, -10, 3600])
def test_dump_of_another_run_blames_nobody(tmp_path, later):
    write(copy(tmp_path, "sleeper"), 1, recorded("sleeper", 1), later, waited=20)
    text = answer(explain_files(tmp_path))
    assert text.startswith("Ranks timed out: rank 0 in all_reduce number 11")
    assert "There is no dump from rank 1." in text
    assert "Ignored: 1 Flight Recorder dump that is not from this failure." in text


def test_call_that_was_only_just_made_is_not_compared(tmp_path):
    write(copy(tmp_path, "hung_kernel"), 1, recorded("hung_kernel", 1), later=5, waited=1)
    assert explain_files(tmp_path).root_cause.cause == "collective_timeout"


def test_rank_that_is_past_the_call_is_not_absent(tmp_path):
    data = recorded("hung_kernel", 1)
    data["entries"] = [each | {"state": "completed"} for each in data["entries"]]
    write(copy(tmp_path, "hung_kernel"), 1, data)
    assert answer(explain_files(tmp_path)).startswith("Ranks timed out: rank 0 in all_reduce")


def test_file_name_in_a_dump_stays_text(tmp_path):
    data = recorded("sleeper", 0)
    data["entries"][-1]["frames"] = [{"name": "f", "filename": "\x1b[2Ja.py", "line": 1}]
    write(copy(tmp_path, "sleeper"), 0, data)
    summary = explain_files(tmp_path).root_cause.summary
    assert "a.py:1" in summary and "\x1b" not in summary


def test_dumps_with_no_timeout_or_of_no_use_say_so(host):
    cut = host.folder / "cut_0"
    cut.write_bytes((DUMPS / "skip" / f"{NAME}0").read_bytes()[:900])
    for path, words in (
        (cut, "cut_0 (it is truncated or damaged)"),
        (DUMPS / "torch-2.2", "this old PyTorch"),
        (copy(host.folder, "sleeper", waited=1), "No Flight Recorder dump has a call that timed"),
    ):
        asked = host.run("rankwatch", "why", "--log", path, check=False)
        assert asked.returncode == 1 and words in " ".join(asked.stderr.split())
