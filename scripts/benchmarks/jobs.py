"""What needs PyTorch: the catalogue of causes, and how much a watched job slows down."""

import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, daemon

CHECKOUT = Path(__file__).resolve().parents[2]
TORCH_PYTHON = CHECKOUT / ".venv/bin/python"
PAIRS = 40
# Each line of input starts an epoch: a small file opened for every sample, and tensors passed
# through shared memory. The last lines give the time of a system call that does nothing.
LOADER = """
import os, sys, tempfile, time, torch, tqdm

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 40_000

    def __getitem__(self, index):
        with open(f"{folder}/{index % 500}", "rb") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)

with tempfile.TemporaryDirectory() as folder:
    for index in range(500):
        with open(f"{folder}/{index}", "wb") as file:
            file.write(bytes(4096))
    loader = torch.utils.data.DataLoader(Files(), 32, num_workers=2, persistent_workers=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for batch in tqdm.tqdm(loader):
            pass
        epoch = time.perf_counter() - start
        for _ in range(200_000):
            os.getppid()
        print(epoch, (time.perf_counter() - start - epoch) / 200_000, flush=True)
"""


def catalogue() -> Iterator[Result]:
    return _scoreboard("host")


def guest_catalogue() -> Iterator[Result]:
    return _scoreboard("guest")


def slowdown() -> Iterator[Result]:
    """One job throughout, so that both sides of a pair have the same memory layout."""
    variables = os.environ | {"RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([TORCH_PYTHON, "-c", LOADER], env=variables, **pipes) as job:  # type: ignore[call-overload]

        def epoch(watched: bool) -> list[float]:
            if watched:
                with daemon():
                    epoch(False)  # while it adopts the job
                    return epoch(False)
            job.stdin.write(b"\n")
            job.stdin.flush()
            return [float(each) for each in job.stdout.readline().split()]

        epoch(False)
        pairs = [
            {watched: epoch(watched) for watched in (n % 2 == 0, n % 2 == 1)} for n in range(PAIRS)
        ]
    changes = [100 * (pair[True][0] / pair[False][0] - 1) for pair in pairs]
    yield Result("a DataLoader on small files slows by, median", statistics.median(changes), "%", 1)
    error = 1.25 * statistics.stdev(changes) / len(changes) ** 0.5
    yield Result("the standard error of that", error, "%")
    added = statistics.median(pair[True][1] - pair[False][1] for pair in pairs)
    yield Result("added to a system call, median", added * 1e9, "ns")


def _scoreboard(where: str) -> Iterator[Result]:
    command = [str(TORCH_PYTHON), "-m", "support.scoreboard", where]
    status = subprocess.run(command, cwd=CHECKOUT / "tests").returncode
    yield Result(f"tables with a wrong answer, {where}", float(status != 0), "", 0)
