"""Real hangs of real gloo, and what only looks like one."""

import os
import re
import signal

import pytest

from rankwatch.model.listings import RankRow
from rankwatch.render.listings import render_ranks
from support.machine import free_port
from support.reports import functions, launcher, one_screen, rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")


@pytest.fixture
def host(host):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    host.start_daemon()
    return host


def start(host, *options, torchrun=False, ranks=2):
    command = (host.torchrun if torchrun else host.toy_job)(
        *options, program="hanging", ranks=ranks
    )
    job = host.start(*command)
    pids = job.ready(ranks)
    job.expect("acting")
    return job, pids


def await_stall(host, pid, key="stall"):
    return host.await_report(pid, lambda report: report["job"][key])


def kinds_of_events(host):
    return [each["kind"] for each in host.ask("events")]


def test_blocked_rank_is_named_and_the_stall_clears(host):
    _, pids = start(host, "fill_pipe", torchrun=True, ranks=3)
    report = await_stall(host, pids[0])
    stall = report["job"]["stall"]
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == ("hang_blocked", [1], [0, 2])
    assert (report["job"]["state"], report["root_cause"]) == ("running", None)
    assert functions(rank(report, 1))[0] == "fill_pipe"
    behind, ahead = (rank(report, number)["collective"] for number in (1, 0))
    assert (behind["op"], behind["size"], behind["finished"]) == ("all_reduce", 1024, True)
    assert (ahead["count"], ahead["finished"], ahead["group_size"]) == (
        behind["count"] + 1,
        False,
        3,
    )

    text = one_screen(host)
    assert f"Rank 1 (pid {pids[1]}) is blocked writing to a pipe, which is full" in text
    assert f"while ranks 0, 2 wait in all_reduce #{ahead['count']}" in text
    (event,) = host.ask("events")
    assert (event["kind"], event["rank"], event["pid"]) == ("stall", 1, pids[1])
    listing = host.run("rankwatch", "ps").stdout
    assert (listing.count("stalled"), listing.count("waiting")) == (1, 2)
    assert f"#{behind['count']} all_reduce 1 KiB" in listing

    narrow = render_ranks([RankRow.from_dict(each) for each in host.ask("ps")], 80)
    assert (max(map(len, narrow.splitlines())) <= 80, "all_reduce 1 KiB" in narrow) == (True, True)

    (stacks,) = host.ask("stacks")
    assert [each["ranks"] for each in stacks["groups"]] == [[1], [0, 2]]
    shown = host.run("rankwatch", "stacks", pids[2]).stdout
    print(listing, shown)
    heading = rf"Rank 1 \(pid {pids[1]}\)  <- differs from the other ranks"
    assert re.search(rf"{heading}\n    hanging\.py:\d+ in fill_pipe\n", shown)

    os.kill(pids[1], signal.SIGUSR1)
    host.await_report(pids[0], lambda report: not report["job"]["stall"])
    assert kinds_of_events(host) == ["stall", "stall_cleared"]
    os.kill(pids[2], signal.SIGKILL)
    report = host.await_report(pids[0], lambda report: report["final"])
    assert root_cause(report, "killed_by_process", pids[2])["collective"]["count"] >= ahead["count"]


@pytest.mark.parametrize(
    ("action", "says"),
    [
        ("take_file_lock", "taken.lock, which pid"),
        ("fetch", "blocked waiting for its DataLoader's workers"),
        ("stop_itself", "is stopped by SIGSTOP from python"),
        ("sleep", "is sleeping"),
        ("open_named_pipe", "waiting for data on /tmp/"),
    ],
    ids=lambda each: each.partition(" ")[0],
)
@pytest.mark.full
def test_what_a_rank_is_blocked_on(host, action, says):
    host.start("flock", "--no-fork", "taken.lock", "sh", "-c", "echo; exec sleep 600").read_line()
    _, pids = start(host, action)
    # Starting a worker is work, and can make it a straggler at first.
    host.await_report(
        pids[0], lambda each: (each["job"]["stall"] or {}).get("cause") == "hang_blocked"
    )
    assert says in one_screen(host, pids[0])


@pytest.mark.full
def test_first_rank_of_a_training_job_is_not_an_idle_server(host):
    _, pids = start(host, "read_socket", "--ranks", 0, "--buffers")
    assert await_stall(host, pids[0])["job"]["stall"]["ranks"] == [0]
    text = one_screen(host)
    assert "waiting on a connection to 127.0.0.1:" in text
    assert "rank 1 waits in broadcast" in text


