"""A job can make reads of its memory and files hang. That must cost only its own user."""

import ast
import asyncio
import os
import threading
from types import SimpleNamespace

from rankwatch.daemon.collect import hangs, processes, stacks
from rankwatch.daemon.threads import THREADS_OF_A_USER, Background
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, RankValues
from rankwatch.model.heartbeats import Silence
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.settings import Settings
from rankwatch.sources.node import this_node
from rankwatch.tracking.requests import ExamineRanks
from support.machine import CHECKOUT

ALICE, BOB = 1000, 1001
# What may run in a thread without a uid, and why no job can pile such calls up.
WITHOUT_A_UID = {
    ("collect/hook.py", "self._folder.read"): "only in `run`'s own engine, which has one user",
    ("collect/hook.py", "shutil.rmtree"): "the same",
    ("collect/hook.py", "tempfile.mkdtemp"): "the same",
    ("api/run.py", "_child_of"): "only what the kernel keeps of a process",
    ("api/why.py", "process_meant"): "the same",
    ("collect/links.py", "times_down"): "the kernel's counters, one call at a time for the node",
    ("collect/memory.py", "self._sampler.sample"): "the same, in threads of its own",
    ("collect/pods.py", "find_pod"): "two folders of the kubelet's, four times for a job at most",
    ("collect/processes.py", "proc.user_name"): "the directory, once for each uid",
    ("engine.py", "running_trees"): "all users' processes, at the start and after lost events",
    ("metrics/outlets.py", "_replace"): "the daemon's own file",
}


def job_of(uid, ranks):
    job = JobEvidence(str(uid), this_node("libbpf"), uid, "torchrun", 0)
    for number in range(ranks):
        key = ProcessKey(uid * 100 + number, 0)
        slot = RankSlot(RankValues("torchrun", number, ranks), 0, key)
        job.members[key] = Member(Process(key, uid, "python", "python"), "rank", slot)
    return job


class Hanging:
    """Stands for any read that does not return, and notes the threads that it holds."""

    def __init__(self):
        self.threads, self.release = [], threading.Event()

    def read(self, *_):
        self.threads.append(threading.current_thread().name.partition("_")[0])
        self.release.wait()


def test_all_collectors_share_one_quota_for_each_user(monkeypatch):
    hanging, job = Hanging(), job_of(ALICE, ranks=8)
    monkeypatch.setattr(hangs, "look_at", hanging.read)
    monkeypatch.setattr(processes, "files_made", hanging.read)
    monkeypatch.setattr(stacks, "_sample", hanging.read)
    inspector = SimpleNamespace(
        probe_groups=hanging.read, probe_collectives=hanging.read, call_probe_kind="fexit"
    )

    async def play():
        background = Background()
        of_hangs = hangs.HangCollector(inspector, background, Settings(), list)
        of_processes = processes.ProcessCollector(inspector, background, list, True)
        background.spawn(stacks.stacks_of(background, job))
        for key in job.members:
            background.spawn(of_hangs.examine(ExamineRanks(job, Silence(0, 0, 0, False), False)))
            of_processes.list_leftovers(job.replace(shared_memory_device=1))
            of_processes.probe_groups(ALICE, key)
            of_hangs.probe(ALICE, key, just_mapped=True)
        try:
            while len(hanging.threads) < 2 * THREADS_OF_A_USER:
                await asyncio.sleep(0.001)
            # Each pool starts its calls in order, so these come after any that passed the quota.
            assert await background.read(BOB, os.getpid) == os.getpid()
            assert await background.read_slowly(BOB, os.getpid) == os.getpid()
            assert sorted(hanging.threads) == ["reader", "reader", "slow", "slow"]
        finally:
            hanging.release.set()

    asyncio.run(play())


def test_read_that_was_given_up_counts_until_it_returns():
    hanging = Hanging()

    async def play():
        background = Background()
        try:
            while len(hanging.threads) < THREADS_OF_A_USER:
                assert await background.read(ALICE, hanging.read, deadline=0.01) is None
            assert await background.read(ALICE, os.getpid, deadline=0.01) is None
        finally:
            hanging.release.set()
        assert await background.read(ALICE, os.getpid) == os.getpid()

    asyncio.run(play())


def test_only_the_listed_reads_pass_no_uid():
    daemon, found = CHECKOUT / "rankwatch/daemon", []
    for file in set(daemon.rglob("*.py")) - {daemon / "threads.py"}:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            is_method = isinstance(node, ast.Attribute) and node.attr in ("call", "start", "sample")
            if is_method and ast.unparse(node.value).endswith("background"):
                found.append((str(file.relative_to(daemon)), ast.unparse(calls[node].args[0])))
    assert set(found) == WITHOUT_A_UID.keys()
    assert found.count(("engine.py", "running_trees")) == 1
