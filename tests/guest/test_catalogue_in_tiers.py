"""The catalogue under the service in each tier, except what the host has already played."""

import pytest

from rankwatch.model.tiers import TIERS
from support.catalogue import CATALOGUE, FURTHER, check_in_tier
from support.managers import stop_slurm

pytestmark = pytest.mark.slow


def kernel_for(scenario):
    """Debian builds 6.1 without CONFIG_MEMORY_FAILURE."""
    return "6.12" if scenario.cause == "hardware_memory" else "6.1"


@pytest.fixture(scope="module", autouse=True)
def back_to_the_default(guest):
    yield
    guest.restart_service()


@pytest.mark.parametrize(
    ("tier", "scenario"),
    [
        pytest.param(
            tier, each, id=f"{tier}-{each.name}", marks=pytest.mark.only_kernel(kernel_for(each))
        )
        for tier in TIERS
        for each in CATALOGUE + FURTHER
        if (
            kernel_for(each) == "6.1"  # the image has no other headers
            if tier == "bcc"
            else (each in FURTHER if tier == "libbpf" else each.kernel)
        )
    ],
)
def test_cause(guest, tier, scenario):
    if guest.ask("doctor")["tier"] != tier:
        guest.restart_service(tier)
    # Without probes the daemon reads output only from a file.
    to_a_file = ["sh", "-c", 'exec "$@" 2>/var/tmp/job.log', "sh"]
    _, _, culprit = scenario.play(guest, guest.toy_job, to_a_file)
    if scenario.cause == "scheduler":
        stop_slurm(guest)
    guest.await_true(f"rankwatch why {culprit} --json | grep -q '\"final\": true'")
    check_in_tier(guest.ask("why", culprit), scenario, culprit, tier)
