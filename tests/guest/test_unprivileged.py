"""A rented container: no capability, no kernel log, no daemon on the host, and Yama's scope 1."""

import json
import shlex

import pytest

from support.managers import CONTAINER, VOLUME, in_container
from support.reports import MIB, rank
from support.waiting import wait_until

LIMIT = {"memory": {"limit": 200 * MIB, "swap": 200 * MIB}}
RUN = ["rankwatch", "run", "--"]


@pytest.fixture(autouse=True)
def like_ubuntu(guest, daemon_log_is_clean):
    guest.shell(f"rm -rf {VOLUME}; sysctl -q kernel.yama.ptrace_scope=1")
    yield
    guest.shell(f"runc delete --force {CONTAINER}; sysctl -q kernel.yama.ptrace_scope=0")


def ask_in_a_new_container(guest, *question, uid=0):
    return guest.run(*in_container(guest, "rankwatch", *question, uid=uid)).stdout


def latest_failure(guest, uid=0):
    text = ask_in_a_new_container(guest, "why", uid=uid)
    print(text)
    assert len(text.splitlines()) <= 24
    report = json.loads(ask_in_a_new_container(guest, "why", "--json", uid=uid))
    return report, report["root_cause"], " ".join(text.split())


def creep(guest, uid=0, resources=LIMIT):
    command = [*RUN, *guest.toy_job("creep", "--hold", 15, program="hungry")]
    job = guest.start(*in_container(guest, *command, uid=uid, resources=resources))
    pids = job.ready()
    job.wait()
    return job, pids


def check_creep(guest, uid, runs):
    for _ in range(runs):
        job, pids = creep(guest, uid)
        assert "was killed by the kernel: its container" in job.stderr, job.stderr
    launch_line = job.stderr.split("\n")[0]
    assert ("cannot see signal senders" in launch_line, "stacks" in launch_line) == (True, False)
    report, root, text = latest_failure(guest, uid)
    assert (report["tier"], root["cause"], root["confidence"]) == (
        "procfs",
        "oom_cgroup",
        "inferred",
    )
    assert (root["rank"], root["pid"], root["sender"]) == (1, pids[1], None)
    assert (root["memory"]["limit"], root["memory"]["pattern"]) == (200 * MIB, "leak")
    assert "its container ran out of memory (OOM) at its limit of 200 MiB" in text
    assert root["stack"][-1]["file"].endswith("hungry.py") and "(sampled " in text
    assert report["job"]["warnings"][0]["limit"] == 200 * MIB
    assert "more memory only delays the kill" in text
    assert rank(report, 0)["caused_by"] == root["id"]
    return text


def test_creep(guest):
    check_creep(guest, uid=0, runs=1)


def test_creep_for_the_third_time_as_an_ordinary_user(guest):
    assert "died this way 3 times, each time about" in check_creep(guest, uid=1000, runs=3)


def test_watcher_is_killed_with_its_container(guest):
    _, pids = creep(guest, resources=LIMIT | {"unified": {"memory.oom.group": "1"}})
    report, root, text = latest_failure(guest)
    assert (root["cause"], root["confidence"], root["pid"]) == ("oom_cgroup", "inferred", pids[1])
    assert (report["final"], root["exit"]["signal"]) == (True, None)
    assert "together with rankwatch: its container ran out of memory (OOM) at its limit" in text
    assert root["memory"]["pattern"] == "leak"


def check_kill_after_anothers_oom_kill(guest):
    command = [*RUN, *guest.toy_job("--wait-to-be-stopped")]
    job = guest.start(*in_container(guest, *command, resources=LIMIT))
    victim = job.ready()[1]
    inside = ["runc", "exec", CONTAINER]
    assert guest.run(*inside, "tail", "/dev/zero", check=False).returncode == 137
    ranks = json.loads(guest.run(*inside, "rankwatch", "ps", "--json").stdout)
    assert [each["cause"] for each in ranks] == ["running"] * 3
    guest.run(*inside, "kill", "-9", victim)
    job.wait()
    _, root, _ = latest_failure(guest)
    assert (root["cause"], root["pid"]) == ("unknown", victim)


def test_kill_is_not_taken_for_an_earlier_oom_kill_in_the_container(guest):
    check_kill_after_anothers_oom_kill(guest)


