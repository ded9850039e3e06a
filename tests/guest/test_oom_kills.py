"""Real OOM kills, checked against the kernel's own log."""

import re

import pytest

from support.guest import MEMORY_MIB
from support.reports import MIB, assert_follows_root, functions, rank, root_cause
from support.second_kills import count_kills


def overflow(guest, *wrapper, **options):
    job = guest.start(*wrapper, *guest.toy_job("allocate"), **options)
    victim = job.ready()[1]
    guest.run("kill", "-USR1", victim)
    job.wait()
    return victim


def assert_rss_matches_kernel_log(guest, finding):
    line = guest.shell(f"dmesg | grep 'Killed process {finding['pid']} ' | tail -n 1")
    for kind in ("anon", "file", "shmem"):
        logged = int(re.search(rf"{kind}-rss:(\d+)kB", line)[1]) * 1024
        assert abs(finding["memory"][kind] - logged) <= max(0.02 * logged, 4 * MIB), line


@pytest.mark.ci_kernel("6.1", "6.12")
def test_kill_at_a_units_limit(guest):
    victim = overflow(guest, *guest.scope("limited", "MemoryMax=200M"))
    report = guest.ask("why", victim)
    root = root_cause(report, "oom_cgroup", victim)
    assert (root["confidence"], root["sender"]) == ("observed", None)
    assert "was seen choosing" in root["basis"][0]  # the optional probe attached
    assert root["memory"]["limit"] == 200 * MIB
    assert root["memory"]["limit_cgroup"] == "/system.slice/limited.scope"
    assert_rss_matches_kernel_log(guest, root)
    assert_follows_root(report, rank(report, 0))


def test_kill_at_a_parent_slices_limit(guest):
    guest.run("systemctl", "set-property", "--runtime", "team.slice", "MemoryMax=160M")
    victim = overflow(guest, *guest.scope("inner", "MemoryMax=1G"), "--slice=team.slice")
    root = root_cause(guest.ask("why", victim), "oom_cgroup", victim)
    assert (root["memory"]["limit"], root["memory"]["limit_cgroup"]) == (160 * MIB, "/team.slice")
    assert_rss_matches_kernel_log(guest, root)


@pytest.mark.ci_kernel("6.12")
def test_host_wide_kill(guest):
    victim = overflow(guest, user="alice")
    root = root_cause(guest.ask("why", victim, user="alice"), "oom_host", victim)
    total = int(guest.shell("grep MemTotal /proc/meminfo").split()[1]) * 1024
    assert (root["confidence"], root["sender"]) == ("observed", None)
    assert root["memory"]["limit"] == root["memory"]["host"]["total"] == total < MEMORY_MIB * MIB
    assert root["memory"]["limit_cgroup"] is None
    assert functions(root) == ["allocate", "<module>"]
    assert_rss_matches_kernel_log(guest, root)


@pytest.mark.ci_kernel("6.1")
def test_cgroup_kill_is_no_oom_kill(guest):
    job = guest.start(*guest.scope("doomed", "MemoryMax=200M"), *guest.toy_job())
    pids = job.ready()
    writer = int(
        guest.shell("echo $$; echo 1 > /sys/fs/cgroup/system.slice/doomed.scope/cgroup.kill")
    )
    job.wait()
    findings = guest.ask("why", pids[0])["findings"]
    assert [(each["cause"], each["sender"]["pid"]) for each in findings] == [
        ("killed_by_process", writer)
    ] * 3
    assert "through cgroup.kill" in findings[0]["summary"]


@pytest.mark.parametrize(
    ("options", "confidence"), [([], "observed"), (["--without-kernel-log"], "inferred")]
)
def test_limit_is_found_without_the_optional_probe(guest, options, confidence):
    guest.run("systemctl", "set-property", "--runtime", "team.slice", "MemoryMax=160M")
    private = {"RANKWATCH_SOCKET": "/run/none", "RANKWATCH_STATE_DIR": "/tmp/no-probe"}
    run = [*guest.job("without_oom_probe"), *options, "--"]
    victim = overflow(guest, *run, *guest.scope("bare"), "--slice=team.slice", env=private)
    root = root_cause(guest.ask("why", victim, env=private), "oom_cgroup", victim)
    assert (root["memory"]["limit"], root["memory"]["limit_cgroup"]) == (160 * MIB, "/team.slice")
    assert root["confidence"] == confidence
    assert "was seen choosing" not in root["basis"][0]
    assert_rss_matches_kernel_log(guest, root)


@pytest.mark.ci_kernel("6.12")
def test_any_victim_can_be_asked_about(guest):
    hog = ["sh", "-c", "echo $$; exec tail /dev/zero"]
    victim = int(guest.run(*guest.scope("hog", "MemoryMax=60M"), *hog, check=False).stdout)
    root = root_cause(guest.ask("why", victim), "oom_cgroup", victim)
    assert (root["command"], root["memory"]["limit"]) == ("tail /dev/zero", 60 * MIB)
    assert_rss_matches_kernel_log(guest, root)


@pytest.mark.slow
@pytest.mark.parametrize("watcher", ["libbpf", "run"])
def test_watcher_brings_no_more_second_kills(guest, watcher):
    # A neighbour that allocates brings a second kill by itself: after one in twenty, and on the
    # newest kernel more often. A watcher that holds the victim's memory brings one after most.
    options = ["alone"] if guest.kernel == "newest" else []
    second_kills, explained = count_kills(guest, watcher, 12, *options)
    assert second_kills <= 3
    assert explained > 0
