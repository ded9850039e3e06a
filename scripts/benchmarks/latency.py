"""How soon rankwatch is ready, knows, and answers."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import rankwatch
from benchmarks.harness import IDLE_RANK, Result, daemon, start_rank

DEATHS = 300
LOAD_PROBES = """
import time
start = time.perf_counter()
from rankwatch.sources.base import Interest
from rankwatch.sources.bpf.source import BpfSource
BpfSource(Interest(frozenset({"RANK"}), frozenset({"RANK"}), whole_node=False))
print(time.perf_counter() - start)
"""
IMPORT_CLIENT = """
import time
start = time.perf_counter()
import rankwatch
print(1000 * (time.perf_counter() - start))
"""


def probe_start_up() -> Iterator[Result]:
    times = [float(subprocess.check_output([sys.executable, "-c", LOAD_PROBES])) for _ in range(9)]
    yield Result("probes imported, loaded and attached, median", statistics.median(times), "s", 0.5)


def death_to_answer() -> Iterator[Result]:
    """From just before kill(2) until the client holds the finding, in jobs of eight ranks."""
    for pace, pause in (("3 jobs a second", 0.3), ("jobs back to back", 0)):
        delays = []
        with daemon():
            for port in range(DEATHS):
                ranks = [start_rank(IDLE_RANK, rank, 8, port) for rank in range(8)]
                time.sleep(pause)
                delays.append(milliseconds_to_finding(ranks[3]))
                for rank in ranks:
                    rank.kill()
                    rank.wait()
        yield Result(f"death to finding, {pace}, median", statistics.median(delays), "ms")
        yield Result("  p99", statistics.quantiles(delays, n=100)[98], "ms", 50)


def milliseconds_to_finding(victim: "subprocess.Popen[bytes]") -> float:
    client, start = rankwatch.Client(), time.perf_counter()
    victim.kill()
    while not (root := client.why(victim.pid).root_cause):
        pass
    assert root.sender and root.sender.pid == os.getpid(), root.summary
    return 1000 * (time.perf_counter() - start)


def command_start_up() -> Iterator[Result]:
    imports = [subprocess.check_output([sys.executable, "-c", IMPORT_CLIENT]) for _ in range(31)]
    yield Result("`import rankwatch`, median", statistics.median(map(float, imports)), "ms", 30)
    with daemon():
        victim = start_rank(IDLE_RANK, 0, 1, 0)
        victim.kill()
        victim.wait()
        why = ["rankwatch", "why", str(victim.pid)]
        yield Result("`why` from the daemon, in bare interpreters", _in_bare_starts(why), "x", 5)
        os.environ["RANKWATCH_SOCKET"] += ".absent"
        subprocess.run(["rankwatch", "run", "--", "false"], stderr=subprocess.DEVNULL)
        latest = _in_bare_starts(["rankwatch", "why"])
        yield Result("`why` from the store, in bare interpreters", latest, "x", 5)


def _in_bare_starts(command: list[str]) -> float:
    pairs = [(_duration(command), _duration([sys.executable, "-c", "pass"])) for _ in range(60)]
    own, bare = (statistics.median(each) for each in zip(*pairs, strict=True))
    return float(own / bare)


def _duration(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
