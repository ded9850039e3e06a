"""Probes on the real libnccl of NVIDIA's wheel."""

import os
import signal

import pytest

from support.gpus import nccl_library
from support.reports import one_screen, rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")


class Ranks:
    """Each does what it is told; see tests/jobs/nccl_calls.py."""

    def __init__(self, host, count, env=None, **settings):
        host.configure(**{"stall_seconds": 1, "sample_seconds": 0.2, **settings})
        self.daemon = host.start_daemon()
        self.host, self._done = host, 0
        self.job = host.start(*host.toy_job(program="nccl_calls", ranks=count), env=env)
        self.pids = self.job.ready(count)
        self.do("await_probes()")

    def tell(self, order, *ranks):
        for number in ranks or self.pids:
            (self.host.folder / f"orders-{number}").write_text(order + "\n")

    def do(self, order, *ranks):
        self.tell(order, *ranks)
        self._done += len(ranks or self.pids)
        self.job.expect("done", self._done)

    def communicators(self, number=0):
        return rank(self.host.ask("why", self.pids[0]), number)["communicators"]

    def stall(self):
        return self.host.await_report(self.pids[0], lambda each: each["job"]["stall"])["job"][
            "stall"
        ]


def test_prime_numbers_of_calls_are_counted_exactly(host):
    ranks = Ranks(host, 1, probe_hits_per_second=10_000)
    expected = [
        ("AllReduce", 1009, "all_reduce"), ("ReduceScatter", 3, "reduce_scatter"),
        ("AllGather", 5, "all_gather"), ("Broadcast", 7, "broadcast"), ("Bcast", 11, "broadcast"),
        ("Reduce", 13, "reduce"), ("AlltoAll", 17, "all_to_all"), ("Gather", 19, "gather"),
        ("Scatter", 23, "scatter"), ("Send", 29, "send"), ("Recv", 31, "recv"),
        ("AllReduceConfig", 37, "all_reduce"), ("ReduceConfig", 41, "reduce"),
    ]  # fmt: skip
    for name, times, _ in expected:
        ranks.do(f"call({name!r}, communicator(), {times}, elements={times}, kind=BFLOAT16)")
    ranks.do("t = threading.Thread(target=call, args=['AllReduce', None, 43]); t.start(); t.join()")

    def counted(communicators):
        return [(each["op"], each["count"], each["size"], each["exact"]) for each in communicators]

    wanted = [
        *((op, times, 2 * times, True) for _, times, op in expected),
        ("all_reduce", 43, 1024, True),
    ]
    assert counted(ranks.communicators()) == wanted
    assert host.ask("ps")[1]["collective"]["count"] == 43
    ranks.tell("call('AllGather', None, 4); os.kill(os.getpid(), 9)")
    ranks.job.wait()
    last = host.ask("why", ranks.pids[0])["root_cause"]["collective"]
    assert (last["op"], last["count"], last["library"]) == ("all_gather", 47, "nccl")


def test_nccl_inside_libtorch_cuda(host):
    host.run("cp", "--reflink=auto", nccl_library(), "libtorch_cuda.so")
    ranks = Ranks(host, 1, env={"NCCL_FOLDER": str(host.folder), "NCCL_NAME": "libtorch_cuda.so"})
    ranks.do("call('AllReduce', None, 53)")
    assert [each["count"] for each in ranks.communicators()] == [53]


@pytest.mark.full
def test_rank_that_is_behind_on_a_communicator_that_was_split_off(host):
    ranks = Ranks(host, 4)
    ranks.do("world = formed('id', 4, RANK); half = split(world, RANK // 2)")
    ranks.do("call('AllReduce', world, 7); call('AllReduce', half, 3 if RANK < 2 else 5)")
    names = [[each["communicator"] for each in ranks.communicators(number)] for number in range(4)]
    assert (names[0], names[2], names[0][0]) == (names[1], names[3], names[2][0])
    assert names[0][1] != names[2][1]
    assert ranks.communicators()[0]["group_size"] == 4

    ranks.do("call('AllGather', half)", 2)
    ranks.do("call('AllReduce', world)", 0, 1)
    ranks.tell("while True: pass", 0, 3)  # as CUDA waits, and as a straggler computes
    stall = ranks.stall()
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == ("hang_straggler", [3], [0, 1, 2])
    assert [each["kind"] for each in host.ask("events")] == ["stall"]


def test_mismatch_that_a_rank_has_run_ahead_of(host):
    ranks = Ranks(host, 3)
    ranks.do("world = formed('id', 3, RANK); call('AllReduce', world, 9)")
    ranks.do("call('AllReduce', world, elements=512 if RANK == 1 else 256)")
    ranks.do("call('AllReduce', world, 2); watchdog([world])")
    assert ranks.stall()["ranks"] == [1]
    assert "rank 1 in all_reduce #10 of 2 KiB; ranks 0, 2 in all_reduce #10 of 1 KiB" in one_screen(
        host
    )


