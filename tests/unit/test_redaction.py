"""What takes an OOM kill, a memory watchdog, a split kernel line or a hung read to happen."""

import asyncio
import os

import pytest

from rankwatch.daemon.threads import Background, UserThreadQuota
from rankwatch.diagnosis import diagnose
from rankwatch.model.evidence import JobEvidence, Member, Node, RankSlot, RankValues, SlotRecord
from rankwatch.model.lookup import Caller
from rankwatch.model.memory import (
    CgroupReading,
    HostReading,
    MemoryHolders,
    Neighbour,
    Surroundings,
)
from rankwatch.model.process import (
    SECOND,
    OomKill,
    Process,
    ProcessExit,
    ProcessKey,
    ProcessMemory,
    Signal,
    SignalSender,
)
from rankwatch.query.bundles import diagnose_bundle, make_bundle
from rankwatch.query.reports import as_seen_by
from rankwatch.sources.kernel_log import OomLogParser, kernel_message
from rankwatch.sources.logs.local_evidence import read_kernel_records

ALICE, BOB, GIB, NOW = 1000, 1001, 1 << 30, 100 * SECOND


def process(pid, uid, comm, program=None):
    return Process(ProcessKey(pid, 7), uid, comm, program or comm, pid, 1, pid)


def killed_job(sender=None, oom_kill=None):
    node = Node("node", "boot", "libbpf", ProcessKey(2, 1), 1, 0, 0)
    rank = Member(process(50, ALICE, "python"), "rank", command=["python", "train.py"])
    rank.seat = RankSlot(RankValues("generic", 0, 2), 0, rank.key)
    rank.memory = ProcessMemory(NOW, GIB, 0, 0, 0, GIB)
    limit = CgroupReading("/lab.slice", 8 * GIB, 8 * GIB, 8 * GIB, 0, 0)
    own = CgroupReading("/lab.slice/alice.scope", GIB)
    rank.surroundings = Surroundings(NOW, HostReading(64 * GIB, GIB, 0, 0, 0), own, [limit])
    rank.signals = [Signal(NOW, 9, "process" if sender else "kernel", False, sender)]
    rank.oom_kill, rank.exit = oom_kill, ProcessExit(NOW + 1, 9)
    neighbours = [
        Neighbour(process(60, BOB, "hog", "classified"), 6 * GIB, "/lab.slice/classified.scope"),
        Neighbour(process(61, BOB, "far", "classified"), 30 * GIB, "/classified.slice/a.scope"),
    ]
    job = JobEvidence("id", node, ALICE, "generic", 0, {rank.key: rank}, ended=True)
    job.seats, job.censuses = {rank.key: SlotRecord()}, [MemoryHolders(NOW, neighbours, [])]
    job.ancestors = [process(3, 0, "agent", "classified")]
    return job


def assert_bundle_is_discreet_and_agrees(job):
    before = job.to_dict()
    bundle = make_bundle(job, None)
    assert "classified" not in repr(bundle)
    assert job.to_dict() == before
    report = as_seen_by(Caller(ALICE, 0, None), diagnose(job))
    assert diagnose_bundle(bundle) == report
    return report.root_cause


@pytest.mark.parametrize(
    ("comm", "program", "script", "cause"),
    [
        ("earlyoom", "earlyoom", "", "oom_daemon"),
        ("python3", "python3", "/opt/classified/nohang", "oom_daemon"),
        ("earlyoom", "classified", "", "killed_by_process"),
        ("slurmstepd", "slurmstepd-wlm", "", "scheduler"),
        ("systemd", "systemd", "", "service_stop"),
        ("exe", "runc", "", "container_stop"),
        ("timeout", "timeout", "", "killed_by_process"),
    ],
)
def test_sender_is_redacted_and_the_cause_stays(comm, program, script, cause):
    command, ancestors = [program, script, "classified"], [process(1, 0, "classified")]
    sender = SignalSender(
        process(70, 0, comm, program), "/classified", command, "/classified.service", ancestors
    )
    assert assert_bundle_is_discreet_and_agrees(killed_job(sender)).cause == cause


def test_neighbours_keep_their_size_and_only_the_cgroup_that_they_share():
    kill = OomKill(NOW, "cgroup", False, "/lab.slice", 8 * GIB, 8 * GIB, "/lab.slice/alice.scope")
    root = assert_bundle_is_discreet_and_agrees(killed_job(oom_kill=kill))
    assert [each.name for each in root.memory.holders] == ["hog", "rank 0"]


def test_full_cgroup_of_whoever_was_allocating_is_not_the_victims_limit():
    kill = OomKill(NOW, None, False, "/classified.slice", GIB, GIB, "/lab.slice/alice.scope")
    root = assert_bundle_is_discreet_and_agrees(killed_job(oom_kill=kill))
    assert root.cause == "oom_host"


def test_name_of_a_cgroup_in_a_split_line_names_no_victim():
    parser = OomLogParser()
    cut = "oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg=/a,task_memcg=b,task=c,pid=7,uid=0"
    assert parser.parse(cut) is None
    assert parser.parse("Memory cgroup out of memory: Killed process 42 (x) ").kernel_pid == 42
    assert kernel_message(b"4,9,1,c;Out of memory: Killed process 7 (x)\n") is None
    assert read_kernel_records(iter([f"6,9,1,-;{cut}\n".encode()]), 0)[0] == []


def test_reads_that_hang_for_one_user_leave_threads_for_others():
    reading_end, writing_end = os.pipe()

    async def read_for_both():
        shares = UserThreadQuota(Background())
        for _ in range(12):
            assert await shares.call(ALICE, os.read, reading_end, 1, deadline=0.001) is None
        try:
            assert await shares.call(BOB, os.getpid) == os.getpid()
        finally:
            os.close(writing_end)
        assert await shares.call(ALICE, os.getpid) == os.getpid()

    asyncio.run(read_for_both())
    os.close(reading_end)
