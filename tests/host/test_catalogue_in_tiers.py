"""The catalogue without probes, under real torchrun. The guest has the rest, and bcc."""

from dataclasses import replace

import pytest

from support.catalogue import CATALOGUE, check_in_tier, kill_worker

pytestmark = pytest.mark.full


def kill_worker_once_seen(host, job, pids):
    """Polling misses a process that lives for a few milliseconds."""
    host.await_report(job.expect("ready", 2)[1]["worker"], bool)
    return kill_worker(host, job, pids)


@pytest.mark.parametrize("tier", ["netlink", "procfs"])
@pytest.mark.parametrize(
    "scenario", [each for each in CATALOGUE if not each.kernel], ids=lambda each: each.name
)
def test_cause(host, request, tier, scenario):
    if tier == "netlink":
        request.getfixturevalue("netlink")
    if scenario.provoke is kill_worker:
        scenario = replace(scenario, provoke=kill_worker_once_seen)
    watch = ["rankwatch", "run", "--tier", tier, "--report", host.report_file, "--"]
    job, _, culprit = scenario.play(host, host.torchrun, watch)
    check_in_tier(host.report(job), scenario, culprit, tier)
