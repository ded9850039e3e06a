"""NUMA policies, memory watchdogs, systemd, and cgroups that die as one."""

import pytest

from support.reports import MIB, launcher, rank, root_cause


def overflow(guest, *wrapper, action="allocate"):
    job = guest.start(*wrapper, *guest.toy_job(action, "--wait-to-be-stopped"))
    pids = job.ready()
    guest.run("kill", "-USR1", pids[1])
    job.wait()
    print(guest.run("rankwatch", "why", pids[1]).stdout)
    return guest.ask("why", pids[1]), pids[1]


def assert_one_incident(report):
    root = report["root_cause"]
    assert {each["caused_by"] for each in report["findings"] if each != root} == {root["id"]}


@pytest.mark.ci_kernel("6.1")
def test_numa_policy(guest):
    report, victim = overflow(guest, "numactl", "--membind=1")
    root = root_cause(report, "oom_numa", victim)
    assert root["memory"]["host"]["available"] > 500 * MIB
    assert "available in all, on other NUMA nodes" in root["ruled_out"][0]
    assert "--membind" in root["advice"][0]


@pytest.mark.ci_kernel("6.12")
def test_earlyoom(guest):
    guest.run("systemd-run", "--unit=early", "--collect", "earlyoom", "-m", "60,1", "-r", "0")
    try:
        report, victim = overflow(guest)
    finally:
        guest.run("systemctl", "stop", "early")
    root = root_cause(report, "oom_daemon", victim)
    assert (root["sender"]["comm"], root["exit"]["signal"]) == ("earlyoom", "SIGTERM")
    assert "earlyoom while" in root["summary"]
    assert root["memory"]["host"]["available"] > 800 * MIB


def test_systemd_oomd(guest):
    guest.shell(
        "mkdir -p /run/systemd/oomd.conf.d; cd /run/systemd/oomd.conf.d;"
        r"printf '[OOM]\nDefaultMemoryPressureDurationSec=2s\n' > tests.conf;"
        "systemctl unmask systemd-oomd.socket systemd-oomd; systemctl start systemd-oomd"
    )
    monitored = [
        "MemoryHigh=150M",
        "ManagedOOMMemoryPressure=kill",
        "ManagedOOMMemoryPressureLimit=5%",
    ]
    try:
        # It kills only where pages are being reclaimed, however high the pressure.
        wrapper = guest.limited_slice("monitored", *monitored)
        report, victim = overflow(guest, *wrapper, action="thrash")
    finally:
        guest.run("systemctl", "mask", "--now", "systemd-oomd.socket", "systemd-oomd")
    root = root_cause(report, "oom_daemon", victim)
    assert "systemd-oomd" in root["summary"]
    assert "systemd-oomd monitors" in root["placement"]["reason"]
    assert_one_incident(report)


@pytest.mark.ci_kernel("6.1")
def test_oom_group_is_one_incident(guest):
    wrapper = guest.limited_slice("together", "MemoryMax=200M")
    setting = "/sys/fs/cgroup/together.slice/in-together.scope/memory.oom.group"
    report, victim = overflow(guest, *wrapper, "sh", "-c", f'echo 1 > {setting}; exec "$@"', "sh")
    assert root_cause(report, "oom_cgroup", victim)["placement"]["placed"]
    assert [each["cause"] for each in report["findings"]] == ["oom_cgroup"] * 3
    assert "memory.oom.group" in launcher(report)["summary"]
    assert_one_incident(report)


def test_unit_stopped_by_its_oom_policy_is_one_incident(guest):
    wrapper = guest.limited_slice("stopping", "MemoryMax=200M")
    report, victim = overflow(guest, *wrapper, "--property=OOMPolicy=stop", "env", "NO_TEARDOWN=1")
    root_cause(report, "oom_cgroup", victim)
    assert rank(report, 0)["cause"] in ("service_stop", "launcher_teardown")
    assert_one_incident(report)