@pytest.mark.full
def test_pause_that_has_cleared_once_is_no_alarm_the_next_time(host):
    job, pids = start(host, "pause_twice")
    host.await_report(pids[0], lambda report: (report["job"]["stall"] or {}).get("seconds", 0) > 3)
    os.kill(pids[1], signal.SIGUSR1)
    job.expect("paused")
    assert (
        "has been slow before" in await_stall(host, pids[0], "waiting")["job"]["waiting"]["summary"]
    )
    assert kinds_of_events(host) == ["stall", "stall_cleared"]


@pytest.mark.full
def test_cache_lock_with_a_living_holder(host):
    script = "while [ ! -e done ]; do echo > part; done; exec sleep 600"
    holder = host.start("flock", "--no-fork", "taken.lock", "sh", "-c", f"echo; {script}")
    holder.read_line()
    _, pids = start(host, "await_download", "--at=start")
    await_stall(host, pids[0], "waiting")
    assert kinds_of_events(host) == []
    (host.folder / "done").touch()
    await_stall(host, pids[0])
    text = one_screen(host)
    assert f"taken.lock, which pid {holder.pid} holds" in text
    assert " rm " not in text


def test_straggler_becomes_the_root_cause_when_its_job_is_ended(host):
    job, pids = start(host, "spin", torchrun=True)
    stall = await_stall(host, pids[0])["job"]["stall"]
    assert (stall["cause"], stall["ranks"]) == ("hang_straggler", [1])
    assert "is still computing" in one_screen(host, pids[1])

    os.kill(job.pid, signal.SIGTERM)
    job.wait()
    report = host.ask("why", pids[0])
    root = root_cause(report, "hang_straggler", pids[1])
    assert (root["time"], functions(root)[0]) == (stall["since"], "spin")
    assert (launcher(report)["cause"], launcher(report)["caused_by"]) == (
        "killed_by_process",
        root["id"],
    )
    assert f"pid {os.getpid()} sent SIGTERM to torchrun" in one_screen(host)


def test_mismatch_names_both_collectives_with_their_lines(host):
    _, pids = start(host, "extra_barrier", torchrun=True)
    stall = await_stall(host, pids[0])["job"]["stall"]
    assert (stall["cause"], stall["confidence"]) == ("hang_mismatch", "observed")
    text = one_screen(host)
    number = rank(host.ask("why"), 0)["collective"]["count"]
    assert f"rank 1 in barrier #{number} at hanging.py:" in text
    assert f"rank 0 in all_reduce #{number} of 1 KiB at hanging.py:" in text


@pytest.mark.parametrize(
    "options",
    [["use_another_group"], ["receive", "--ranks", 0, 1]],
    ids=str,
)
@pytest.mark.full
def test_mismatch_that_the_counts_cannot_show(host, options):
    _, pids = start(host, *options)
    stall = await_stall(host, pids[0])["job"]["stall"]
    one_screen(host)
    assert (stall["cause"], stall["confidence"]) == ("hang_mismatch", "inferred")


@pytest.mark.parametrize(
    ("number", "says"),
    [
        (signal.SIGUSR1, "the link cable0 is down"),
        pytest.param(signal.SIGUSR2, "10.77.0.2 does not answer", marks=pytest.mark.full),
    ],
)
def test_transport_between_two_network_namespaces(host, number, says):
    job = host.start(
        "unshare", "-n", *host.job("two_nodes"), host.jobs / "hanging.py", "idle", "--seconds=0"
    )
    pids = {number: each["pid"] for number, each in job.expect("training", 2).items()}
    os.kill(job.launcher, number)
    stall = await_stall(host, pids[0])["job"]["stall"]
    assert (stall["cause"], [each["name"] for each in stall["links"]]) == (
        "hang_transport",
        ["cable0"],
    )
    assert says in one_screen(host, pids[0])
    if number == signal.SIGUSR1:
        assert await_stall(host, pids[1])["job"]["stall"]["links"][0]["name"] == "cable1"


