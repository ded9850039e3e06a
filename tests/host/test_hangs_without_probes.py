"""Stalls as the procfs tier infers them: from stacks, CPU use and silent output."""

import os
import re
import shlex
import signal
import sys

import pytest

from support.machine import CHECKOUT
from support.reports import functions, one_screen, rank, root_cause


@pytest.fixture
def host(host):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    host.start_daemon("--tier", "procfs")
    return host


def start(host, *options):
    job = host.start(*host.toy_job(*options, program="hanging"))
    pids = job.ready()
    job.expect("acting")
    return job, pids


def await_stall(host, pid, key="stall"):
    return host.await_report(pid, lambda report: report["job"][key])["job"][key]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["fill_pipe", "--asynchronous"], "hang_blocked"),
        pytest.param(["spin"], "hang_straggler", marks=pytest.mark.full),
        pytest.param(["sleep"], "hang_blocked", marks=pytest.mark.full),
        pytest.param(["stop_itself"], "hang_blocked", marks=pytest.mark.full),
    ],
    ids=str,
)
def test_rank_that_holds_up_the_job(host, options, cause):
    _, pids = start(host, *options)
    stall = await_stall(host, pids[0])
    assert (stall["cause"], stall["confidence"]) == (cause, "inferred")
    assert stall["ranks"] == [1]
    # Its peer is known to wait only once that has stood still between two looks.
    host.await_report(pids[0], lambda each: (each["job"]["stall"] or {}).get("waiting") == [0])
    assert re.search(rf"hanging\.py:\d+ in {options[0]}\b", one_screen(host))
    os.kill(pids[1], signal.SIGCONT)
    os.kill(pids[1], signal.SIGUSR1)
    host.await_report(pids[0], lambda report: not report["job"]["stall"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("action", "cause"), [("extra_barrier", "hang_mismatch"), ("use_another_group", "unknown")]
)
def test_all_ranks_wait(host, action, cause):
    _, pids = start(host, action)
    assert await_stall(host, pids[0])["cause"] == cause
    assert re.search(rf"hanging\.py:\d+ in {action}\b", one_screen(host))


@pytest.mark.full
@pytest.mark.parametrize("action", ["save_checkpoint", "evaluate"])
def test_waiting_with_good_reason_is_no_alarm(host, action):
    _, pids = start(host, action)
    assert await_stall(host, pids[0], "waiting")["ranks"] == [1]
    assert host.ask("events") == []


@pytest.mark.full
def test_slow_and_silent_job_is_no_alarm(host):
    options = ["idle", "--ranks", 0, 1, "--step-seconds=1", "--then=5"]
    assert host.start(*host.toy_job(*options, program="hanging")).wait() == 0
    assert host.ask("events") == []


@pytest.mark.full
def test_timeout_blames_the_rank_that_never_arrived(host):
    job = host.watch(*host.torchrun("sleep", "--timeout=6", program="hanging"))
    pids = job.ready()
    report = host.report(job)
    assert functions(root_cause(report, "hang_blocked", pids[1]))[0] == "sleep"
    assert rank(report, 0)["cause"] == "collective_timeout"


@pytest.mark.full
def test_script_is_not_blamed_for_the_stall_of_the_job_that_it_started(host):
    command = shlex.join([sys.executable, str(CHECKOUT / "examples/tiny_job.py")])
    job = host.watch("bash", "-c", f"{command}; echo done", tier="procfs")
    victim = int(re.search(r"pid (\d+)", job.await_line("step 4"))[1])
    os.kill(victim, signal.SIGSTOP)
    host.await_report(victim, lambda report: (report["job"]["stall"] or {}).get("seconds", 0) > 5)
    assert [each["launcher"] for each in host.ask("jobs") if each["stall"]] == ["generic"]
    os.kill(victim, signal.SIGKILL)
