"""Real torchrun with gloo, under real probes."""

import json
import os
import signal
import socket

import pytest

from support.catalogue import small_tmpfs
from support.machine import free_port
from support.reports import MIB, assert_follows_root, launcher, rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")
FAULT_ADDRESS = 0xDEAD0


def start(host, *options, **settings):
    # The peer exits the moment its collective fails, which often misleads torchrun.
    job = host.watch(*host.torchrun(*options, "--exit-at-once", **settings))
    return job, job.ready()


def test_sigkill_from_a_sender_that_exits_at_once(host):
    job, pids = start(host, "--hold", 200)
    sender = host.start("/bin/kill", "-9", pids[1])
    report = host.report(job)

    root = root_cause(report, "killed_by_process", pids[1])
    assert (root["rank"], root["local_rank"], root["confidence"]) == (1, 1, "observed")
    assert (root["exit"]["signal"], root["exit"]["code"]) == ("SIGKILL", None)
    assert root["sender"]["pid"] == sender.pid
    assert root["sender"]["uid"] == os.getuid()
    assert root["sender"]["exe"] == os.path.realpath("/bin/kill")
    assert root["sender"]["cmdline"] == f"/bin/kill -9 {pids[1]}"
    assert root["sender"]["ancestors"][0]["pid"] == os.getpid()
    assert 200 * MIB < root["memory"]["anon"] < 600 * MIB
    assert_follows_root(report, rank(report, 0))
    assert launcher(report)["caused_by"] == root["id"]
    assert (report["tier"], report["final"], job.wait()) == ("libbpf", True, 1)
    assert (report["job"]["launcher"], report["job"]["world_size"]) == ("torchrun", 2)
    assert f"Rank 1 (pid {pids[1]}) was killed by kill (pid {sender.pid}" in job.stderr

    asked = host.ask("why", pids[1])
    assert asked == report | {"subject": root["id"]}
    assert host.ask("why")["job"]["id"] == report["job"]["id"]
    assert len(host.ask("jobs")) == 1


@pytest.mark.full
def test_sigkill_by_pidfd(host):
    job, pids = start(host)
    signal.pidfd_send_signal(os.pidfd_open(pids[1]), signal.SIGKILL)
    assert (
        root_cause(host.report(job), "killed_by_process", pids[1])["sender"]["pid"] == os.getpid()
    )


@pytest.mark.full
def test_sigterm_is_not_taken_for_teardown_or_sigkill(host):
    job, pids = start(host)
    os.kill(pids[1], signal.SIGTERM)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", pids[1])["exit"]["signal"] == "SIGTERM"
    assert_follows_root(report, rank(report, 0))


@pytest.mark.full
def test_segfault_has_its_address(host):
    job, pids = start(host, "segfault_in_thread", "--faulthandler")
    os.kill(pids[1], signal.SIGUSR1)
    report = host.report(job)
    root = root_cause(report, "segfault", pids[1])
    assert (root["fault"]["address"], root["fault"]["code"]) == (FAULT_ADDRESS, "SEGV_MAPERR")
    assert root["sender"] is None
    assert_follows_root(report, rank(report, 0))


def test_exception_is_the_cause_although_its_peer_exits_first(host):
    job, pids = start(host, "raise_and_linger")
    os.kill(pids[1], signal.SIGUSR1)
    report = host.report(job)
    root = root_cause(report, "python_exception", pids[1])
    assert (root["exception"]["type"], root["exit"]["signal"]) == ("ValueError", "SIGTERM")
    assert (root["stack"][0]["function"], root["confidence"]) == ("raise_error", "observed")
    assert rank(report, 0)["cause"] == "peer_lost"


@pytest.mark.full
def test_torch_save_on_a_full_disk(host):
    job = host.watch(*small_tmpfs("/mnt")(host), *host.torchrun("torch_save_to_full_folder"))
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    root = root_cause(host.report(job), "disk_full", pids[1])
    assert "could not write /mnt/model.pt: /mnt is full" in root["summary"]
    assert root["phase"]["name"] == "saving"


