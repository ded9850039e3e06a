"""Real Slurm with two nodes and accounting in the guest, and the shipper's own unit."""

import os
import shlex
import shutil
import tempfile

import pytest

from support.fleet import Fleet
from support.guest import Guest
from support.guest_image import checkout_disk, cluster_image
from support.machine import CHECKOUT
from support.managers import SLURM_BASICS, SLURM_CGROUPS
from support.reports import MIB, functions, one_screen, rank, root_cause
from support.requirements import unavailable
from support.waiting import wait_until

pytestmark = [pytest.mark.timeout(900, func_only=True), pytest.mark.xdist_group("slurm")]
NODES = ["gpu01", "gpu02"]
DATABASE = "127.0.0.1:5432"
FILES = {
    "slurm.conf": f"""{SLURM_BASICS}\
SlurmdSpoolDir=/var/lib/slurm/%n
SlurmdPidFile=/run/slurmd-%n.pid
DefMemPerNode=500
MessageTimeout=60
AccountingStorageType=accounting_storage/slurmdbd
Epilog=/etc/slurm/epilog
NodeName=gpu01 NodeHostname=guest Port=17001 CPUs=2 RealMemory=800
NodeName=gpu02 NodeHostname=guest Port=17002 CPUs=2 RealMemory=800
PartitionName=all Nodes=ALL Default=YES
""",
    "cgroup.conf": SLURM_CGROUPS,
    "slurmdbd.conf": "DbdHost=localhost\nSlurmUser=root\nStorageUser=root\n"
    "StorageType=accounting_storage/mysql\n",
    # Both nodes are one machine, so each has to be told of its own daemon.
    "epilog": """#!/bin/sh
export RANKWATCH_HOST=$SLURMD_NODENAME RANKWATCH_SOCKET=/run/$SLURMD_NODENAME.socket
exec /opt/rankwatch/epilog.sh 2>>/var/log/epilog.log
""",
}


@pytest.fixture(scope="module")
def guest_node(wheel, postgres, tmp_path_factory):
    if os.geteuid() != 0 or not shutil.which("qemu-system-x86_64"):
        unavailable("the guest needs root and QEMU")
    files = [CHECKOUT / "deploy/slurm/epilog.sh"]
    disk = checkout_disk(wheel, tmp_path_factory.mktemp("slurm"), files, extra="fleet")
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        machine = Guest(cluster_image(), [disk], "6.12", folder)
        try:
            machine.start_afresh()
            machine.forward(DATABASE, postgres.port)
            yield machine
        finally:
            machine.stop()


@pytest.fixture(scope="module")
def slurm(guest_node):
    node = guest_node
    node.run("systemctl", "stop", "rankwatch")
    for name, text in FILES.items():
        node.shell(f"printf %s {shlex.quote(text)} > /etc/slurm/{name}")
    node.shell(
        "chmod 600 /etc/slurm/slurmdbd.conf; chmod 755 /etc/slurm/epilog;"
        "systemctl start munge mariadb; systemd-run --unit=accounting slurmdbd -D"
    )
    node.await_true("sacctmgr -n list cluster")
    node.run("systemd-run", "--unit=controller", "slurmctld", "-D")
    for name in NODES:
        node.run("systemd-run", f"--unit={name}", "--property=Delegate=yes", "slurmd", "-DN", name)
        slurmd = node.shell(f"systemctl show --value -p MainPID {name}")
        variables = [f"--setenv={key}={value}" for key, value in on(name).items()]
        daemon = ["rankwatch", "daemon", "--under", slurmd]
        node.run(
            "systemd-run", f"--unit=watch-{name}", "--service-type=notify", *variables, *daemon
        )
    node.await_true("sinfo -hN -o %T | grep -c idle | grep -qx 2")
    return node


def on(name):
    return {
        "RANKWATCH_HOST": name,
        "RANKWATCH_SOCKET": f"/run/{name}.socket",
        "RANKWATCH_STATE_DIR": f"/var/lib/rankwatch-{name}",
    }


def submit(slurm, script, *options):
    command = ["sbatch", "--parsable", *options, f"--wrap={script}"]
    return slurm.run(*command, user="alice").stdout.strip()


def comment_on(slurm, job):
    slurm.await_true('test -z "$(squeue -h)"')
    print(slurm.shell("tail -n 30 /var/log/epilog.log /home/alice/slurm-*.out"))
    return slurm.shell(f"sacct -nPX -j {job} -o admincomment").lower()  # as sacctmgr 22.05 does


