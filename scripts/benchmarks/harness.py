"""What the benchmarks share."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rankwatch import linux

IDLE_RANK = ["sh", "-c", "echo; exec sleep 600"]


@dataclass
class Result:
    what: str
    value: float
    unit: str
    budget: float | None = None

    @property
    def met(self) -> bool:
        return self.budget is None or self.value <= self.budget

    def __str__(self) -> str:
        line = f"{self.what:<48} {self.value:>8.3g} {self.unit:<3}"
        if self.budget is None:
            return line
        return f"{line} budget {self.budget:g} {self.unit}: {'met' if self.met else 'MISSED'}"


@contextmanager
def daemon(
    state: str | None = None, tier: str = "libbpf", more: str = ""
) -> Iterator["subprocess.Popen[str]"]:
    """One that watches this process's tree, and that clients started from here will find.

    Every feature is on, unless `more` has settings that say otherwise.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "config.toml")
        settings.write_text(f"metrics_file = '{folder}/rankwatch.prom'\n{more}")
        os.environ.update(
            RANKWATCH_SOCKET=f"{folder}/socket",
            RANKWATCH_STATE_DIR=state or folder,
            RANKWATCH_CONFIG=str(settings),
        )
        command = ["rankwatch", "daemon", "--under", str(os.getpid()), "--tier", tier]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            greeting = ""
            while "listening" not in greeting:
                if not (line := process.stderr.readline()):
                    raise SystemExit(greeting)
                greeting += line
            try:
                yield process
            finally:
                process.terminate()


def start_rank(
    command: list[str], rank: int, world_size: int, port: int
) -> "subprocess.Popen[bytes]":
    """Returns once the command has printed a line."""
    variables = {"RANK": str(rank), "WORLD_SIZE": str(world_size), "MASTER_PORT": str(port)}
    process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
    assert process.stdout
    with process.stdout:
        process.stdout.readline()
    return process


def cpu_seconds(pid: int) -> float:
    """Of all its threads, past and present."""
    nanoseconds = linux.cpu_time(pid)
    assert nanoseconds, f"pid {pid} has gone"
    return nanoseconds / 1e9


def cpu_percent(pid: int, seconds: float) -> float:
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return 100 * (cpu_seconds(pid) - before) / seconds


def rss_megabytes(pid: int) -> float:
    with open(f"/proc/{pid}/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def standard_error(values: list[float]) -> float:
    """Of their median."""
    low, _, high = statistics.quantiles(values, n=4)
    return float(0.93 * (high - low) / len(values) ** 0.5)


class Worker:
    """A program that answers each line of its input with a number."""

    def __init__(self, *command: str, **variables: str) -> None:
        self.process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def ask(self, line: str = "") -> float:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(f"{line}\n".encode())
        return float(self.process.stdout.readline())

    def close(self) -> None:
        self.process.communicate()