@pytest.mark.full
def test_port_in_use(host):
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        report = host.report(host.watch("torchrun", "--master-port", port, host.jobs / "rank.py"))
    assert report["root_cause"]["cause"] == "python_exception"
    assert "--master-port" in report["root_cause"]["advice"][0]


@pytest.mark.full
def test_two_jobs_at_once_behind_wrapper_shells(host):
    host.start_daemon()
    wrapped = ["--no-python", "bash", "-c", f"python {host.jobs}/rank.py; exit $?"]
    jobs = [host.start("torchrun", "--standalone", "--nproc-per-node", 2, *wrapped) for _ in "ab"]
    first, second = (job.ready() for job in jobs)
    os.kill(first[1], signal.SIGKILL)
    jobs[0].wait()
    root_cause(host.ask("why", first[0]), "killed_by_process", first[1])
    assert [row["pid"] for row in host.ask("ps") if row["role"] == "rank"] == [second[0], second[1]]
    assert sorted(row["state"] for row in host.ask("jobs")) == ["failed", "running"]


@pytest.mark.full
def test_rank_that_leaves_first_is_blamed_although_its_peer_exits_first(host):
    job, pids = start(host, "leave_slowly")
    os.kill(pids[1], signal.SIGUSR1)
    report = host.report(job)
    assert f"local_rank: 0 (pid: {pids[0]})" in job.stderr  # torchrun blames the peer
    assert root_cause(report, "unknown", pids[1])["exit"]["signal"] == "SIGTERM"
    assert rank(report, 0)["cause"] == "peer_lost"


@pytest.mark.full
def test_signal_to_run_is_credited_to_its_sender(host):
    job, _ = start(host, "--wait-to-be-stopped")
    os.kill(job.pid, signal.SIGTERM)
    report = host.report(job)
    root = root_cause(report, "killed_by_process", launcher(report)["pid"])
    assert (root["sender"]["pid"], root["confidence"]) == (os.getpid(), "observed")
    assert {rank(report, number)["cause"] for number in (0, 1)} == {"launcher_teardown"}


@pytest.mark.full
def test_restart_is_a_new_attempt_of_the_same_job(host):
    job, first = start(host, ranks=2, launcher_options=["--max-restarts", 1])
    os.kill(first[0], signal.SIGKILL)
    second = job.ready(4)
    os.kill(second[1], signal.SIGKILL)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", second[1])["attempt"] == 1
    assert rank(report, 0, attempt=0)["cause"] == "killed_by_process"


def test_healthy_job_that_handles_signals_and_kills_its_helpers(host):
    job, pids = start(host, "kill_helpers", "--steps", 300, "--survive", "SIGTERM")
    os.kill(pids[1], signal.SIGTERM)
    job.expect("survived")
    report = host.report(job)
    assert (job.wait(), report["root_cause"], report["job"]["state"]) == (0, None, "completed")
    assert [each["cause"] for each in report["findings"]] == ["completed"] * 3
    assert "rankwatch" not in job.stderr
    assert host.run("rankwatch", "why", check=False).returncode == 1


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("segfault", "segfault"),
        pytest.param("leave_then_exit", "exit_status", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_peer_on_another_node(host, action, cause):
    port = free_port()
    nodes = [
        host.start(
            "rankwatch", "run", "--report", f"node-{node}.json", "--", "torchrun", "--nnodes", 2,
            "--node-rank", node, "--master-addr", "127.0.0.1", "--master-port", port,
            host.jobs / "rank.py", action,
        )
        for node in range(2)
    ]  # fmt: skip
    pids = [node.ready(1)[number] for number, node in enumerate(nodes)]
    os.kill(pids[1], signal.SIGUSR1)
    nodes[0].wait()
    if action == "leave_then_exit":
        os.kill(pids[1], signal.SIGUSR2)
    nodes[1].wait()
    here, there = (json.loads((host.folder / f"node-{node}.json").read_text()) for node in range(2))
    assert "on another node" in root_cause(here, "peer_lost", pids[0])["summary"]
    root_cause(there, cause, pids[1])
