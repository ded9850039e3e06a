"""The second copies of the probes: beside the first, and in their place."""

import os
import signal
import subprocess

import pytest

from support.catalogue import CATALOGUE
from support.reports import rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")

# Between them they need a fork, an exec, an exit, output and a failed call.
OPTIONS = ("--worker needed", "open_too_many_files", "exit_with_3 --exit-at-once")


@pytest.fixture(params=[{}, {"SKIPPED": "1"}], ids=["both", "backup probes alone"], autouse=True)
def daemon(request, host):
    command = [*host.job("with_backup_probes"), "daemon", "--under", os.getpid()]
    daemon = host.start(*command, env=request.param, stderr=subprocess.STDOUT)
    daemon.await_line("listening on")


@pytest.mark.parametrize("options", OPTIONS)
def test_cause(host, options):
    (scenario,) = [each for each in CATALOGUE if each.options == options]
    _, _, culprit = scenario.play(host, host.toy_job)
    report = host.ask("why", culprit)
    assert root_cause(report, scenario.cause, culprit)["confidence"] == "observed"
    pids = [each["pid"] for each in report["findings"]]
    assert len(pids) == len(set(pids))
    assert scenario.says in " ".join(host.run("rankwatch", "why", culprit).stdout.split())
    assert host.client.status().lost_events == 0


def test_output_is_kept_once(host):
    job = host.start(*host.toy_job("log_and_go_on"))
    victim = job.ready()[1]
    os.kill(victim, signal.SIGUSR1)
    job.expect("survived")
    host.kill(victim)
    output = root_cause(host.ask("why", victim), "killed_by_process", victim)["output"]
    assert output.count("ValueError: the batch has 7 columns, not 8") == 1
    assert output.count("Traceback (most recent call last):") == 1


def test_first_to_hang_up_is_blamed(host):
    job = host.start(*host.toy_job("leave_slowly"))
    victim = job.ready()[1]
    os.kill(victim, signal.SIGUSR1)
    job.wait()
    report = host.ask("why", victim)
    root_cause(report, "unknown", victim)
    assert rank(report, 0)["cause"] == "peer_lost"
