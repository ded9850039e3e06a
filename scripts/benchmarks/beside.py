"""rankwatch beside no watcher, and beside a bare bpftrace script on the same tracepoints."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import rankwatch
from benchmarks.harness import (
    IDLE_RANK,
    Result,
    Worker,
    cpu_seconds,
    daemon,
    rss_megabytes,
    standard_error,
    start_rank,
)
from benchmarks.jobs import TORCH_PYTHON
from benchmarks.latency import milliseconds_to_finding

ROUNDS = 24
CPU_SECONDS = 30
SCRIPT = Path(__file__).with_name("bare.bt")
# Each line of input runs 15 steps with a progress bar, and gets the median step's milliseconds.
TRAINING = """
import statistics, sys, time, torch, tqdm

layers = [each for _ in range(3) for each in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
model, data = torch.nn.Sequential(*layers), torch.randn(64 * 15, 512)
optimizer = torch.optim.Adam(model.parameters(), 1e-6)
for _ in sys.stdin:
    marks = [time.perf_counter()]
    for batch in tqdm.tqdm(torch.utils.data.DataLoader(data, 64), mininterval=0):
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        marks.append(time.perf_counter())
    print(1000 * statistics.median(b - a for a, b in zip(marks, marks[1:])), flush=True)
"""
ROWS = {
    "signal": "a signal of an unwatched process, µs",
    "call": "its system call, µs",
    "exec": "its fork and exec, µs",
    "step": "a step of a watched training loop, ms",
    "cpu": "CPU meanwhile, % of a core",
    "rss": "RSS, MB",
    "start": "start-up, s",
    "answer": "death to answer, ms",
}


class Watcher(NamedTuple):
    pid: int
    seconds_to_start: float
    answer_time: Callable[["subprocess.Popen[bytes]"], float]


def side_by_side() -> Iterator[Result]:
    """The watchers take turns, since a machine drifts by more than they cost."""
    watchers = {"no watcher": _nothing, "bpftrace": _bpftrace, "rankwatch": _rankwatch}
    taken: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    rank = {"RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    with (
        # setsid takes it out of the watched tree. It ends with its input.
        closing(Worker("setsid", "-f", sys.executable, "-m", "benchmarks.bystander")) as bystander,
        closing(Worker(str(TORCH_PYTHON), "-c", TRAINING, **rank)) as training,
    ):
        training.ask()
        for number in range(ROUNDS):
            for name in list(watchers)[:: 1 if number % 2 else -1]:
                with watchers[name](training.process.pid) as watcher:
                    for row, value in _measure(watcher, bystander, training, is_first=not number):
                        taken[row, name].append(value)

    print(f"{'':<44}", *(f"{name:>11}" for name in watchers))
    for row, what in ROWS.items():
        cells = [
            taken[row, name] and f"{statistics.median(taken[row, name]):.4g}" for name in watchers
        ]
        print(f"{what:<44}", *(f"{each or '':>11}" for each in cells))

    def against(row: str, other: str) -> list[float]:
        pairs = zip(taken[row, "rankwatch"], taken[row, other], strict=True)
        return [100 * (own / theirs - 1) for own, theirs in pairs]

    for what, changes, budget in (
        ("a signal, longer than under bpftrace", against("signal", "bpftrace"), 0),
        ("a training step, longer than unwatched", against("step", "no watcher"), 1),
    ):
        yield Result(what, statistics.median(changes), "%", budget)
        yield Result("  its standard error", standard_error(changes), "%")


def fork_and_exec() -> Iterator[Result]:
    alone = ["unshare", "--pid", "--fork", "--mount-proc"]
    printed = subprocess.check_output([*alone, sys.executable, "-m", "benchmarks.node_probes"])
    change, error = map(float, printed.split())
    yield Result("slowdown of an unwatched fork and exec", change, "%", 2)
    yield Result("  its standard error", error, "%")


def _measure(
    watcher: Watcher | None, bystander: Worker, training: Worker, is_first: bool
) -> Iterator[tuple[str, float]]:
    for _ in range(4):  # while a new daemon probes the job
        training.ask()
    yield "step", statistics.median(training.ask() for _ in range(5))
    for action in ("signal", "call", "exec"):
        yield action, bystander.ask(action)
    if not watcher:
        return
    if is_first:
        start, before = time.monotonic(), cpu_seconds(watcher.pid)
        while time.monotonic() - start < CPU_SECONDS:
            training.ask()
        yield "cpu", 100 * (cpu_seconds(watcher.pid) - before) / (time.monotonic() - start)
    yield "start", watcher.seconds_to_start
    with start_rank(IDLE_RANK, 0, 1, 1) as victim:
        yield "answer", watcher.answer_time(victim)
    yield "rss", rss_megabytes(watcher.pid)


@contextmanager
def _nothing(_: int) -> Iterator[None]:
    yield


@contextmanager
def _rankwatch(trainer: int) -> Iterator[Watcher]:
    start = time.perf_counter()
    with daemon() as process:
        seconds = time.perf_counter() - start
        while not any(row.pid == trainer and row.rss for row in rankwatch.Client().ranks()):
            time.sleep(0.05)
        yield Watcher(process.pid, seconds, milliseconds_to_finding)


@contextmanager
def _bpftrace(trainer: int) -> Iterator[Watcher]:
    folder = "/sys/kernel/tracing"
    script = f'mountpoint -q {folder} || mount -t tracefs none {folder}; exec bpftrace -B line "$@"'
    arguments = [str(each) for each in (SCRIPT, os.getpid(), trainer)]
    command, start = ["unshare", "--mount", "sh", "-ec", script, "sh", *arguments], time.time()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:

        def await_line(wanted: str) -> None:
            assert process.stdout
            seen = ""
            while (line := process.stdout.readline()) != f"{wanted}\n":
                seen += line
                if not line:
                    raise SystemExit(f"bpftrace has ended:\n{seen}")

        def answer_time(victim: "subprocess.Popen[bytes]") -> float:
            killed = time.perf_counter()
            victim.kill()
            await_line(f"exit {victim.pid}")
            return 1000 * (time.perf_counter() - killed)

        try:
            await_line("ready")
            yield Watcher(process.pid, time.time() - start, answer_time)
        finally:
            process.kill()  # it misses a SIGTERM that comes while it prints
