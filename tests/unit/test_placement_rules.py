"""The homes that the guest does not have. Those it has are in guest/test_placement.py."""

import pytest

from rankwatch.model.placement import OriginalCgroup, home_of
from rankwatch.tracking.placement_rules import reason_in_cgroup

SESSION = "/user.slice/user-1000.slice/session-7.scope"


@pytest.mark.parametrize(
    ("home", "reason"),
    [
        (OriginalCgroup("/system.slice/slurmstepd.scope/job_7/step_0/user/task_0"), "Slurm"),
        (OriginalCgroup("/kubepods.slice/kubepods-pod1.slice/crio-1.scope"), "container"),
        (OriginalCgroup(SESSION, in_container=True), "container"),
        (OriginalCgroup(SESSION, unified=False), "cgroup v1"),
        (OriginalCgroup(SESSION, controllers=["pids"]), "memory accounting is off"),
        (OriginalCgroup(SESSION, controllers=["memory"], local_events=True), "memory_localevents"),
        (OriginalCgroup(SESSION, has_own_children=True), "cgroups of its own"),
        (OriginalCgroup("/"), "not a systemd scope or service"),
    ],
)
def test_reason_to_stay(home, reason):
    assert reason in reason_in_cgroup(home)


@pytest.mark.parametrize("below", ["", "/rest", "/job-0123456789abcdef.slice/rank-12"])
def test_home_of_what_placement_made(below):
    assert home_of(SESSION + below) == SESSION