def test_shipper_as_a_service(guest_node, host, postgres):
    fleet, node = Fleet(host, postgres), guest_node
    url = postgres.url("guest", "rankwatch_node", address=DATABASE)
    node.shell(
        "mkdir -p /etc/rankwatch; umask 77;"
        f"echo RANKWATCH_FLEET_URL={url} > /etc/rankwatch/fleet.env;"
        "systemctl enable --now rankwatch-fleet"
    )
    node.shell("echo 1 / 0 > train.py; ! python train.py", user="alice")
    alice = fleet.as_role("alice", "rankwatch_reader")
    wait_until(lambda: any(job["cause"] for job in fleet.ask("jobs", env=alice)), "her failure")
    (job,) = fleet.ask("jobs", env=alice)
    assert (job["user"], job["cause"]) == ("alice", "python_exception")
    status = node.shell("cat /proc/$(systemctl show --value -p MainPID rankwatch-fleet)/status")
    assert "Uid:\t0\t" not in status and "CapEff:\t0000000000000000" in status
    assert node.ask("jobs", user="bob") == []
    node.run("systemctl", "disable", "--now", "rankwatch-fleet")
    assert "rankwatch:" not in node.shell("journalctl -qu rankwatch-fleet -o cat")


def test_oom_kill_on_the_second_node_after_both_stores_are_gone(slurm, host, postgres):
    fleet = Fleet(host, postgres)
    launcher = f"python {slurm.jobs}/launch_node.py $SLURM_NODEID 2 1 127.0.0.2:29500"
    second_waits = (
        "[ $SLURM_NODEID = 0 ] || until grep -qs launched slurm-*.out; do sleep 0.2; done"
    )
    task = f"{second_waits}; exec {launcher} python {slurm.jobs}/rank.py allocate"
    job = submit(slurm, f"srun sh -c {shlex.quote(task)}", "--nodes=2", "--mem=200")
    output = f"/home/alice/slurm-{job}.out"
    slurm.await_true(f"grep -c '\"ready\"' {output} | grep -qx 2")
    victim = rank(slurm.ask("why", "--job", job, env=on("gpu02"), user="alice"), 1)["pid"]
    slurm.run("kill", "-USR1", victim)

    said = f"Slurm job {job} ran out of memory (OOM) at its limit of 200 MiB"
    comment = comment_on(slurm, job)
    assert comment.startswith(f"gpu02: rank 1 (pid {victim})") and said.lower() in comment
    last = slurm.shell(f"cat {output}").rpartition("--- rankwatch")[2]
    assert last.startswith(f": job {job} failed on gpu02") and said in " ".join(last.split())
    assert slurm.shell(f"stat -c %U {output}; cat /var/log/epilog.log") == "alice"

    for name in NODES:
        url = postgres.url(name, "rankwatch_node", address=DATABASE)
        slurm.await_true(f"RANKWATCH_SOCKET=/run/{name}.socket rankwatch ps | grep -q 'No jobs'")
        slurm.run(
            "rankwatch", "fleet", "ship", "--once", env=on(name) | {"RANKWATCH_FLEET_URL": url}
        )
        slurm.shell(f"rm {on(name)['RANKWATCH_STATE_DIR']}/rankwatch.db*")
    alice = fleet.as_role("alice", "rankwatch_reader")
    for name in (job, f"{job}.0"):
        report = fleet.ask("why", "--job", name, env=alice)
        root = root_cause(report, "oom_cgroup", victim)
        assert (root["host"], root["rank"], root["memory"]["limit"]) == ("gpu02", 1, 200 * MIB)
        assert functions(root) == ["allocate", "<module>"]
        assert rank(report, 0)["caused_by"] == root["id"]


def test_array_task_that_lies_about_its_id_and_prints_an_escape(slurm):
    error = r"raise ValueError('\033[2J\"; drop | it\'s')"
    slurm.shell(f"printf %s {shlex.quote(error)} > bad.py", user="alice")
    script = "[ $SLURM_ARRAY_TASK_ID = 4 ] || { python bad.py; SLURM_JOB_ID=999 python bad.py; }"
    job = submit(slurm, script, "--array=3-4", "--nodelist=gpu01", "--mem=300")
    assert "valueerror" in comment_on(slurm, f"{job}_3")
    assert comment_on(slurm, f"{job}_4") == ""
    verdict = slurm.shell(f"cat /home/alice/slurm-{job}_3.out").rpartition("--- rankwatch")[2]
    assert "ValueError" in verdict and "\x1b" not in verdict

    here = {"env": on("gpu01"), "user": "alice"}
    for name in (job, f"{job}_3"):
        assert slurm.ask("why", "--job", name, **here)["job"]["slurm_array"] == f"{job}_3"
    assert slurm.run("rankwatch", "why", "--job", "999", check=False, **here).returncode == 1
    assert f" {job}_3 " in slurm.run("rankwatch", "jobs", **here).stdout
    assert f"(Slurm {job}_3)" in one_screen(slurm, "--job", job, **here)


def test_epilog_writes_only_where_the_user_may(slurm):
    slurm.shell("echo kept > /etc/precious; echo 1 / 0 > /tmp/zero.py")
    job = submit(slurm, "ln -sf /etc/precious out; python /tmp/zero.py", "--output=out")
    assert "zerodivisionerror" in comment_on(slurm, job)
    assert slurm.shell("cat /etc/precious; sinfo -hN -o %T").split() == ["kept", "idle", "idle"]
