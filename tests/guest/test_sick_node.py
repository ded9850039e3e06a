"""The service while the clock jumps, and while a mount does not answer."""

import subprocess

import pytest

from rankwatch.model.text import seconds_between
from support.reports import functions, root_cause

DAY = 86400
# Nothing ever reads the device, so whatever touches the folder waits.
DEAD_MOUNT = """
grep -qw fuse /proc/filesystems || modprobe fuse
exec 3<>/dev/fuse
mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0,allow_other dead /mnt/data
echo; read -r _ || true
"""
CRASHES_IN_A_LIBRARY = """
import ctypes, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
library = ctypes.CDLL("/mnt/data/site-packages/libsum.so")
print(os.getpid(), flush=True)
signal.sigwait([signal.SIGUSR1])
library.crc32_z(0, 8, 100)
"""


def killed_job(guest):
    job = guest.start(*guest.toy_job())
    victim = job.ready()[1]
    guest.run("kill", "-9", victim)
    job.wait()
    return victim


@pytest.mark.parametrize("step", [-400 * DAY, 400 * DAY])
def test_clock_step_changes_no_duration_and_no_order(guest, step):
    earlier = killed_job(guest)
    job = guest.start(*guest.toy_job())
    victim = job.ready()[1]
    guest.ask("why", victim)
    guest.run("date", "--set", f"{step} seconds")
    try:
        guest.run("kill", "-9", victim)
        job.wait()
        guest.await_true(f"rankwatch why {victim} --json | grep -q '\"final\": true'")
        report, now = guest.ask("why"), guest.shell("date --iso-8601=seconds")
        root_cause(guest.ask("why", earlier), "killed_by_process", earlier)
    finally:
        guest.run("date", "--set", f"{-step} seconds")
    root = root_cause(report, "killed_by_process", victim)
    assert 0 < seconds_between(report["job"]["started"], root["time"]) < 600
    assert abs(seconds_between(root["time"], now)) < 600
    assert all(abs(seconds_between(each["time"], now)) < 600 for each in root["memory"]["history"])


def test_mount_that_does_not_answer_holds_up_no_answer(guest):
    guest.shell("install -D /usr/lib/*/libz.so.1 /mnt/data/site-packages/libsum.so")
    command = ["RANK=0", "WORLD_SIZE=1", "python", "-c", CRASHES_IN_A_LIBRARY]
    jobs = [guest.start(*command, user=user) for user in ("alice", "bob", "root") * 3]
    pids = [int(job.read_line()) for job in jobs]
    daemon = guest.shell("systemctl show --value -p MainPID rankwatch")
    guest.run(*guest.job("await_interpreters"), daemon, *pids)
    mount = guest.start("bash", "-ec", DEAD_MOUNT, stdin=subprocess.PIPE)
    try:
        mount.read_line()
        guest.run("kill", "-USR1", *pids)
        for job in jobs:
            job.wait()
        for pid in pids[::4]:
            root = root_cause(guest.ask("why", pid), "segfault", pid)
            assert root["fault"]["module"] == "/mnt/data/site-packages/libsum.so"
            assert functions(root) == ["<module>"]
        guest.await_true(f"grep -q fuse /proc/{daemon}/task/*/stack")
        victim = killed_job(guest)
        assert root_cause(guest.ask("why", victim), "killed_by_process", victim)["memory"]["anon"]
        guest.run("systemctl", "restart", "rankwatch")
    finally:
        mount.process.communicate()
        guest.shell("umount -l /mnt/data; rm -r /mnt/data")
    root_cause(guest.ask("why", pids[0]), "segfault", pids[0])
