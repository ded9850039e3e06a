"""Jobs that run more than one program: the right one is the rank."""

import os
import signal

import pytest

from support.reports import root_cause

pytestmark = pytest.mark.usefixtures("ebpf")
MONITOR = "python -c 'import signal; print(flush=True); signal.pause()'"


def script(host, text, *options):
    """`train` in the text runs the test rank."""
    return host.watch(
        "bash", "-c", text.replace("train", '"$@"'), "bash", *host.job("rank"), *options
    )


@pytest.mark.parametrize("ranks", [None, 2])
def test_helpers_that_inherit_variables_are_no_ranks(host, ranks):
    job = host.watch(*(host.toy_job("ask_git") if ranks else [*host.job("rank"), "ask_git"]))
    victim = max(job.ready(ranks or 1).items())[1]
    os.kill(victim, signal.SIGUSR1)
    job.expect("asked")
    os.kill(victim, signal.SIGKILL)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", victim)["role"] == "rank"
    assert len(report["findings"]) == (3 if ranks else 1)
    assert len(host.ask("jobs")) == 1


@pytest.mark.parametrize("name", ["SIGKILL", "SIGPIPE"])
def test_only_rank_of_a_python_launcher_dies_of_a_signal(host, name):
    program = "from signal import *; signal(SIGPIPE, SIG_DFL); raise_signal(" + name + ")"
    report = host.report(host.watch(*host.job("launch"), 1, "python", "-c", program))
    root = report["root_cause"]
    assert (root["role"], root["exit"]["signal"]) == ("rank", name)


def test_failing_helpers_do_not_fail_a_healthy_job(host):
    report = host.report(host.watch(*host.job("rank"), "ask_git", "--steps", 1))
    assert report["job"]["state"] == "completed"
    assert [each["state"] for each in host.ask("jobs")] == ["completed"]


@pytest.mark.parametrize(
    "text",
    [
        "train; python -c 'exit(1)'",
        "train; python -c pass; true",
        "python -c 'exit(1)' || train; exit $?",
        "train | python -c 'import sys; [print(line, end=\"\", flush=True) for line in sys.stdin]'",
        f"read < <({MONITOR}); trap 'kill $!' EXIT; train",
    ],
)
def test_killed_step_is_the_root_cause(host, text):
    job = script(host, text, "--hold", 50)
    (victim,) = job.ready(1).values()
    os.kill(victim, signal.SIGKILL)
    root_cause(host.report(job), "killed_by_process", victim)


def test_monitor_that_its_script_stops_is_no_failure(host):
    job = script(host, f"read < <({MONITOR}); train; kill $!; wait $!; true", "--steps", 1)
    assert (host.report(job)["job"]["state"], job.stderr) == ("completed", "")


ENDINGS = {
    "either ends first": "trap 'kill $!' EXIT; train",
    "the monitor ends first": "trap 'kill $!; wait' EXIT; train",
    "the status is kept": "train; status=$?; kill $!; wait; exit $status",
    "the script ends first": "train; exit $?",
}
each_ending = pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
# It ends with its script, and is large enough to hold the seat until then.
LARGE_MONITOR = (
    "python -c 'import os, select; held = b\"x\" * 50_000_000; script = os.pidfd_open('$$');"
    " print(flush=True); select.select([script], [], [])'"
)


@each_ending
def test_failing_step_is_blamed_and_not_the_monitor(host, ending):
    job = script(host, f"read < <({LARGE_MONITOR}); {ending}", "exit_with_3", "--steps", 1)
    (pid,) = job.ready(1).values()
    assert root_cause(host.report(job), "exit_status", pid)["exit"]["code"] == 3


@each_ending
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_step_is_blamed_and_not_the_monitor(host, ending, number):
    job = script(host, f"read < <({LARGE_MONITOR}); {ending}")
    (pid,) = job.ready(1).values()
    os.kill(pid, number)
    assert root_cause(host.report(job), "killed_by_process", pid)["sender"]["pid"] == os.getpid()


def test_step_that_its_script_gives_up_on_explains_the_status(host):
    report = host.report(script(host, f"read < <({MONITOR}); kill $!; wait $!"))
    root = report["root_cause"]
    assert (root["cause"], root["sender"]["comm"]) == ("killed_by_process", "bash")


def test_tolerated_failure_is_not_the_cause_of_a_later_one(host):
    report = host.report(script(host, "python -c 'exit(1)'; sleep 1; exit 2"))
    assert report["root_cause"]["exit"]["code"] == 2
