"""A log that holds rankwatch's own answer, which quotes errors and steps."""

import pytest

from rankwatch.cli.run.job import _verdict
from rankwatch.sources.logs.own_answers import without_own_answers
from support.logs import SAMPLES, explain, sample

NAMES = sorted(file.stem for file in SAMPLES.glob("*.log") if file.stem != "healthy")
BANNER = f"\n{' rankwatch '.center(80, '-')}\n"
LATER = {
    "a traceback": (
        "Traceback (most recent call last):\n"
        '  File "/work/resume.py", line 7, in <module>\n'
        "    load()\n"
        "KeyError: 'later'\n"
    ),
    "steps": "step 41 loss 0.52\nstep 42 loss 0.51\n",
    "a rank's line": "[rank1]: loading the checkpoint\n",
    "Slurm's line": "srun: error: node-a: task 2: Exited with exit code 3\n",
    "torchrun's line": "W0305 03:04:09.407000 4200 api.py:897] Sending process 4243 SIGTERM\n",
}


@pytest.fixture(params=["en", "zh_CN"])
def printed(request, monkeypatch):
    """What `run` prints for a report."""

    def printed(report):
        with monkeypatch.context() as patch:
            patch.setenv("RANKWATCH_LANG", request.param)
            text = f"{_verdict(report)}\n"
        assert text.startswith(BANNER)
        assert ("Root cause" in text) == (request.param == "en")
        return text

    return printed


def verdict(report):
    root = report.root_cause
    return root.cause, root.confidence, root.pid, root.rank, root.summary


@pytest.mark.parametrize("name", NAMES)
def test_answer_changes_no_verdict(tmp_path, printed, name):
    report = explain(tmp_path, sample(name))
    assert verdict(explain(tmp_path, sample(name) + printed(report))) == verdict(report)


@pytest.mark.parametrize("name", NAMES)
def test_lines_after_an_answer_are_kept(tmp_path, printed, name):
    answer = printed(explain(tmp_path, sample(name)))
    for later in LATER.values():
        assert without_own_answers(answer + later).endswith(f"\n{later}")


def test_answer_is_removed(tmp_path, printed):
    answer = printed(explain(tmp_path, sample("python")))
    steps = LATER["steps"]
    assert without_own_answers((steps + answer) * 2) == (steps + BANNER) * 2


def test_failure_after_an_answer_is_found(tmp_path, printed):
    answer = printed(explain(tmp_path, sample("torchrun-blames-bystander")))
    later = LATER["a traceback"]
    assert verdict(explain(tmp_path, answer + later)) == verdict(explain(tmp_path, later))


def test_banner_without_an_answer_removes_nothing():
    text = BANNER + "".join(LATER.values())
    assert without_own_answers(text) == text
