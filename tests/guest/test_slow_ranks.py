"""The reasons for a slow rank that take a cgroup or swap."""

import base64
import shlex
import subprocess

import pytest

from support.machine import CHECKOUT
from support.reports import one_screen

pytestmark = [pytest.mark.full, pytest.mark.only_kernel("6.1", "6.12")]


@pytest.fixture
def folder(guest, tmp_path):
    source, library = CHECKOUT / "tests/jobs/barrier.c", tmp_path / "library"
    subprocess.run(["gcc", "-shared", "-fPIC", "-s", "-o", library, source], check=True)
    made = guest.shell("mktemp -d")
    text = base64.b64encode(library.read_bytes()).decode()
    guest.shell(f"cd {made}; echo {text} | base64 -d > libnccl.so.2; truncate -s 4096 barrier")
    guest.run(*guest.job("in_step"), made, 0)
    return made


def slow_with(guest, folder, mebibytes, *limits):
    """Runs two ranks, of which the second has these limits. Returns job.slow."""
    limited = shlex.join(guest.scope("limited", *limits))
    rank = f'[ $RANK = 0 ] && exec "$@" 0; exec {limited} "$@" {mebibytes}'
    job = guest.start(
        *guest.job("launch"), 2, "sh", "-c", rank, "sh", *guest.job("in_step"), folder
    )
    pids = job.ready()
    # From the journal, since asking again and again would take one of the guest's two cores.
    guest.start("journalctl", "-fo", "cat", "-u", "rankwatch").await_line(
        f"(pid {pids[1]}) is slow"
    )
    return guest.ask("why", pids[0])["job"]["slow"], pids


def test_cpu_quota(guest, folder):
    slow, pids = slow_with(guest, folder, 0, "CPUQuota=15%")
    assert (slow["ranks"], slow["reason"]) == ([1], "slow.cpu_throttled"), slow
    assert "the CPU limit of limited.scope (0.15 cores)" in one_screen(guest, pids[0])
    assert guest.journal(f"RANKWATCH_PID={pids[1]}")[0]["RANKWATCH_REASON"] == "slow.cpu_throttled"


def test_swapping(guest, folder):
    guest.shell(
        "fallocate -l 256M /var/slow; chmod 600 /var/slow; mkswap -q /var/slow; swapon /var/slow"
    )
    disk = guest.shell("findmnt -no SOURCE /")
    try:
        slow, pids = slow_with(guest, folder, 64, "MemoryMax=48M", f"IOReadBandwidthMax={disk} 4M")
        assert (slow["ranks"], slow["reason"]) == ([1], "slow.swap"), slow
        assert "it is swapping, with" in one_screen(guest, pids[0])
    finally:
        guest.shell("systemctl kill -s KILL limited.scope || true; swapoff /var/slow; rm /var/slow")
