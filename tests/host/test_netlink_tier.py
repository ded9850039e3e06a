"""Root without eBPF: every exit status, however soon its parent collects it."""

import os
import signal

import pytest

from support.reports import rank, root_cause

pytestmark = pytest.mark.usefixtures("netlink")


def test_rank_that_is_killed(host):
    host.start_daemon("--tier", "netlink")
    job = host.start(*host.toy_job("--exit-at-once"))
    pids = job.ready()
    host.await_ranks(2)
    os.kill(pids[1], signal.SIGKILL)
    job.wait()
    report = host.ask("why", pids[1])
    root = root_cause(report, "unknown", pids[1])
    assert (report["tier"], root["exit"]["signal"], root["sender"]) == ("netlink", "SIGKILL", None)
    assert rank(report, 0)["caused_by"] == root["id"]


def test_lost_messages_hide_neither_a_rank_nor_its_death(host):
    host.environment["RANKWATCH_NETLINK_BUFFER"] = "1"
    daemon = host.start_daemon("--tier", "netlink")
    first = host.start(*host.toy_job("--wait-to-be-stopped"))
    victim = first.ready()[1]
    host.await_ranks(2)
    os.kill(first.launcher, signal.SIGSTOP)
    os.kill(daemon.pid, signal.SIGSTOP)
    # With a name that is not UTF-8, which the connector reports too.
    host.run("sh", "-c", r"for n in $(seq 50); do /bin/true; printf '\377' > /proc/$$/comm; done")
    host.kill(victim)
    second = host.start(*host.toy_job()).ready()
    os.kill(daemon.pid, signal.SIGCONT)
    assert "events were lost" in daemon.read_line()
    assert root_cause(host.ask("why", victim), "unknown", victim)["exit"]["signal"] == "SIGKILL"
    host.await_report(second[1], lambda report: rank(report, 1)["cause"] == "running")
