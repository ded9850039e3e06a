"""Ranks that really are slow, on gloo and on the pretend GPU, and ranks that only look so."""

import os
import signal

import pytest

from rankwatch.model.listings import RankRow
from rankwatch.render.top.jobs import state_of
from support.gpus import FakeGpus
from support.machine import free_port
from support.paced_jobs import pids_of, start_ranks
from support.reports import one_screen
from support.users import ALICE, as_caller, let_users_in
from support.waiting import wait_until

BOTH = pytest.mark.parametrize("backend", ["gloo", "nccl"])
# Each with its reason, and words of the answer.
FAULTS = {
    "sleep": ("slow.sleep", "it is sleeping or blocked in fetch_remote (paced.py:"),
    "work": ("slow.work", "it is computing in compute (paced.py:"),
    "decoding_workers": ("slow.data_loader", "whose workers are computing in compute"),
    "no_workers": ("slow.data_loader", "Set the DataLoader's num_workers above 0"),
    "storage": ("slow.storage", "it is waiting for storage in storage (paced.py:"),
    "garbage": ("slow.garbage_collection", "gc.freeze()"),
    "shared_core": ("slow.cpu_shared", "sharing a core with sh (pid {rival})"),
    "threads": ("slow.threads", "busy threads on 1 core"),
}


@pytest.fixture
def host(host):
    host.configure(pace_seconds=1, sample_seconds=0.5, metrics_file=f"{host.folder}/metrics")
    return host


def start(host, scenario, backend="gloo", ranks=2, **options):
    """Returns the ranks' pids, under a daemon."""
    host.start_daemon()
    return pids_of(start_ranks(host, scenario, ranks, {"backend": backend, "step": 0.05} | options))


def await_slow(host, pid):
    try:
        wait_until(lambda: host.client.why(pid).job.slow, "the job to be found slow")
    except AssertionError as error:
        raise AssertionError(host.client.why(pid).job.pace) from error
    return host.ask("why", pid)["job"]["slow"]


def await_seconds_of_pace(host, pid, seconds):
    def sampled():
        pace = host.client.why(pid).job.pace
        return pace and sum(each.seconds for each in pace.points) >= seconds

    wait_until(sampled, f"{seconds} s of the job to be sampled")


@pytest.mark.slow
def test_slow_data_loader_is_told_everywhere_and_stays_in_the_report(host, ebpf):
    host.start_daemon()
    options = ["data_loader", "step=0.05", "loss=0.7", "prints=1", "sync=ddp"]
    job = host.watch(*host.torchrun(*options, program="paced"))
    pids = job.ready()
    slow = await_slow(host, pids[0])
    assert (slow["ranks"], slow["reason"], slow["until"]) == ([1], "slow.data_loader", None)
    assert 0.3 < slow["lost_share"] < 0.9
    text = one_screen(host)
    assert f"Rank 1 (pid {pids[1]}) is slow and costs the job about" in text
    assert "DataLoader, whose workers are sleeping or blocked in fetch_remote (paced.py:" in text
    assert "num_workers" in text

    (event,) = host.ask("events")
    assert (event["kind"], event["rank"], event["pid"]) == ("slow", 1, pids[1])
    wait_until(lambda: f"rankwatch: Rank 1 (pid {pids[1]}) is slow" in job.stderr, "run's line")
    rows = [RankRow.from_dict(each) for each in host.ask("ps") if each["role"] == "rank"]
    assert [state_of(row, event["time"]) for row in rows] == ["running", "slow"]
    metrics = host.folder / "metrics"
    wait_until(lambda: "rankwatch_slow_jobs 1.0" in metrics.read_text(), "the metric")
    wait_until(lambda: host.client.why(pids[0]).job.pace.unit == "step", "its steps to be read")
    host.run("rankwatch", "why", "--html", "page.html")
    page = (host.folder / "page.html").read_text()
    assert "Step time" in page and "s waiting</h3>" in page

    os.kill(pids[0], signal.SIGKILL)
    final = host.report(job)
    assert (final["root_cause"]["pid"], final["job"]["slow"]["ranks"]) == (pids[0], [1])


@pytest.mark.full
@BOTH
@pytest.mark.parametrize("scenario", FAULTS)
def test_reason(host, ebpf, scenario, backend):
    rival = None
    if scenario == "shared_core":
        rival = host.start(
            "taskset", "-c", os.cpu_count() - 1, "sh", "-c", "while :; do :; done"
        ).pid
    pids = start(host, scenario, backend, loss=0.6)
    slow, (reason, words) = await_slow(host, pids[0]), FAULTS[scenario]
    assert (slow["ranks"], slow["reason"]) == ([1], reason), slow
    assert words.format(rival=rival) in one_screen(host)


