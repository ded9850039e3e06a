"""What the probes on collectives cost a rank, and how soon a hang is flagged."""

import json
import os
import runpy
import select
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import rankwatch
from benchmarks.harness import Result, daemon
from benchmarks.jobs import CHECKOUT, TORCH_PYTHON
from rankwatch.model.process import SECOND
from rankwatch.model.settings import Settings
from rankwatch.model.text import seconds_between
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf.code_samples import CodeSamples
from rankwatch.sources.bpf.heartbeats import SAMPLES_A_SECOND_IN_A_PAUSE
from rankwatch.sources.bpf.source import BpfSource

PAIRS = 30
CALLS = 1000
DENSE_SAMPLES = 20_000
# Each line of input gives a number of calls and their rate, and gets the time that they took.
RANK = """
import ctypes, importlib.util, sys, time

if sys.argv[1] == "NCCL":
    (folder,) = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    nccl = ctypes.CDLL(f"{folder}/lib/libnccl.so.2")
    call = lambda: nccl.ncclAllReduce(None, None, 256, 7, 0, None, None)
else:
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    data = torch.ones(256)
    call = lambda: dist.all_reduce(data)
for line in sys.stdin:
    calls, rate, seconds = map(float, line.split())
    start, made = time.perf_counter(), 0
    while made < calls and time.perf_counter() - start < seconds:
        call()
        made += 1
        if (ahead := start + made / rate - time.perf_counter()) > 0:
            time.sleep(ahead)
    print(time.perf_counter() - start, flush=True)
"""


class _Rank:
    def __init__(self, source: BpfSource, job: "subprocess.Popen[bytes]") -> None:
        found = proc.stat(job.pid)
        assert found
        self._source, self._job, self._key = source, job, found.key

    def probe(self, wanted: bool) -> None:
        self._source.inspector.heartbeats.remove(self._key)
        if wanted:
            self._source.inspector.probe_collectives(self._key, just_mapped=True)
        time.sleep(0.2)  # they come off in the background

    def hits(self) -> int:
        beat = self._source.inspector.heartbeat(self._key)
        return beat.heartbeat.hits if beat else 0

    @property
    def pid(self) -> int:
        return self._key.pid

    def is_sampled(self) -> bool:
        beat = self._source.inspector.heartbeat(self._key)
        return bool(beat and beat.heartbeat.ran)

    def call(self, calls: float, rate: float = 1e9, seconds: float = 1e9) -> float:
        """Meanwhile it does what the daemon does."""
        assert self._job.stdin and self._job.stdout
        self._job.stdin.write(f"{calls} {rate} {seconds}\n".encode())
        waiting = [self._job.stdout.fileno(), self._source.fileno()]
        while waiting[0] not in select.select(waiting, [], [], Settings().sample_seconds)[0]:
            self._source.read()
            self.hits()
        return float(self._job.stdout.readline())


def _sample_cost() -> float:
    """Return the seconds that one sample of where a rank runs takes from it."""
    with _rank("NCCL", SECOND) as rank:
        added = []
        for _ in range(PAIRS):
            without = rank.call(100 * CALLS)
            samples = CodeSamples(rank.pid, [rank.pid], DENSE_SAMPLES)
            taken = rank.call(100 * CALLS)
            del samples
            added.append((taken - without) / (taken * DENSE_SAMPLES))
    return statistics.median(added)


def probe_cost() -> Iterator[Result]:
    each_sample = _sample_cost()
    yield Result("a sample of a rank whose probes are off", each_sample * 1e6, "µs")
    sampling = each_sample * SAMPLES_A_SECOND_IN_A_PAUSE
    for library in ("NCCL", "gloo"):
        with _rank(library, SECOND) as rank:
            added = []
            for _ in range(PAIRS):
                rank.probe(False)
                without = rank.call(CALLS)
                rank.probe(True)
                added.append((rank.call(CALLS) - without) / rank.hits())
        cost = statistics.median(added)
        yield Result(f"a hit in {library}", cost * 1e6, "µs")
        with _rank(library, Settings().probe_hits_per_second) as rank:
            for what, rate, seconds, budget in (
                ("100", 100, 5, 0.2),
                ("450", 450, 20, 0.2),
                ("5,000", 5000, 60, 0.2),
                ("all that it can", 1e9, 60, 0.2),
            ):
                rank.probe(True)
                taken = rank.call(1e12, rate, seconds)
                share = 100 * (rank.hits() * cost / taken + rank.is_sampled() * sampling)
                yield Result(f"  of its time, at {what} a second", share, "%", budget)


def time_to_flag() -> Iterator[Result]:
    """With the default settings, under real torchrun."""
    job = [str(CHECKOUT / "tests/jobs/hanging.py"), "sleep", "--step-seconds=1"]
    yield _time_to_flag("from the last collective to the stall event", str(TORCH_PYTHON), job, {})
    ask = (
        "import json; from support.pretend_gpu import *;"
        "print(json.dumps([str(python_with_cuda('newest')), environment_for('newest')]))"
    )
    told = subprocess.check_output([TORCH_PYTHON, "-c", ask], cwd=CHECKOUT / "tests")
    python, variables = json.loads(told)
    with tempfile.TemporaryDirectory() as folder:
        variables |= {"STUB_DIR": folder, "FAST": "300"}
        job = [str(CHECKOUT / "tests/jobs/nccl_scenarios.py"), "skip"]
        yield _time_to_flag("the same after 300,000 calls of NCCL", python, job, variables)


def _time_to_flag(what: str, python: str, job: list[str], variables: dict[str, str]) -> Result:
    command = [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *job]
    variables = os.environ | variables | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables = runpy.run_path(f"{CHECKOUT}/tests/support/loopback.py")["on_loopback"](variables)
    quiet = subprocess.DEVNULL
    with daemon(), subprocess.Popen(command, env=variables, stdout=quiet, stderr=quiet) as started:
        try:
            while not (events := rankwatch.Client().recent_events()):
                time.sleep(0.5)
        finally:
            started.terminate()
    assert events[0].stall and events[0].stall.ranks == [1]
    return Result(what, seconds_between(events[0].stall.since, events[0].time), "s", 25)


@contextmanager
def _rank(library: str, hits_per_second: float) -> Iterator[_Rank]:
    interest = WatchFilter(frozenset(), frozenset(), False, hits_per_second)
    command = [str(TORCH_PYTHON), "-c", RANK, library]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipe = subprocess.PIPE
    with (
        closing(BpfSource(interest)) as source,
        subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, bufsize=0) as job,
    ):
        rank = _Rank(source, job)
        rank.call(CALLS)
        yield rank
