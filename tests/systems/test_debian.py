"""The deb on Debian 11 and 13, with each way of loading the probes that they offer."""

import os
import re
import shutil
import tempfile

import pytest

from support.catalogue import CATALOGUE
from support.packages import package
from support.reports import functions, one_screen, root_cause
from support.requirements import unavailable
from support.system_guest import CGROUP_V1, SystemGuest

pytestmark = pytest.mark.timeout(1500, func_only=True)

SYSTEMS = {
    "Debian 11": {"release": "bullseye", "kernel_options": CGROUP_V1},
    "Debian 11 on 6.12": {"release": "bullseye", "kernel": "6.12"},
    "Debian 13": {"release": "trixie"},
}
PACKAGE = "/usr/lib/rankwatch"
DROP_IN = "/run/systemd/system/rankwatch.service.d/loader.conf"
# What the service may not see, the tier that it gets then, and the library that it has mapped.
LOADERS = {
    "carried": ("", "libbpf", f"{PACKAGE}/.*/libbpf"),
    "system's": (f"$(find {PACKAGE} -path '*/bpf/lib')", "libbpf", "libbpf.so.0"),
    "bcc": ("/sys/kernel/btf", "bcc", None),
}
CASES = [
    ("Debian 11", "carried"), ("Debian 11", "system's"), ("Debian 11", "bcc"),
    ("Debian 11 on 6.12", "carried"), ("Debian 11 on 6.12", "system's"), ("Debian 13", "carried"),
]  # fmt: skip


@pytest.fixture(scope="module")
def booted():
    """One at a time, each once."""
    if os.geteuid() != 0 or not shutil.which("qemu-system-x86_64"):
        unavailable("the guest needs root and QEMU")
    running = {}

    def boot(name):
        if name not in running:
            while running:
                running.popitem()[1].stop()
            running[name] = SystemGuest(deb=package("deb"), folder=folder, **SYSTEMS[name])
            running[name].start_afresh()
        elif running[name].met_emulator_fault() or not running[name].responds():
            running[name].start_afresh()
        return running[name]

    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        yield boot
        for machine in running.values():
            machine.stop()


def load_with(node, loader):
    hidden, tier, library = LOADERS[loader]
    if hidden:
        node.shell(
            f'mkdir -p $(dirname {DROP_IN}); printf "[Service]\\nInaccessiblePaths={hidden}\\n"'
            f" > {DROP_IN}; systemctl daemon-reload; systemctl restart rankwatch"
        )
    mapped = node.shell("cat /proc/$(systemctl show --value -p MainPID rankwatch)/maps")
    assert re.search(library, mapped) if library else "libbpf" not in mapped
    return tier


def check_oom_kill(node, tier, is_v1):
    limit = "MemoryLimit=200M" if is_v1 else "MemoryMax=200M"
    node.run("systemctl", "set-property", "--runtime", "small.slice", limit)
    scope = ["systemd-run", "--scope", "--quiet", "--collect", "--slice=small.slice"]
    job = node.start(*scope, *node.toy_job("allocate"))
    victim = job.ready()[1]
    if not is_v1:
        node.await_true(f"grep -q rank-1 /proc/{victim}/cgroup")
    node.run("kill", "-USR1", victim)
    job.wait()
    report = node.ask("why", victim)
    root = root_cause(report, "oom_cgroup", victim)
    assert (report["tier"], root["confidence"]) == (tier, "observed")
    assert functions(root) == ["allocate", "<module>"]
    assert "small.slice ran out of memory (OOM) at its limit of 200 MiB" in one_screen(node, victim)


def check_senders_unit(node):
    job = node.start(*node.toy_job())
    victim = job.ready()[1]
    node.run("systemd-run", "--wait", "--collect", "--unit=reaper", "/bin/kill", "-9", victim)
    job.wait()
    root = root_cause(node.ask("why", victim), "killed_by_process", victim)
    assert root["sender"]["unit"] == "reaper.service"


def check_crash_and_limit(node):
    """What older kernels keep elsewhere: that a group is crashing, and a user's count of tasks."""
    for scenario in CATALOGUE:
        if scenario.options in ("abort", "start_too_many_processes"):
            _, _, culprit = scenario.play(node, node.toy_job)
            assert root_cause(node.ask("why", culprit), scenario.cause, culprit)["stack"]
            assert scenario.says in one_screen(node, culprit)


@pytest.mark.parametrize(("system", "loader"), CASES)
def test_service_explains_failures(booted, system, loader):
    node = booted(system)
    tier = load_with(node, loader)
    doctor = node.ask("doctor")
    assert (doctor["tier"], doctor["call_probes"]) == (
        tier,
        "kprobes" if tier == "bcc" else "fexit",
    )
    if loader == "carried":  # it has an engine of its own, whatever the service has
        selftest = node.ask("selftest", "--slow")
        assert (selftest["tier"], selftest["passed"]) == (tier, True)
    check_oom_kill(node, tier, is_v1=system == "Debian 11")
    check_senders_unit(node)
    check_crash_and_limit(node)
    log = node.new_service_log()
    assert not re.search("Traceback|cannot|refuses|goes without|Failed with|Watchdog", log), log