@pytest.mark.full
def test_equal_counts_are_a_hang_only_while_the_watchdog_waits(host):
    ranks = Ranks(host, 2)
    ranks.do("world = formed('id', 2, RANK); call('AllReduce', world, 9); watchdog(work := [])")
    ranks.do("end = time.time() + 3")
    ranks.do("while time.time() < end: pass")  # as in the replay of a CUDA graph
    assert host.ask("events") == []
    ranks.do("call('AllReduce', world); work.append(world)")
    assert (ranks.stall()["cause"], ranks.stall()["waiting"]) == ("hang_transport", [0, 1])


def test_abort_by_the_watchdog_is_blamed_on_the_rank_that_never_arrived(host):
    ranks = Ranks(host, 2, stall_seconds=600)
    ranks.do("world = formed('id', 2, RANK); call('AllReduce', world, 9 + (RANK == 0))")
    ranks.tell(
        "import signal; signal.signal(15, signal.SIG_IGN); report('deaf'); signal.pause()", 1
    )
    ranks.job.expect("deaf")
    ranks.tell("aborting = True; watchdog([world])", 0)
    report = host.await_report(ranks.pids[0], lambda each: each["root_cause"])
    one_screen(host)
    root = root_cause(report, "hang_blocked", ranks.pids[1])
    assert (rank(report, 0)["cause"], rank(report, 0)["caused_by"]) == (
        "collective_timeout",
        root["id"],
    )
    assert root["basis"] == [
        "Rank 1 had entered 9 collectives, and the other ranks 10.",
        "#10 means the 10th collective of the process group.",
    ]


@pytest.mark.full
def test_hang_of_ranks_that_are_too_fast_to_count(host):
    ranks = Ranks(host, 2, probe_hits_per_second=50_000)
    ranks.do("world = formed('id', 2, RANK); watchdog(work := [])")
    ranks.tell("while not os.path.exists('enough'): call('AllReduce', world, 100)")
    host.await_report(
        ranks.pids[0],
        lambda each: (
            not any((rank(each, n)["collective"] or {"exact": 1})["exact"] for n in (0, 1))
        ),
    )
    (host.folder / "enough").touch()
    ranks.tell("work.append(world)", 0)
    stall = ranks.stall()
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == ("hang_blocked", [1], [0])

    ranks.tell("work.append(world); time.sleep(600)", 1)  # at another line than its peer
    report = host.await_report(
        ranks.pids[0], lambda each: not (each["job"]["stall"] or stall)["ranks"]
    )
    assert (report["job"]["stall"]["cause"], report["retry_can_help"]) == ("unknown", None)
    assert "could not be compared" in report["job"]["stall"]["missing"][0]


def test_rank_that_its_monitor_aborts_for_anothers_timeout_stays_the_cause(host):
    ranks = Ranks(host, 2, env={"NO_TEARDOWN": "1"}, stall_seconds=600)
    ranks.do("world = formed('id', 2, RANK); call('AllReduce', world, 9 + (RANK == 0))")
    ranks.tell("aborting = True; watchdog([world])", 0)
    host.await_report(ranks.pids[0], lambda each: each["root_cause"])
    ranks.tell("os.write(2, b'Received a dump signal due to a collective timeout'); os.abort()", 1)
    ranks.job.wait()
    root_cause(host.ask("why", ranks.pids[0]), "hang_blocked", ranks.pids[1])


def test_hang_at_the_first_collective_while_nccl_still_connects(host):
    ranks = Ranks(host, 2)
    barrier = "def barrier():\\n formed('id', 2, 0)\\n while True: pass\\nbarrier()"
    ranks.tell(f'exec(compile("{barrier}", "/torch/distributed/distributed_c10d.py", "exec"))', 0)
    ranks.tell("os.write(os.pipe()[1], bytes(1 << 20))", 1)
    assert "while rank 0 waits in barrier" in ranks.stall()["summary"]


def test_stall_and_stacks_under_run_without_a_daemon(host):
    host.configure(stall_seconds=1, sample_seconds=0.2)
    job = host.watch(*host.toy_job(program="nccl_calls"))
    pids = job.ready()
    for number in pids:
        order = f"await_probes(); call('AllReduce', None, {7 - 2 * number})\n"
        (host.folder / f"orders-{number}").write_text(order)
    report = host.await_report(
        pids[0], lambda each: (each["job"]["stall"] or {}).get("ranks") == [1]
    )
    assert rank(report, 1)["collective"]["count"] == 5
    assert f"Rank 1 (pid {pids[1]}) is blocked" in one_screen(host)
    assert host.ask("stacks", "--job", report["job"]["id"][:6])[0]["groups"][0]["ranks"] == [0, 1]
    assert host.run("rankwatch", "stacks", 1, check=False).returncode == 1


def test_job_is_probed_again_after_the_daemon_restarts(host):
    ranks = Ranks(host, 2)
    ranks.do("call('AllReduce', None, 5)")
    os.kill(ranks.daemon.pid, signal.SIGTERM)
    ranks.daemon.wait()
    ranks.do("call('AllReduce', None, 2)", 1)
    host.start_daemon()
    while "broadcast" not in [each["op"] for each in ranks.communicators()]:
        ranks.do("call('Broadcast', None)")
    assert not ranks.communicators()[0]["exact"]
