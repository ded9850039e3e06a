"""Near a limit nothing is read that holds a likely victim's memory, and little is lost by that.

The limit is pretended. tests/guest/test_oom_kills.py has real ones.
"""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from rankwatch.daemon import pausing
from rankwatch.sources import proc, rank_state
from rankwatch.sources.memory import cgroups, guard, private_pages
from rankwatch.sources.memory.guard import GUARD
from rankwatch.sources.memory.oom_scores import score_of
from rankwatch.sources.memory.sampler import measure_workers
from rankwatch.sources.python.frames import read_stacks
from support.pretend_limit import MIB, PretendLimit
from support.reports import root_cause
from support.waiting import wait_until

# Several steps of the OOM score.
LARGE = max(os.sysconf("SC_PHYS_PAGES") * proc.PAGE // 150, 120 * MIB)
HOLDER = """
import sys
held = []
for line in sys.stdin:
    held.append(b"x" * int(line))
    print(flush=True)
"""
FAMILY = """
import mmap, os, sys
held = mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE)
held[::4096] = b"x" * (50 << 10)
untouched = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
for share in (4, 10):
    if os.fork() == 0:
        held[: len(held) // share : 4096] = b"y" * ((50 << 10) // share)
        break
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.read()
"""


@pytest.fixture
def limit(tmp_path, monkeypatch, request):
    pretended = PretendLimit(tmp_path / "cgroup", getattr(request, "param", True))
    pretended.set(free=300 * MIB)
    monkeypatch.setattr(GUARD, "cgroups", pretended)
    for name in ("_LONGEST_TRUST", "_BETWEEN_SEARCHES"):
        monkeypatch.setattr(guard, name, 0)
    monkeypatch.setattr(guard, "_SHARE_FOR_SEARCHES", float("inf"))
    for name in ("_answers", "_rooms", "_largest"):
        monkeypatch.setattr(GUARD, name, {})
    return pretended


@pytest.fixture
def holder(host):
    def start(size):
        started = host.start("python", "-c", HOLDER, stdin=subprocess.PIPE)
        grow(started, size)
        return started

    return start


def grow(holder, size):
    holder.process.stdin.write(b"%d\n" % size)
    holder.process.stdin.flush()
    holder.read_line()


@pytest.mark.parametrize("limit", [True, False], ids=["v2", "v1"], indirect=True)
def test_only_what_cannot_be_reclaimed_is_close(limit, holder):
    pid = holder(0).pid

    def allowed(**state):
        limit.set(**state)
        return GUARD.allows(pid), GUARD.allows(pid, for_long=True)

    assert allowed(free=100 * MIB) == allowed(free=0, cache=100 * MIB) == (True, True)
    assert allowed(free=30 * MIB) == (True, False)
    assert allowed(free=MIB) == allowed(free=0, cache=90 * MIB, dirty=85 * MIB) == (False, False)


def test_only_a_process_that_the_kernel_could_choose_is_left_unread(limit, holder):
    large, small = holder(LARGE).pid, holder(0).pid
    limit.set(free=0, pids=[large, small])
    assert (proc.command(large), proc.command(small)[0]) == ([], "python")
    with open(f"/proc/{small}/oom_score_adj", "w") as adjustment:
        adjustment.write("1000")
    assert GUARD.allows(small) == (score_of(large).least > score_of(small).most + 440 * MIB)


def test_unread_process_keeps_its_identity_and_a_size(limit, holder):
    started = holder(10 * MIB)
    found, before = proc.stat(started.pid), proc.memory(started.pid)
    described = proc.process(found)
    assert read_stacks(found.key)
    limit.set(free=0)
    assert proc.is_alive(found.key) and not proc.stat(started.pid).is_current
    assert not proc.is_alive(found.key._replace(start=found.key.start - 1))
    assert (proc.process(found), read_stacks(found.key)) == (described, None)
    assert proc.memory(started.pid).anon == before.anon
    grow(started, LARGE)
    assert 0.6 * LARGE < proc.memory(started.pid).anon - before.anon < 1.1 * LARGE
    os.kill(started.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, started.pid, os.WSTOPPED | os.WNOWAIT)
    state = wait_until(lambda: (now := rank_state.look_at(found.key, [])).wait and now, "a wait")
    assert (state.wait.kind, state.near_limit) == ("stopped", True) and state.cpu > found.cpu

    os.kill(started.pid, signal.SIGKILL)
    os.waitid(os.P_PID, started.pid, os.WEXITED | os.WNOWAIT)
    assert (proc.is_alive(found.key), proc.stat(started.pid).exit_status) == (False, 9)


def test_unread_survivor_of_an_oom_kill_is_no_suspect(limit, holder, monkeypatch):
    monkeypatch.setattr(cgroups.MemoryHierarchy, "find", lambda: limit)
    monkeypatch.setattr(cgroups, "_TO_THE_FREEING", 1 << 62)
    events, counters = limit.folder / "memory.events", cgroups.OomCounters()
    events.write_text("oom_kill 0\n")
    victim, survivor = holder(0), holder(0)
    keys = [proc.stat(each.pid).key for each in (victim, survivor)]
    for key in keys:
        counters.follow(key)
    limit.set(free=0)
    events.write_text("oom_kill 1\n")
    counters.read()
    monkeypatch.setattr(cgroups, "_TO_THE_SIGNAL", 0)  # the victim is slow to exit
    victim.process.kill()
    victim.wait()
    limit.set(free=300 * MIB)
    counters.read()
    survivor.process.kill()
    survivor.wait()
    assert [bool(counters.at_exit(key)[0]) for key in keys] == [True, False]


@pytest.mark.parametrize("walked", [0, 1 << 40], ids=["sampled", "walked"])
def test_pages_that_workers_have_copied(host, monkeypatch, walked):
    monkeypatch.setattr(private_pages, "LARGEST_TO_WALK", walked)
    family = host.start("python", "-c", FAMILY, stdin=subprocess.PIPE)
    keys = {pid: proc.stat(pid).key for pid in [int(family.read_line()) for _ in range(3)]}
    reading = measure_workers(keys.pop(family.pid), list(keys.values()), exactly=True).workers
    assert reading.count == 2 and reading.largest_anon > 200 * MIB
    assert 60 * MIB < reading.own < 90 * MIB  # a quarter and a tenth, and the interpreters' own


def test_engine_stops_all_threads_until_an_exit():
    turns, is_over = [], threading.Event()

    def work():
        while not is_over.wait(0.001):
            turns.append(time.monotonic())

    program = "import time; time.sleep(0.2); print(time.monotonic()); time.sleep(0.1)"
    threading.Thread(target=work).start()
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as victim:
        start = time.monotonic()
        assert pausing.stop_until_an_exit([victim.pid], 120)
        is_over.set()
        meanwhile = float(victim.stdout.read())
    assert meanwhile < start + 0.05 or not [at for at in turns if 0 < at - meanwhile < 0.1]


@pytest.mark.parametrize(
    ("free", "rate", "lag", "stops"),
    [(200, 20, 0, False), (200, 20, 2, False), (200, 100, 2, True), (80, 20, 2, True)],
)
def test_slow_engine_stops_earlier_but_leaves_time_for_the_warning(free, rate, lag, stops):
    before, now = (
        guard.Room("/job", 1000 * MIB, (free + rate * ago) * MIB, 1 - ago, 0) for ago in (1, 0)
    )
    assert pausing.is_about_to_fill(before, now, lag) == stops


def fill(limit, pids):
    """Returns once the daemon has been told twice, with how many files it had opened by then."""

    def scores_read():
        return [limit.opened().count(f"/proc/{pid}/oom_score") for pid in pids]

    limit.set(free=0, pids=pids)
    wait_until(lambda: min(scores_read()) > 6, "the guard to close")
    return len(limit.opened())


def held_since(limit, count, pids):
    names = map(proc.HOLDS_MEMORY.match, limit.opened()[count:])
    return {name[0] for name in names if name and int(name[1]) in pids}


@pytest.mark.parametrize("tier", ["procfs", "libbpf"])
def test_job_that_lives_near_its_limit(host, tier, request):
    if tier == "libbpf":
        request.getfixturevalue("ebpf")
    (limit := PretendLimit(host.folder / "cgroup")).set(free=300 * MIB)
    host.configure(sample_seconds=0.2)
    host.start_daemon("--tier", tier, altered_by=limit.in_a_daemon())
    job = host.start(*host.toy_job("--wait-to-be-stopped"))
    pids = job.ready()
    host.await_ranks(2)
    count = fill(limit, list(pids.values()))
    wait_until(lambda: len(limit.opened()) > count + 300, "further samples")
    assert host.ask("stacks")[0]["unread"] == [0, 1]
    ranks = [row for row in host.ask("ps") if row["role"] == "rank"]
    assert [(row["cause"], row["rss"] > MIB) for row in ranks] == [("running", True)] * 2
    assert held_since(limit, count, pids.values()) == set()

    os.kill(pids[1], signal.SIGKILL)
    job.wait()
    report = host.ask("why", pids[1])
    root = root_cause(report, "killed_by_process" if tier == "libbpf" else "unknown", pids[1])
    skipped = [each for each in root["missing"] if "too near the limit" in each]
    assert len(skipped) == (tier == "procfs")


@pytest.mark.full
@pytest.mark.usefixtures("ebpf")
@pytest.mark.parametrize(("action", "key"), [("spin", "waiting"), ("sleep", "stall")])
def test_unread_rank_that_works_may_be_saving(host, action, key):
    (limit := PretendLimit(host.folder / "cgroup")).set(free=300 * MIB)
    host.configure(stall_seconds=4, sample_seconds=0.2)
    host.start_daemon(altered_by=limit.in_a_daemon())
    job = host.start(*host.toy_job(action, program="hanging"))
    pids = job.ready()
    job.expect("acting")
    count = fill(limit, list(pids.values()))
    found = host.await_report(pids[0], lambda report: report["job"][key])["job"][key]
    assert found["ranks"] == [1] and "close to a memory limit" in found["missing"][0]
    assert held_since(limit, count, pids.values()) == set()
