"""Without probes, a signal that reached `run` is the cause only if the job did not go on."""

import os
import re
import signal

import pytest

from support.reports import root_cause

JOB = """
import os, signal, sys, time
def go_on(steps):
    signal.sigwait([signal.SIGTERM])
    for step in range(7):
        if steps:
            print(f"step {step}/100", file=sys.stderr)
        time.sleep(0.25)
def at_hang_up():
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
exec(sys.argv[1])
print(os.getpid(), flush=True)
exec(sys.argv[2])
"""
IN_A_SCRIPT = ["sh", "-c", 'trap : TERM; "$@"; exit', "sh"]
full = pytest.mark.full


def start(host, first, then, wrapper=(), before=()):
    (host.folder / "train.py").write_text(JOB)
    run = ["rankwatch", "run", "--tier", "procfs", "--report", host.report_file, "--"]
    job = host.start(*before, *run, *wrapper, "python", "train.py", first, then)
    pid = int(job.read_line())
    host.await_ranks(1)
    return job, pid


@pytest.mark.parametrize(
    ("number", "before", "first", "send"),
    [
        (signal.SIGHUP, ["nohup"], "", os.killpg),
        pytest.param(signal.SIGINT, [], "signal.signal(2, signal.SIG_IGN)", os.kill, marks=full),
    ],
    ids=["nohup", "by its own choice"],
)
def test_ignored_signal_is_not_the_cause(host, number, before, first, send):
    job, pid = start(host, first, "signal.sigwait([signal.SIGUSR1]); exit(3)", before=before)
    send(job.pid, number)
    os.kill(job.pid, signal.SIGUSR1)
    root = root_cause(host.report(job), "exit_status", pid)
    assert number.name not in str(root["basis"])


@full
def test_signal_counts_if_a_process_below_nohup_heeds_it(host):
    then = "signal.sigwait([signal.SIGHUP]); time.sleep(0.3); exit(1)"
    job, _ = start(host, "at_hang_up()", then, IN_A_SCRIPT, ["nohup"])
    os.killpg(job.pid, signal.SIGHUP)
    root = host.report(job)["root_cause"]
    assert (root["cause"], root["sender"]["pid"]) == ("killed_by_process", os.getpid())


@pytest.mark.parametrize(
    ("wrapper", "then", "cause", "shows_it"),
    [
        ([], "go_on(False); raise ValueError('its own')", "python_exception", True),
        pytest.param([], "go_on(True); exit(3)", "exit_status", False, marks=full),
        pytest.param([], "go_on(True); 1 / 0", "python_exception", False, marks=full),
        pytest.param(IN_A_SCRIPT, "go_on(False); 1 / 0", "python_exception", True, marks=full),
    ],
)
def test_survived_signal_is_not_the_cause(host, wrapper, then, cause, shows_it):
    job, pid = start(host, "", then, wrapper)
    os.killpg(job.pid, signal.SIGTERM)
    root = root_cause(host.report(job), cause, pid)
    assert (
        bool(re.search(r"got SIGTERM .* earlier, and kept running", str(root["basis"]))) == shows_it
    )


@pytest.mark.parametrize(
    "then",
    [
        "signal.sigwait([signal.SIGTERM]); raise RuntimeError('stop')",
        pytest.param("go_on(False); exit(1)", marks=full),
        pytest.param("go_on(False); raise RuntimeError('got SIGTERM')", marks=full),
        pytest.param("go_on(True); exit(143)", marks=full),
    ],
)
def test_obeyed_signal_is_the_cause(host, then):
    job, pid = start(host, "", then)
    os.kill(job.pid, signal.SIGTERM)
    assert root_cause(host.report(job), "killed_by_process", pid)["sender"]["pid"] == os.getpid()
