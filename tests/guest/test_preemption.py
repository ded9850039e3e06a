"""A kernel that preempts tasks inside probes, and then skips those probes for other tasks."""

import json

import pytest

PREEMPTION = "/sys/kernel/debug/sched/preempt"
JOBS, RANKS = 20, 8


@pytest.fixture
def full_preemption(guest):
    if guest.kernel != "newest":
        pytest.skip("probes cannot be preempted before Linux 7.0")
    before = guest.shell(f"grep -o '(.*)' {PREEMPTION}").strip("()")
    guest.shell(f"echo full > {PREEMPTION}")
    yield
    guest.shell(f"echo {before} > {PREEMPTION}")


@pytest.mark.slow
def test_no_rank_is_missed_when_many_start_and_die_at_once(guest, full_preemption):
    found = json.loads(guest.run(*guest.job("killed_together"), JOBS, RANKS).stdout)
    assert found == [[[number, "killed_by_process"] for number in range(RANKS)]] * JOBS
