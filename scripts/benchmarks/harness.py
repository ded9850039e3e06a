"""What the benchmarks share."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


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
def daemon() -> Iterator["subprocess.Popen[str]"]:
    """One that watches this process's tree, and that clients started from here will find."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANKWATCH_SOCKET=f"{folder}/socket", RANKWATCH_STATE_DIR=folder)
        command = ["rankwatch", "daemon", "--under", str(os.getpid()), "--tier", "libbpf"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            if "listening" not in (line := process.stderr.readline()):
                raise SystemExit(line)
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
