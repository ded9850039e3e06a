"""What needs PyTorch: the catalogue of causes, and how much a watched job slows down."""

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.harness import Result, Worker, standard_error
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf.source import BpfSource

CHECKOUT = Path(__file__).resolve().parents[2]
TORCH_PYTHON = CHECKOUT / ".venv/bin/python"
PAIRS = 300
# Each line of input starts an epoch: a small file is opened for every sample, and batches pass
# through shared memory. With a side, each sample is also resized as an image would be.
LOADER = """
import sys, tempfile, time, torch, tqdm

side = int(sys.argv[1])

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 640 if side else 4096

    def __getitem__(self, index):
        with open(f"{folder}/{index % 500}", "rb") as file:
            sample = torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)
        if not side:
            return sample
        image = sample.view(1, 3, 32, 32) / 255
        return torch.nn.functional.interpolate(image, side, mode="bilinear")

with tempfile.TemporaryDirectory() as folder:
    for index in range(500):
        with open(f"{folder}/{index}", "wb") as file:
            file.write(bytes(3072))
    loader = torch.utils.data.DataLoader(Files(), 32, num_workers=1, persistent_workers=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for batch in tqdm.tqdm(loader):
            pass
        print(time.perf_counter() - start, flush=True)
"""
Measure = Callable[[], float]


def catalogue() -> Iterator[Result]:
    return _scoreboard("host")


def guest_catalogue() -> Iterator[Result]:
    return _scoreboard("guest")


def guest_tools() -> Iterator[Result]:
    command = [str(TORCH_PYTHON), "-m", "support.footprints"]
    printed = subprocess.check_output(command, cwd=CHECKOUT / "tests", text=True)
    for name, seconds, megabytes in re.findall(r"^FOOTPRINT (\S+) (\S+) (\S+)$", printed, re.M):
        yield Result(f"in the guest, start-up of {name}", float(seconds), "s")
        yield Result("  its RSS", float(megabytes), "MB")


def slowdown() -> Iterator[Result]:
    """The probe is switched every epoch, since a machine drifts by more than it costs."""
    own = proc.stat(os.getpid())
    assert own
    with closing(BpfSource(WatchFilter(frozenset(), frozenset(), whole_node=False))) as source:
        source.watch(own.key, descendants=True)
        added = [on - off for on, off in _pairs(source, _system_call)]
        yield Result("added to a system call, median", statistics.median(added) * 1e9, "ns")
        for what, side in (("only reads small files", 0), ("also resizes them", 96)):
            loader = Worker(str(TORCH_PYTHON), "-c", LOADER, str(side), OMP_NUM_THREADS="1")
            with closing(loader):
                loader.ask()
                changes = [100 * (on / off - 1) for on, off in _pairs(source, loader.ask)]
            yield Result(f"slowdown of a loader that {what}", statistics.median(changes), "%", 1)
            yield Result("  its standard error", standard_error(changes), "%")


def _pairs(source: BpfSource, measure: Measure) -> Iterator[tuple[float, float]]:
    for number in range(PAIRS):
        taken = {}
        for watched in (number % 2 == 0, number % 2 == 1):
            source.inspector.follow_system_calls(watched)
            source.inspector.call_probes.wait()
            taken[watched] = measure()
        source.read()
        yield taken[True], taken[False]


def _system_call(count: int = 10_000) -> float:
    start = time.perf_counter()
    for _ in range(count):
        os.getppid()
    return (time.perf_counter() - start) / count


def _scoreboard(where: str) -> Iterator[Result]:
    command = [str(TORCH_PYTHON), "-m", "support.scoreboard", where]
    status = subprocess.run(command, cwd=CHECKOUT / "tests").returncode
    yield Result(f"tables with a wrong answer, {where}", float(status != 0), "", 0)
