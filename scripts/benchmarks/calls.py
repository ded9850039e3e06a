"""What the probes on system calls cost other processes and a DataLoader, here and in the guest."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, standard_error
from benchmarks.jobs import CHECKOUT, TORCH_PYTHON

SCRIPT = Path(__file__).with_name("call_costs.py")
LOADERS = {"reading": "only reads small files", "resizing": "also resizes them"}
UNPROBED = ("getppid", "read")
IN_GUEST = [str(TORCH_PYTHON), "-m", "support.guest_script"]


def on_the_host() -> Iterator[Result]:
    return _results([sys.executable, str(SCRIPT), str(TORCH_PYTHON), "300", "4096"])


def in_the_guest() -> Iterator[Result]:
    """Its clock counts instructions, since an emulator's own speed varies by several percent."""
    arguments = "/opt/torch/bin/python", "40", "1536"
    return _results([*IN_GUEST, "--counts-instructions", str(SCRIPT), *arguments])


def many_cpus() -> Iterator[Result]:
    script = CHECKOUT / "tests/jobs/on_every_cpu.py"
    printed = subprocess.check_output([*IN_GUEST, "--cpus=24", script], cwd=CHECKOUT / "tests")
    *details, pids = printed.decode().splitlines()
    print(*details, sep="\n")
    lacking = json.loads(pids)
    yield Result("with 24 CPUs, of 72 processes, lack evidence", len(lacking), "", 0)


def _results(command: list[str]) -> Iterator[Result]:
    printed = subprocess.check_output(command, cwd=CHECKOUT / "tests")
    kind, taken = json.loads(printed.splitlines()[-1])
    print(f"system calls are seen through: {kind}")
    for name, values in taken.items():
        pairs = list(zip(values["on"], values["off"], strict=True))
        changes = [100 * (on / off - 1) for on, off in pairs]
        change, error = statistics.median(changes), standard_error(changes)
        if name in LOADERS:
            yield Result(f"slowdown of a loader that {LOADERS[name]}", change, "%", 1)
        else:
            noise = round(2 * error, 1) if name in UNPROBED else None
            yield Result(f"slowdown of an unwatched {name}", change, "%", noise)
            yield Result("  which is", 1e9 * statistics.median(a - b for a, b in pairs), "ns")
        yield Result("  its standard error", error, "%")