def test_container_that_is_killed_from_outside_is_not_called_an_oom_kill(guest):
    command = [*RUN, *guest.toy_job("--hold", 50)]
    resources = LIMIT | {"unified": {"memory.oom.group": "1"}}
    job = guest.start(*in_container(guest, *command, resources=resources))
    job.ready()
    guest.await_true(f"runc exec {CONTAINER} rankwatch ps | grep -c MiB | grep -qx 3")
    guest.run("runc", "kill", CONTAINER, "KILL")
    job.wait()
    assert latest_failure(guest)[1]["cause"] == "unknown"


def test_daemon_started_by_hand(guest):
    job = shlex.join(map(str, guest.toy_job("creep", program="hungry")))
    script = (
        "mkfifo /tmp/log; rankwatch daemon 2>/tmp/log & exec 3</tmp/log; grep -m1 listening <&3;"
        f"rm /tmp/log; {job}; rankwatch why --json >&2; kill $!; wait; cat <&3"
    )
    ran = guest.run(*in_container(guest, "sh", "-c", script, resources=LIMIT))
    root = json.loads(ran.stderr[ran.stderr.index('{\n  "schema"') :])["root_cause"]
    assert (root["cause"], root["rank"]) == ("oom_cgroup", 1)
    assert ("(tier procfs)" in ran.stdout, "cannot" in ran.stdout) == (True, False)


def test_doctor(guest):
    print(text := ask_in_a_new_container(guest, "doctor"))
    assert "`rankwatch run` gets the procfs tier" in text
    assert "ptrace" in text.partition("Missing")[0]
    assert "OOM counter" in text.partition("Missing")[0]
    assert guest.ask("doctor", user="alice")["daemon"]["tier"] == "libbpf"


def test_stacks_of_a_running_job_from_another_terminal(guest):
    alone = {"user": "alice", "env": {"RANKWATCH_SOCKET": "/none"}}
    job = guest.start(*RUN, *guest.job("deep"), 3, **alone)
    ready = job.expect("ready")[-1]
    assert guest.run("head", "-c0", f"/proc/{ready['pid']}/mem", check=False, **alone).returncode

    def stacks():
        asked = guest.run("rankwatch", "stacks", "--json", check=False, **alone)
        return asked.returncode == 0 and json.loads(asked.stdout)

    assert wait_until(stacks, "the job to be stored")[0]["groups"][0]["stack"] == ready["main"]
    guest.run("kill", ready["pid"])
    job.wait()


def test_denied_stacks_are_said_to_be(guest):
    guest.shell("sysctl -q kernel.yama.ptrace_scope=2")
    assert "docker run --cap-add SYS_PTRACE" in ask_in_a_new_container(guest, "doctor")
    assert "stacks (ptrace is denied)" in guest.run(*in_container(guest, *RUN, "true")).stderr


@pytest.mark.torch
def test_stall_without_stacks(guest):
    guest.shell("sysctl -q kernel.yama.ptrace_scope=2")
    guest.shell("echo 'stall_seconds = 5' > /var/tmp/stall.toml")
    alone = {"RANKWATCH_SOCKET": "/none", "RANKWATCH_CONFIG": "/var/tmp/stall.toml"}
    command = [
        *guest.job("launch"),
        2,
        "/opt/torch/bin/python",
        f"{guest.jobs}/hanging.py",
        "sleep",
    ]
    job = guest.start(*RUN, *command, user="alice", env=alone)
    job.expect("acting")
    stall = wait_until(lambda: guest.ask("jobs", user="alice", env=alone)[0]["stall"], "a stall")
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == ("hang_blocked", [1], [0])
    assert "stack" in stall["missing"][0]


@pytest.mark.slow
def test_cgroup_v1(guest):
    if guest.kernel != "6.1":
        pytest.skip("this kernel is built without the memory controller of cgroup v1")
    guest.kernel_options = "systemd.unified_cgroup_hierarchy=0"
    try:
        guest.start_afresh()
        guest.shell("test -d /sys/fs/cgroup/memory; sysctl -q kernel.yama.ptrace_scope=1")
        check_creep(guest, uid=0, runs=1)
        check_kill_after_anothers_oom_kill(guest)
    finally:
        guest.kernel_options = ""
        guest.start_afresh()