@pytest.mark.full
@pytest.mark.parametrize(
    ("throttling", "reason", "words"),
    [
        (
            ["throttle 1 0x20"],
            "slow.gpu_throttled",
            "its GPU is throttled (overheating) to 1,200 MHz",
        ),
        ([], "slow.gpu_clock", "its GPU is running at only 1,200 MHz, against 1,980 MHz"),
    ],
)
def test_slow_gpu(host, ebpf, throttling, reason, words):
    gpus = FakeGpus(host)
    pids = start(host, "steady")
    gpus.give(pids)
    gpus.add("clock 1 1200", *throttling)
    slow = await_slow(host, pids[0])
    assert (slow["ranks"], slow["reason"], slow["confidence"]) == ([1], reason, "inferred")
    assert words in one_screen(host)


@pytest.mark.full
@BOTH
def test_slow_rank_that_changes_is_uneven_data(host, ebpf, backend):
    pids = start(host, "uneven", backend, ranks=3)
    slow = await_slow(host, pids[0])
    assert (slow["ranks"], slow["reason"]) == ([], "slow.uneven"), slow
    assert "group_by_length" in one_screen(host)


@pytest.mark.full
@pytest.mark.parametrize("prints", [{"prints": 1}, {}], ids=["steps", "collectives"])
def test_whole_job_slows_down_and_recovers(host, ebpf, prints):
    host.configure(pace_seconds=2 if prints else 1, sample_seconds=0.5)
    times = {"start": 40, "end": 76} if prints else {"start": 10, "end": 24}
    pids = start(host, "all_slower", loss=0.6, **times, **prints)
    slow = await_slow(host, pids[0])
    assert (slow["ranks"], slow["reason"]) == ([], "slow.whole_job"), slow
    assert (
        "The whole job is slower than before" in slow["summary"] and "DataLoader" in slow["summary"]
    )
    wait_until(lambda: host.client.why(pids[0]).job.slow.until, "it to recover")
    assert sorted(each["kind"] for each in host.ask("events")) == ["slow", "slow_cleared"]
    assert "The whole job was slower than before" in one_screen(host, pids[0])


@pytest.mark.full
@pytest.mark.parametrize("scenario", ["evaluation", "own_task", "saving", "pipeline"])
def test_no_alarm(host, ebpf, scenario):
    pids = start(host, scenario, ranks=3, prints=1)
    await_seconds_of_pace(host, pids[0], 16)
    assert not host.ask("why", pids[0])["job"]["slow"]


@pytest.mark.full
@pytest.mark.parametrize("scenario", ["generation", "long_task"])
def test_first_rank_at_work_alone_is_no_stall(host, ebpf, scenario):
    host.configure(stall_seconds=2, sample_seconds=0.2, pace_seconds=1)
    pids = start(host, scenario, pause=600)
    report = host.await_report(pids[0], lambda each: each["job"]["waiting"] or each["job"]["stall"])
    assert (report["job"]["stall"], report["job"]["waiting"]["ranks"]) == (None, [0])
    assert host.ask("events") == []


@pytest.mark.full
def test_without_privileges(host):
    shared = let_users_in(host)
    variables = {"RANKWATCH_STATE_DIR": f"{shared}/state", "HOME": str(shared)}
    command = host.torchrun("work", "step=0.05", "loss=0.6", program="paced")
    job = host.start(
        *as_caller(ALICE), "rankwatch", "run", "--", *command, env=variables, cwd=shared
    )
    pids = job.ready()
    wait_until(lambda: "See `rankwatch why" in job.stderr, "run's line")
    assert f"Rank 1 (pid {pids[1]}) is slow" in job.stderr and "computing in compute" in job.stderr


@pytest.mark.full
def test_fleet_names_the_node_whose_ranks_never_wait(fleet):
    fleet.configure("pace_seconds = 1\nsample_seconds = 0.5")
    nodes, port, started = ["gpu01", "gpu02", "gpu03"], str(free_port()), []
    for rank, node in enumerate(nodes):
        place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "3", "MASTER_PORT": port}
        variables = fleet.on(node, SLURM_JOB_ID="41", MASTER_ADDR="127.0.0.2", **place)
        job = [*fleet.job("paced"), "data_loader", "step=0.05", "loss=0.6", "faulty=1", "prints=1"]
        started.append(fleet.start("rankwatch", "run", "--", *job, env=variables))
    for each in started:
        each.ready(1)

    def named():
        fleet.ship(*nodes)
        asked = fleet.run("rankwatch", "why", "--job", "41", check=False)
        return "DataLoader" in asked.stdout

    wait_until(named, "the slow node and its reason")
    slow = fleet.ask("why", "--job", "41")["job"]["slow"]
    assert (slow["ranks"], slow["reason"]) == ([1], "slow.data_loader")
    assert "The other nodes wait for gpu02 (rank 1)" in one_screen(fleet, "--job", "41")