@pytest.mark.parametrize(
    ("action", "cause", "torchrun"),
    [
        ("sleep", "hang_blocked", True),
        ("spin", "hang_straggler", False),
    ],
)
@pytest.mark.full
def test_timeout_before_any_stall_blames_the_rank_that_never_arrived(host, action, cause, torchrun):
    launch = host.torchrun if torchrun else host.toy_job
    job = host.watch(
        *launch(action, "--timeout=1", program="hanging"),
        tier="libbpf",
        env={"RANKWATCH_CONFIG": os.devnull},
    )
    pids = job.ready()
    report = host.report(job)
    print(job.stderr[job.stderr.rindex(f"Rank 1 (pid {pids[1]})") :])
    root = root_cause(report, cause, pids[1])
    assert functions(root)[0] == action
    victim = rank(report, 0)
    assert (victim["cause"], victim["caused_by"]) == ("collective_timeout", root["id"])
    assert victim["collective"]["count"] == root["collective"]["count"] + 1


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["save_checkpoint"], "for rank 1 (pid {1}), which is busy saving"),
        pytest.param(["evaluate"], "which is busy evaluating", marks=pytest.mark.full),
        pytest.param(
            ["download", "--at=start"], "which is still starting up", marks=pytest.mark.full
        ),
        pytest.param(
            ["serve", "--ranks", 0, 1],
            "in broadcast #16 for rank 0 (pid {0}), which is idle",
            marks=pytest.mark.full,
        ),
    ],
    ids=lambda each: each[0],
)
def test_waiting_with_good_reason_is_no_alarm(host, options, says):
    _, pids = start(host, *options)
    host.await_report(
        pids[0], lambda report: report["job"]["waiting"] and report["job"]["waiting"]["seconds"] > 2
    )
    text = one_screen(host, pids[0])
    assert says.format(*(pids[0], pids[1])) in text
    assert "Not a hang" in text
    assert kinds_of_events(host) == []


@pytest.mark.full
def test_timeout_while_a_rank_is_saving(host):
    job, pids = start(host, "save_checkpoint", "--timeout=3")
    job.wait()
    root = root_cause(host.ask("why", pids[0]), "hang_straggler", pids[1])
    assert "was busy saving" in one_screen(host, root["pid"])


@pytest.mark.full
def test_silence_alone_is_no_hang(host):
    jobs = [
        host.start(*host.toy_job(action, "--ranks", 0, 1, "--then=5", program="hanging"))
        for action in ("replay_graphs", "idle")
    ]
    assert [job.wait() for job in jobs] == [0, 0], [job.stderr for job in jobs]
    assert kinds_of_events(host) == []
    assert [(each["state"], each["stall"]) for each in host.ask("jobs")] == [
        ("completed", None)
    ] * 2


@pytest.mark.full
def test_rank_that_never_joins_the_rendezvous(host):
    _, pids = start(host, "sleep", "--at=rendezvous", torchrun=True)
    stall = await_stall(host, pids[0])["job"]["stall"]
    assert (stall["cause"], stall["ranks"]) == ("hang_blocked", [1])
    assert "while rank 0 waits in the rendezvous" in one_screen(host)


@pytest.mark.full
def test_rendezvous_that_other_nodes_never_join(host):
    variables = {
        "RANK": "0",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    pid = host.start(*host.job("hanging"), "sleep", env=variables).ready(1)[0]
    assert await_stall(host, pid)["job"]["stall"]["cause"] == "hang_blocked"
    assert "at least one of ranks 1-3 of 4 has not yet joined it" in one_screen(host)


@pytest.mark.full
@pytest.mark.parametrize(
    ("action", "says"), [("sleep", "was sleeping"), ("leave", "had already exited with status 0")]
)
def test_timeout_of_the_rendezvous(host, action, says):
    command = host.torchrun(action, "--at=rendezvous", "--joining=2", program="hanging")
    job = host.watch(*command, tier="libbpf", env={"RANKWATCH_CONFIG": os.devnull})
    pids = job.ready()
    report = host.report(job)
    assert says in root_cause(report, "hang_blocked", pids[1])["summary"]
    assert rank(report, 0)["cause"] == "rendezvous_failed"


@pytest.mark.full
def test_stale_build_lock_is_named(host):
    (host.folder / "build").mkdir()
    (host.folder / "build/lock").touch()
    _, pids = start(host, "await_build", "--at=start", "--ranks", 0, 1)
    stall = await_stall(host, pids[0])["job"]["stall"]
    assert (stall["cause"], stall["ranks"]) == ("hang_blocked", [0, 1])
    assert f"rm {host.folder}/build/lock" in one_screen(host)
    (host.folder / "build/lock").unlink()
    host.await_report(pids[0], lambda report: not report["job"]["stall"])
