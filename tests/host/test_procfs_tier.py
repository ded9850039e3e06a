"""Without privileges the answer is thinner, and still true."""

import os
import signal

import pytest

from support.reports import MIB, launcher, rank, root_cause


def start(host, *options):
    host.start_daemon("--tier", "procfs")
    job = host.watch(*host.toy_job(*options))
    pids = job.ready()
    host.await_ranks(2)
    return job, pids


def test_sigkill_is_neither_given_a_sender_nor_called_an_oom_kill(host):
    job, pids = start(host, "--wait-to-be-stopped")
    os.kill(job.launcher, signal.SIGSTOP)  # before Linux 6.15, the status is read from the zombie
    host.kill(pids[1])
    host.ask("why", pids[1])
    os.kill(job.launcher, signal.SIGCONT)
    report = host.report(job)
    root = root_cause(report, "unknown", pids[1])
    assert (report["tier"], root["confidence"], root["sender"]) == ("procfs", "unknown", None)
    assert root["exit"]["signal"] == "SIGKILL"
    assert root["memory"]["anon"] > MIB
    assert "only eBPF" in root["missing"][0]
    assert rank(report, 0)["cause"] in ("launcher_teardown", "unknown")


def test_signal_to_run_is_still_credited_to_its_sender(host):
    job, _ = start(host, "--wait-to-be-stopped")
    os.kill(job.pid, signal.SIGTERM)
    report = host.report(job)
    root = root_cause(report, "killed_by_process", launcher(report)["pid"])
    assert (root["sender"]["pid"], root["confidence"]) == (os.getpid(), "inferred")


def test_healthy_job_raises_no_alarm(host):
    job = host.watch(*host.toy_job("kill_helpers", "--steps", 50), tier="procfs")
    report = host.report(job)
    assert (report["job"]["state"], job.stderr) == ("completed", "")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to drop")
def test_tier_is_chosen_by_itself_without_capabilities(host):
    job = host.start(
        "setpriv", "--bounding-set=-all", "--inh-caps=-all",
        "rankwatch", "run", "--report", host.report_file, "--", "sh", "-c", "exit 5",
    )  # fmt: skip
    report = host.report(job)
    assert (report["tier"], report["root_cause"]["exit"]["code"], job.wait()) == ("procfs", 5, 5)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to drop")
def test_job_runs_even_if_it_cannot_be_watched(host):
    result = host.run(
        "setpriv", "--bounding-set=-all", "--inh-caps=-all",
        "rankwatch", "run", "--tier", "libbpf", "--", "echo", "ran",
    )  # fmt: skip
    assert (result.stdout, result.stderr.count("\n")) == ("ran\n", 1)
    assert "runs all the same: eBPF is unavailable: it needs CAP_BPF" in result.stderr
