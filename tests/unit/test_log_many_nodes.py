"""One root cause for many nodes: in a shared log, or in several files."""

import itertools
import os

import pytest

from support.large_jobs import nodes_output, shared_log, timeout, torchruns_account, traceback
from support.logs import SAVED, answer, explain_files, sample

RANKS, CULPRIT, ERROR = 2048, 1301, "ValueError: bad batch"
# How the culprit ends, and its cause.
ENDINGS = [((ERROR,), "python_exception"), ((None, -9), "unknown"), ((None, 1), "exit_status")]


def save(path, text, age=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    os.utime(path, (SAVED - age, SAVED - age))
    return path


def outline(report):
    return report.root_cause.rank, report.root_cause.host, report.root_cause.cause


@pytest.mark.parametrize(("ending", "cause"), ENDINGS)
@pytest.mark.parametrize("options", [{}, {"accounts_last": True}, {"same_pids": True}], ids=str)
def test_shared_log(tmp_path, ending, cause, options):
    log = save(tmp_path / "job.log", shared_log(RANKS, CULPRIT, *ending, **options))
    report = explain_files(log)
    assert outline(report) == (CULPRIT, "gpu0162", cause)
    assert "of repeated lines that differ only in numbers" in answer(report)


@pytest.mark.parametrize("options", [{}, {"same_pids": True}], ids=str)
@pytest.mark.parametrize("culprit", [3, 11])
def test_two_nodes_are_read_whole(tmp_path, culprit, options):
    report = explain_files(save(tmp_path / "job.log", shared_log(16, culprit, ERROR, **options)))
    assert outline(report) == (culprit, f"gpu{culprit // 8:04}", "python_exception")
    assert "Not read" not in answer(report)


def test_timeouts_of_every_rank_are_compared(tmp_path):
    accounts = "".join(torchruns_account(node, 0, -6) for node in range(RANKS // 8))
    odd = "".join(timeout(rank, size=1 if rank == CULPRIT else 9) for rank in range(RANKS))
    root = explain_files(save(tmp_path / "odd.log", odd + accounts)).root_cause
    assert (root.rank, root.cause) == (CULPRIT, "hang_mismatch")
    rest = "".join(timeout(rank) for rank in range(RANKS) if rank != CULPRIT)
    text = f"using world size: {RANKS}\nstep 1 loss 9\n{rest}{accounts}"
    assert "Rank 1301 did not reach" in answer(explain_files(save(tmp_path / "late.log", text)))


def test_last_of_two_large_failures(tmp_path):
    steps = "step 1 loss 9.1\nstep 2 loss 8.7\n"
    text = shared_log(1024, 5, "KeyError: 'a'") + steps + shared_log(1024, 700, ERROR)
    assert explain_files(save(tmp_path / "job.log", text)).root_cause.rank == 700


def test_error_that_few_ranks_have_comes_before_one_that_many_have(tmp_path):
    text = "".join(traceback("OSError: no file", prefix=f"[rank{n}]: ") for n in range(1, 16))
    text += traceback(ERROR, prefix="[rank0]: ")
    assert explain_files(save(tmp_path / "job.log", text)).root_cause.rank == 0


@pytest.mark.parametrize(("ending", "cause"), ENDINGS)
@pytest.mark.parametrize("ranks", [32, RANKS])
def test_folder_with_a_file_for_each_node(tmp_path, ranks, ending, cause):
    for node, parts in enumerate(nodes_output(ranks, 21, *ending, same_pids=True)):
        save(tmp_path / f"node{node}.log", "step 1 loss 9\nstep 2 loss 8\n" + "".join(parts))
    report = explain_files(tmp_path)
    assert outline(report) == (21, "gpu0002", cause)
    assert any("node2.log" in each for each in report.root_cause.basis)


def test_answer_says_that_there_were_too_many_errors(tmp_path):
    names = ("".join(letters) for letters in itertools.product("ghijklmnopq", repeat=3))
    text = "".join(traceback(f"KeyError: '{name}'", prefix="[rank0]: ") for name in names)
    assert "the errors in the middle, since there are over a thousand" in answer(
        explain_files(save(tmp_path / "job.log", text))
    )


def test_pods_names_before_each_line_are_no_news(tmp_path):
    names = ("".join(letters) for letters in itertools.product("ghijklmnopq", repeat=3))
    pods = zip(names, nodes_output(RANKS, CULPRIT, ERROR), strict=False)
    lines = (f"train-{pod} {line}" for pod, parts in pods for line in "".join(parts).split("\n"))
    report = explain_files(save(tmp_path / "job.log", "\n".join(lines)))
    assert outline(report) == (CULPRIT, "gpu0162", "python_exception")


def test_timeouts_in_several_files(tmp_path):
    files = [save(tmp_path / f"{n}.err", timeout(n, size=1 if n == 1 else 9)) for n in range(3)]
    assert outline(explain_files(*files)) == (1, None, "hang_mismatch")


def test_slurms_line_in_another_file(tmp_path):
    launcher, slurm = sample("slurm-oom-under-torchrun").splitlines(keepends=True)
    files = save(tmp_path / "a.out", launcher), save(tmp_path / "a.err", slurm)
    assert explain_files(*files).root_cause.cause == "oom_cgroup"


@pytest.mark.parametrize(
    ("older", "newer", "age"),
    [
        ("a.log", "b.log", 86400),
        ("slurm-7.out", "slurm-8.out", 60),
        ("attempt_0/0/stderr.log", "attempt_1/0/stderr.log", 0),
    ],
)
def test_files_of_an_earlier_run_are_left_out(tmp_path, older, newer, age):
    save(tmp_path / older, sample("shell"), age)
    save(tmp_path / newer, traceback(ERROR))
    report = explain_files(tmp_path)
    assert report.root_cause.exception.type == "ValueError"
    assert "Ignored logs of other runs" in answer(report)


def test_answer_says_which_files_were_not_read(tmp_path):
    save(tmp_path / "job.log", traceback(ERROR))
    save(tmp_path / "train.py", 'print("x")\nKilled\n')
    save(tmp_path / "core.out", bytes(range(256)) * 40)
    os.mkfifo(tmp_path / "pipe.log")
    text = answer(explain_files(tmp_path))
    assert "raised ValueError" in text
    assert "pipe.log and 1 more file (not named like a log)" in text
    assert "core.out (it is a binary file)" in text


def test_answer_says_what_was_skipped_of_a_long_log(tmp_path):
    text = "step 40 loss 2.31\n" * 600_000 + sample("shell")
    assert "MiB far from the last failure" in answer(explain_files(save(tmp_path / "a.log", text)))


def test_only_file_without_a_timeout_is_the_lead(tmp_path):
    for rank in range(3):
        save(tmp_path / f"rank{rank}.log", timeout(rank))
    save(tmp_path / "rank3.log", "step 7 loss 2.1\nsaving checkpoint\n")
    told = answer(explain_files(tmp_path))
    assert 'the only file with no error. Its last line is "saving checkpoint"' in told


def test_torchruns_folder_gives_the_local_rank(tmp_path):
    save(tmp_path / "run/attempt_0/0/stderr.log", "loading\n")
    save(tmp_path / "run/attempt_0/2/stderr.log", traceback(ERROR))
    assert explain_files(tmp_path).root_cause.local_rank == 2
