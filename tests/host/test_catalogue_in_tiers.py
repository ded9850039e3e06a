"""The catalogue without probes, under real torchrun. The guest has the rest, and bcc."""

import pytest

from support.catalogue import CATALOGUE, check_in_tier

pytestmark = [pytest.mark.full, pytest.mark.slow]


@pytest.mark.parametrize("tier", ["netlink", "procfs"])
@pytest.mark.parametrize(
    "scenario", [each for each in CATALOGUE if not each.kernel], ids=lambda each: each.name
)
def test_cause(host, request, tier, scenario):
    if tier == "netlink":
        request.getfixturevalue("netlink")
    watch = ["rankwatch", "run", "--tier", tier, "--report", host.report_file, "--"]
    job, _, culprit = scenario.play(host, host.torchrun, watch)
    check_in_tier(host.report(job), scenario, culprit, tier)
