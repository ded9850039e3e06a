"""Patterns and advice at the sizes and durations of real jobs, which the guest cannot hold."""

import pytest

from rankwatch.diagnosis import diagnose
from rankwatch.model.events import FilesMapped, Measured, WorkersMeasured
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, RankValues, SlotRecord
from rankwatch.model.last_moments import ThreadStack
from rankwatch.model.memory import (
    CgroupReading,
    HostReading,
    MemoryHolders,
    Neighbour,
    Surroundings,
    Tmpfs,
    WorkersReading,
)
from rankwatch.model.process import SECOND, OomKill, Process, ProcessExit, ProcessKey, ProcessMemory
from rankwatch.model.report import FileUse, Frame
from rankwatch.sources.node import this_node
from rankwatch.tracking.memory import record_memory

GIB = 1 << 30
LIMIT = 60 * GIB
HOUR = 3600


def kill_rank_0(
    seconds,
    *ranks,
    workers=None,
    shmem=0,
    mapped=(),
    opened=(),
    neighbours=(),
    tmpfs=(),
    doing=None,
    unseen=0,
):
    """Each rank is its size in GiB as a function of time; `mapped` has paths and times."""
    job = JobEvidence("job", this_node("libbpf"), 0, "torchrun", 0)
    for number in range(len(ranks)):
        key = ProcessKey(100 + number, 1)
        seat = RankSlot(RankValues("torchrun", number, len(ranks)), 0, key)
        job.members[key] = Member(Process(key, 0, "python", "python"), "rank", seat, ["python"])
        job.seats[key] = SlotRecord()
    for second in range(0, seconds + 1, 2):
        time = (1 + second) * SECOND
        sizes = [int(size(second) * GIB) for size in ranks]
        own = int(workers(second) * GIB) if workers else 0
        anon = sum(sizes) + own * len(ranks)
        group = CgroupReading("/job.slice", anon + shmem, LIMIT, anon, 0, shmem)
        around = Surroundings(time, HostReading(500 * GIB, 400 * GIB, 0, 0, 0), group, [group])
        files = [FileUse(path, 9 * GIB, "mapped") for path, since in mapped if since <= second]
        for member, size in zip(job.members.values(), sizes, strict=True):
            record_memory(
                job, member, WorkersMeasured(member.key, WorkersReading(8 * bool(own), size, own))
            )
            record_memory(
                job, member, Measured(member.key, ProcessMemory(time, size, 0, 0, 0, size), around)
            )
            record_memory(job, member, FilesMapped(member.key, time, files, []))
    time += unseen * SECOND
    victim = job.members[ProcessKey(100, 1)]
    victim.oom_kill = OomKill(time, "cgroup", False, "/job.slice", LIMIT, LIMIT)
    victim.exit, victim.open_files = ProcessExit(time + 1, 9), list(opened)
    if doing:
        frames = [Frame("train.py", 9, doing), Frame("train.py", 20, "<module>")]
        victim.stacks = [ThreadStack(time, 100, "python", True, True, frames, 9)]
    job.censuses = [MemoryHolders(time, list(neighbours), list(tmpfs))]
    root = diagnose(job).root_cause
    return root.memory.pattern, " ".join(root.advice)


def level(size, then=0, after=0):
    return lambda time: size * min(time / 60, 1) + then * max(time - after, 0)


@pytest.mark.parametrize("mapped", [[], [("/m/model-00002.safetensors", 40)]])
def test_loading_is_no_leak(mapped):
    pattern, advice = kill_rank_0(90, lambda time: time / 1.5, mapped=mapped)
    assert (pattern, "loss.item()" in advice) == ("start_up", False)


@pytest.mark.parametrize("unseen", [0, 3, 20])
def test_leak_has_not_stopped_because_its_last_sample_is_old(unseen):
    assert kill_rank_0(60, lambda time: 35 + time / 3, unseen=unseen)[0] == "leak"


def test_steady_growth_that_ends_in_an_evaluation_points_there_first():
    advice = kill_rank_0(2400, level(12, then=0.02), doing="evaluate")[1]
    assert advice.startswith("Memory grew by 1.2 GiB a minute, and ran out while evaluating.")
    assert "If memory grew in training too" in advice


def test_slow_loading_by_every_rank():
    shard = FileUse("/m/pytorch_model-00007-of-00014.bin", 9 * GIB, "reading")
    assert kill_rank_0(720, *[lambda time: time / 48] * 4, opened=[shard])[0] == "replicas"


@pytest.mark.parametrize("opened", [[], [FileUse("/m/model-3.safetensors", GIB, "reading")]])
def test_latest_shard_is_the_one_being_loaded(opened):
    mapped = [("/m/model-1.safetensors", 100), ("/m/model-2.safetensors", 400)]
    _, advice = kill_rank_0(720, *[lambda time: time / 48] * 4, mapped=mapped, opened=opened)
    assert f"(model-{3 if opened else 2}.safetensors)" in advice


@pytest.mark.parametrize(
    "files",
    [
        {"opened": [FileUse("/out/checkpoints/run1/train.log", 4096, "writing")]},
        {"mapped": [("/data/train.bin", 470)]},
        {"mapped": [("/m/model.safetensors", 10)]},
    ],
)
def test_logs_datasets_and_long_mapped_weights_do_not_explain_a_spike(files):
    pattern, advice = kill_rank_0(480, *[level(5, then=0.5, after=460)] * 4, **files)
    assert (pattern, "while saving" in advice) == ("spike", False)


@pytest.mark.parametrize(
    ("seconds", "rank"),
    [(6 * HOUR, level(54.4, then=0.9 / HOUR)), (4 * HOUR, level(30, then=10 / HOUR, after=HOUR))],
    ids=["small against the rank", "after a level hour"],
)
def test_slow_growth_is_a_leak(seconds, rank):
    assert kill_rank_0(seconds, rank)[0] == "leak"


def test_level_workers_are_not_blamed_for_their_ranks_leak():
    assert kill_rank_0(2 * HOUR, *[level(3, then=3.5 / HOUR)] * 4, workers=level(4.9))[0] == "leak"


def test_spike_in_another_rank_outweighs_the_victims_drift():
    _, advice = kill_rank_0(HOUR, level(28, then=4 / HOUR), level(4, then=2.4, after=HOUR - 10))
    assert advice.startswith("The memory of rank 1 was flat")


def test_a_strangers_forks_do_not_add_up():
    forks = [
        Neighbour(Process(ProcessKey(pid, 1), 7, "other", "other"), 4 * GIB, "/job.slice")
        for pid in range(16)
    ]
    assert kill_rank_0(HOUR, level(10, then=45 / HOUR), neighbours=forks)[0] == "leak"


def test_only_a_tmpfs_file_that_is_the_cause_is_to_be_deleted():
    unrelated = Tmpfs("/tmp", 20 * GIB, 20 * GIB, "/tmp/dataset.tar", 20 * GIB)
    deleted_batches = Tmpfs("/dev/shm", 27 * GIB, 0)
    pattern, advice = kill_rank_0(
        600, level(33), shmem=27 * GIB, tmpfs=[unrelated, deleted_batches]
    )
    assert (pattern, "delete" in advice.lower()) == ("shared_memory", False)
