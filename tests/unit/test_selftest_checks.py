"""What `rankwatch selftest` makes of wrong answers, on recorded jobs."""

import pytest

from rankwatch.cli.selftest.checks import BASIC, ON_GPU, Seen, judge
from rankwatch.render.colour import plain
from rankwatch.render.selftest import render_check
from support import replays

CHECKS = {check.name: check for check in BASIC + ON_GPU}
KILL = "killed_by_process.libbpf.catalogue-cause-killed_by_process-9"
UNSEEN_KILL = "unknown.procfs.catalogue_in_tiers-cause-killed_by_process-9-procfs"
RAISED = "python_exception.procfs.catalogue_in_tiers-cause-python_exception-raise-error-procfs"
HEALTHY = "completed.libbpf.hangs-silence_alone_is_no_hang"
HANG = "hang_blocked.libbpf.nccl-stall_and_stacks_under_run_without_a_daemon"


def seen_in(name):
    report = replays.replay(name)
    return Seen(report, replays.bundle(name), report.root_cause and report.root_cause.pid, None)


@pytest.mark.parametrize(
    ("check", "recording", "note"),
    [
        ("healthy", KILL, "The answer should be that nothing failed."),
        ("crash", KILL, "The answer should be segfault."),
        ("stall", HEALTHY, "The answer should be hang_blocked."),
        ("exception", UNSEEN_KILL, "The answer should be python_exception."),
        ("nccl-mismatch", HANG, "The answer should be hang_mismatch."),
        ("kill", KILL, "The answer lacks the sender"),
        ("exception", RAISED, "The answer lacks the error message"),
        ("cuda-address", RAISED, "The answer lacks the error message"),
        ("gpu-state", HEALTHY, "The answer lacks the rank's GPU"),
    ],
)
def test_wrong_answer_is_a_miss(check, recording, note):
    result = judge(CHECKS[check], seen_in(recording))
    assert (result.outcome, result.note[: len(note)]) == ("missed", note)


def test_unknown_passes_only_without_probes_and_on_the_right_rank():
    seen = seen_in(UNSEEN_KILL)
    assert judge(CHECKS["kill"], seen).outcome == "passed"
    with_probes = seen._replace(report=seen.report.replace(tier="libbpf"))
    assert judge(CHECKS["kill"], with_probes).note == "The answer should be killed_by_process."
    other = seen._replace(victim=1)
    assert judge(CHECKS["kill"], other).note == "The answer should name rank 1 (pid 1)."


def test_failure_that_did_not_happen_is_no_miss():
    seen = seen_in(HEALTHY)._replace(obstacle="no error was raised.")
    assert render_check(judge(CHECKS["cuda-oom"], seen), plain).splitlines() == [
        "cuda-oom       not made    0 s  -",
        "  Note  The job did not go as planned: no error was raised.",
        "  Try   See cuda-oom.log in the folder named below.",
    ]


def test_miss_says_what_to_do():
    assert render_check(judge(CHECKS["stall"], seen_in(HEALTHY)), plain).splitlines() == [
        "stall          missed      0 s  no failure",
        "  Note  The answer should be hang_blocked.",
        "  Try   Run `rankwatch doctor` to see what is missing here. If that does not",
        "        explain it, report a bug and attach the folder named below.",
    ]
