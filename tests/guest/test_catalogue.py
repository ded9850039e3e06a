"""Causes that need a whole node, and stacks where the probes have it hardest."""

import pytest

from support.catalogue import CATALOGUE
from support.reports import functions, one_screen, root_cause

MARKS = {
    "shm_full: touch full folder": pytest.mark.ci_kernel("6.1"),
    "resource_limit: start too many threads": pytest.mark.ci_kernel("6.1"),
    # Debian builds 6.1 without CONFIG_MEMORY_FAILURE.
    "hardware_memory: touch poisoned page": [
        pytest.mark.ci_kernel("6.12"),
        pytest.mark.only_kernel("6.12", "newest"),
    ],
}


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(each, id=each.name, marks=MARKS.get(each.name, ()))
        for each in CATALOGUE
        # One of each kind that the host has too, for the other kernels' structures.
        if each.kernel or each.options in ("touch_full_folder", "exit_with_3 --exit-at-once")
    ],
)
def test_cause(guest, scenario):
    _, _, culprit = scenario.play(guest, guest.toy_job)
    assert root_cause(guest.ask("why", culprit), scenario.cause, culprit)["stack"]
    assert scenario.says in one_screen(guest, culprit)


def test_stack_in_pages_that_numa_balancing_has_hidden(guest):
    job = guest.start(*guest.job("deep"), 70, "hide")
    ready = job.expect("ready")[-1]
    job.expect("hidden")
    guest.run("kill", "-9", ready["pid"])
    job.wait()
    root = root_cause(guest.ask("why", ready["pid"]), "killed_by_process", ready["pid"])
    assert (root["stack"], root["stack_age"]) == (ready["main"], 0)


def test_stack_of_a_rank_that_was_swapping(guest):
    guest.shell("fallocate -l 64M /var/swap; mkswap -q /var/swap; swapon /var/swap")
    try:
        job = guest.start(
            *guest.scope("swapping", "MemoryMax=120M"), *guest.toy_job("allocate_slowly")
        )
        victim = job.ready()[1]
        guest.run("kill", "-USR1", victim)
        job.wait()
    finally:
        guest.shell("swapoff /var/swap; rm /var/swap")
    root = root_cause(guest.ask("why", victim), "oom_cgroup", victim)
    one_screen(guest, victim)
    assert root["memory"]["swap"]
    assert functions(root) == ["allocate_slowly", "<module>"]


def test_core_is_where_the_answer_says(guest):
    script = 'cd /var/tmp; ulimit -c unlimited; sysctl -q kernel.core_pattern=core-%e-%p; "$@"'
    job = guest.start("sh", "-c", script, "sh", *guest.toy_job("abort"))
    victim = job.ready()[1]
    guest.run("kill", "-USR1", victim)
    job.wait()
    core = root_cause(guest.ask("why", victim), "abort", victim)["core"]
    assert core == f"/var/tmp/core-queue_watchdog-{victim}"
    guest.run("rm", core)
    assert "queue is not empty" in one_screen(guest, victim)


@pytest.mark.torch
def test_forked_ranks_are_numbered_by_the_service(guest):
    job = guest.start("/opt/torch/bin/python", f"{guest.jobs}/spawned.py", "fork", user="alice")
    victim = job.ready()[1]
    guest.run("kill", "-9", victim)
    job.wait()
    report = guest.ask("why", user="alice")
    assert root_cause(report, "killed_by_process", victim)["rank"] == 1
    assert (report["job"]["launcher"], report["job"]["world_size"]) == ("spawn", 2)
