"""The examples that need Slurm or a memory limit."""

import json
import os
import shlex

import pytest

from support.driver_log import log_xid
from support.machine import CHECKOUT
from support.managers import start_slurm, stop_slurm


def copy_example(guest, name):
    text = (CHECKOUT / "examples" / name).read_text()
    guest.shell(f"printf %s {shlex.quote(text)} > /var/tmp/{name}; chmod 755 /var/tmp/{name}")
    return f"/var/tmp/{name}"


@pytest.fixture
def slurm_with_epilog(guest):
    start_slurm(guest, f"Epilog={copy_example(guest, 'slurm_epilog.py')}\n")
    yield
    guest.run("scontrol", "update", "NodeName=guest", "State=RESUME", check=False)
    stop_slurm(guest)


def run_and_kill(guest, before_the_kill=lambda pids: None):
    """What the epilog logged, and the node's state after it."""
    job = guest.start("srun", "-n", 2, "--kill-on-bad-exit", *guest.job("rank"))
    pids, number = job.ready(), guest.shell("squeue -h -t running -o %i")
    before_the_kill(pids)
    guest.run("kill", "-9", pids[1])
    job.wait()
    guest.await_true('test -z "$(squeue -h)"')
    logged = [each["MESSAGE"] for each in guest.journal("SYSLOG_IDENTIFIER=rankwatch-epilog")]
    own = [each for each in logged if each.startswith(f"job {number}:")]
    return pids, own, guest.shell("sinfo -h -o %T")


@pytest.mark.usefixtures("slurm_with_epilog")
def test_epilog_logs_the_verdict_and_drains_only_a_faulty_node(guest):
    pids, (verdict,), state = run_and_kill(guest)
    assert f"Rank 1 (pid {pids[1]}) was killed by kill" in verdict
    assert state == "idle"

    def fail_a_gpu(pids):
        log_xid(guest, "0000:01:00", f"95, pid={pids[1]}, name=python, Uncontained: FBHUB")
        guest.await_report(pids[1], lambda report: any(each["gpus"] for each in report["findings"]))

    _, (verdict, draining), state = run_and_kill(guest, fail_a_gpu)
    assert "(Xid 95). The cause is the hardware." in verdict
    assert ("draining this node" in draining, state) == (True, "drained")


def test_checkpoint_is_saved_on_the_warning_with_no_daemon_and_no_root(guest):
    script = copy_example(guest, "checkpoint_on_warning.py")
    folder = guest.shell("mktemp -d", user="alice")
    job = guest.run(
        *guest.scope("leaky", "MemoryMax=140M", "MemorySwapMax=0"),
        *("runuser", "-u", "alice", "--", "env", "-C", folder, "RANKWATCH_SOCKET=/absent"),
        *(f"RANKWATCH_STATE_DIR={folder}", "PATH=/opt/rankwatch/bin:/usr/bin"),
        *("rankwatch", "run", "--", "python", script),
        check=False,
    )
    assert job.returncode == os.EX_TEMPFAIL, job.stderr
    assert "rankwatch: At this rate the job reaches the 140 MiB memory limit" in job.stderr
    step = json.loads(guest.shell(f"cat {folder}/checkpoint.json"))["step"]
    assert f"saved step {step};" in job.stdout
