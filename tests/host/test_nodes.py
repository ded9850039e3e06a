"""`why --hosts` on real jobs across network namespaces, through real sshd."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support.cluster import PATIENCE, Cluster, find_sshd, states
from support.reports import assert_follows_root, functions, one_screen, rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")
RANKWATCH = Path(sys.executable).with_name("rankwatch")
UNINSTALLED = (
    f"exec unshare -m sh -c 'mount --bind /dev/null {RANKWATCH}; eval \"$SSH_ORIGINAL_COMMAND\"'"
)


@pytest.fixture
def nodes(host):
    def make(count):
        names = [f"gpu{number + 1:02}" for number in range(count)]
        return Cluster(host, host.folder / "cluster", find_sshd(), names)

    return make


def fail(job, number):
    os.kill(job.pids[number], signal.SIGUSR1)
    job.wait()
    return job.pids[number]


def test_crash_on_one_of_three_nodes_whose_clocks_differ(nodes):
    cluster = nodes(3)
    noise = r"printf 'Welcome\n{\"not\": 1}\nno newline'; echo quota >&2"
    cluster.set_up("gpu01", clock_ahead=-3600)
    cluster.set_up("gpu03", clock_ahead=90)
    cluster.start_daemon("gpu02")
    job = cluster.launch("segfault", each=2, gpu02=[], master="localhost")
    pid = fail(job, 5)
    # A slow login is no offset.
    cluster.set_up("gpu02", login=f"sleep 1; {noise}")

    report = cluster.ask("why", *cluster.hosts())
    root = root_cause(report, "segfault", pid)
    assert (root["host"], root["rank"], root["confidence"]) == ("gpu03", 5, "observed")
    assert "segfault" in functions(root)
    assert [sorted(each["ranks"]) for each in report["nodes"]] == [
        [0, 1], [2, 3], [4, 5],
    ]  # fmt: skip
    for node, ahead in zip(report["nodes"], (-3600, 0, 90), strict=True):
        assert abs(node["clock_offset"] - ahead) <= node["clock_uncertainty"] + 1e-5
    assert_follows_root(report, rank(report, 0))
    assert report["findings"][0] == root
    assert all(each.keys() == root.keys() for each in report["findings"])

    text = one_screen(cluster, *cluster.hosts())
    assert text.startswith(f"Rank 5 (pid {pid} on gpu03)")
    assert "gpu[01-03]: ranks 0-5" in text
    assert "gpu01 is 60 min behind" in text
    by_pid = one_screen(cluster, job.pids[0], *cluster.hosts())
    assert "failed after it lost its connection to rank 5 on gpu03. This was caused by:" in by_pid


@pytest.mark.full
def test_runs_of_one_command_are_kept_apart_in_a_shared_home(nodes):
    cluster = nodes(2)
    for name in cluster.names:
        cluster.set_up(name, store="home")
    first = fail(cluster.launch("segfault"), 0)
    earlier = cluster.ask("why", *cluster.hosts())
    second = fail(cluster.launch("raise_error"), 1)

    cluster.write("hostfile", "# DeepSpeed's\r\ngpu01 slots=1\r\ngpu02 slots=1\r\n")
    report = cluster.ask("why", "--hostfile", cluster.folder / "hostfile", *PATIENCE)
    assert root_cause(report, "python_exception", second)["host"] == "gpu02"
    assert len(report["findings"]) == 4
    victim = earlier["nodes"][1]["jobs"][0][:8]
    allocation = {"SLURM_JOB_NODELIST": "gpu[01-02]"}
    report = cluster.ask("why", "--job", victim, "--hosts", *PATIENCE, env=allocation)
    assert root_cause(report, "segfault", first)["host"] == "gpu01"
    assert len(report["findings"]) == 4

    # What a node has left in the store speaks for it.
    cluster.unplug("gpu02")
    report = cluster.ask("why", *cluster.hosts())
    root_cause(report, "python_exception", second)
    assert states(report) == {"gpu01": "in_job", "gpu02": "silent"}


@pytest.mark.full
def test_later_failure_on_one_node_is_another_job(nodes):
    cluster = nodes(2)
    first = fail(cluster.launch("segfault"), 1)
    later = fail(cluster.launch("raise_error", names=["gpu01"]), 0)

    report = cluster.ask("why", *cluster.hosts())
    root_cause(report, "python_exception", later)
    assert states(report) == {"gpu01": "in_job", "gpu02": "no_such_job"}
    other = report["nodes"][1]["other_job"][:8]
    assert f"another failure on gpu02: see --job {other}" in one_screen(cluster, *cluster.hosts())
    report = cluster.ask("why", "--job", other, *cluster.hosts())
    root_cause(report, "segfault", first)
    assert_follows_root(report, rank(report, 0))

    # An unknown host key brings no prompt, and a node needs no ssh to ask itself.
    asking = f"rm {cluster.folder}/.ssh/known_hosts; rankwatch why --hosts gpu01,gpu02"
    text = cluster.on("gpu01", "sh", "-c", asking).process.communicate()[0].decode()
    assert "gpu02: ssh failed (Host key verification failed)" in text
    assert text.startswith(f"Rank 0 (pid {later} on gpu01) raised")


@pytest.mark.full
def test_silent_node_is_the_suspect_only_if_its_ranks_are_missing(nodes):
    cluster = nodes(3)
    pid = fail(cluster.launch("segfault", names=["gpu01", "gpu02"]), 1)
    cluster.unplug("gpu03")
    report = cluster.ask("why", *cluster.hosts())
    root_cause(report, "segfault", pid)
    assert [(each["state"], each["suspect"]) for each in report["nodes"]][2] == ("silent", False)

    cluster.unplug("gpu02")
    report = cluster.ask("why", "--hosts", "gpu[01-02]", *PATIENCE)
    root = root_cause(report, "unknown", None)
    assert (root["host"], root["rank"], root["confidence"]) == ("gpu02", 1, "inferred")
    assert_follows_root(report, rank(report, 0))
    text = one_screen(cluster, *cluster.hosts())
    assert "has lost rank 1, and 2 nodes do not answer: gpu[02-03]" in text


@pytest.mark.full
def test_each_way_of_not_answering_is_named(nodes):
    cluster = nodes(7)
    pid = fail(cluster.launch("segfault", names=["gpu01"]), 0)
    (elsewhere := cluster.folder / "bin").mkdir()
    shutil.copy(RANKWATCH, elsewhere)
    cluster.set_up("gpu01", login=f"PATH=$PATH:{elsewhere}; {UNINSTALLED}")
    cluster.set_up("gpu02", login=UNINSTALLED)
    cluster.set_up("gpu03", login="exec cat /dev/zero")
    cluster.set_up("gpu04", login=r"printf '\033[2Jbroken\n' >&2; exit 9")
    cluster.set_up("gpu05", login="echo 'rankwatch/1 reply [1, 2'; exit")
    with open(cluster.folder / ".ssh/config", "a") as config:
        config.write("Host gpu06\nUser stranger\n")

    report = cluster.ask("why", *cluster.hosts("typo"))
    root_cause(report, "segfault", pid)
    assert list(states(report).values()) == [
        "in_job", "no_rankwatch", "bad_reply", "bad_reply", "bad_reply", "ssh_failed",
        "no_records", "ssh_failed",
    ]  # fmt: skip
    reasons = [each["reason"] for each in report["nodes"]]
    assert reasons[2] == "it sent over 16 MiB"
    assert reasons[5].startswith("Permission denied")
    assert reasons[7].startswith("Could not resolve")
    text = one_screen(cluster, "--hosts", "gpu[01-02,04]", *PATIENCE)
    assert r"gpu02: rankwatch was not found gpu04: no usable reply (\x1b[2Jbroken)" in text

    unknown = cluster.run("rankwatch", "why", 1, "--hosts", "gpu[01-02]", *PATIENCE, check=False)
    assert (unknown.returncode, unknown.stdout) == (1, "")
    assert "no node has a record of pid 1. gpu02: rankwatch was not found; gpu01" in unknown.stderr
    os.kill(cluster.sshd["gpu07"], signal.SIGSTOP)
    hung = cluster.run("rankwatch", "why", "--hosts", "gpu07", "--timeout", 1, check=False)
    assert hung.returncode == 3
    assert "gpu07: no answer (no reply within 1 s)" in hung.stderr


@pytest.mark.full
def test_node_that_has_finished_early(nodes):
    cluster = nodes(2)
    job = cluster.launch("finish_early")
    fail(job, 1)
    root = root_cause(cluster.ask("why", *cluster.hosts()), "peer_lost", job.pids[0])
    assert root["summary"].endswith("failed after rank 1 on gpu02 had finished and exited.")


def hang(cluster, *options, each=1):
    cluster.write("config.toml", "stall_seconds = 1.5\nsample_seconds = 0.2\n")
    job = cluster.launch_torchrun("hanging", *options, each=each)
    job.nodes[1].expect("acting")
    return job


@pytest.mark.parametrize(
    ("action", "each", "cause"),
    [
        ("sleep", 1, "hang_blocked"),
        ("spin", 1, "hang_straggler"),
        ("sleep", 2, "hang_blocked"),
    ],
)
@pytest.mark.full
def test_stall_on_another_node(nodes, action, each, cause):
    cluster = nodes(2)
    late = 2 * each - 1
    job = hang(cluster, action, "--ranks", late, each=each)

    def all_wait(report):
        return report["job"]["stall"] and len(report["job"]["stall"]["waiting"]) == late

    report = cluster.await_answer(all_wait)
    stall = report["job"]["stall"]
    assert (stall["cause"], stall["ranks"], report["root_cause"]) == (cause, [late], None)
    assert action in functions(rank(report, late))
    text = one_screen(cluster, *cluster.hosts())
    assert text.startswith(f"Rank {late} (pid {job.pids[late]} on gpu02) is")
    assert "on gpu01 wait" in text


@pytest.mark.full
def test_timeout_names_the_rank_on_the_other_node(nodes):
    cluster = nodes(2)
    job = hang(cluster, "sleep", "--timeout", 3)
    job.nodes[0].wait()
    report = cluster.ask("why", *cluster.hosts())
    root = root_cause(report, "hang_blocked", job.pids[1])
    assert (rank(report, 0)["cause"], rank(report, 0)["caused_by"]) == (
        "collective_timeout",
        root["id"],
    )
    assert "rank 0 on gpu01 timed out" in one_screen(cluster, *cluster.hosts())


@pytest.mark.full
def test_node_that_drops_off_the_network_under_a_running_job(nodes):
    cluster = nodes(2)
    hang(cluster, "idle", "--seconds=0")
    cluster.unplug("gpu02")
    report = cluster.await_answer(lambda report: report["job"]["stall"])
    assert [each["suspect"] for each in report["nodes"]] == [False, True]
    assert report["avoid_node"] is True
    assert one_screen(cluster, *cluster.hosts()).startswith("Node gpu02 does not answer")
