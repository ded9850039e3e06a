"""How much later a job starts, and its `run` exits, when the store cannot be used."""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from benchmarks.harness import Result, daemon

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
sick_stores = importlib.import_module("support.sick_stores")

ROUNDS = 3
Trouble = Callable[[], AbstractContextManager[object]]
# A daemon that has the store open does not look at its header again.
OF_A_FILE = ("locked", "hanging", "damaged", "newer")
UNDER_THE_DAEMON = ("locked", "hanging")


def delay_of_a_job() -> Iterator[Result]:
    for tier in ("libbpf", "procfs"):
        run = ["rankwatch", "run", "--tier", tier]
        for name in OF_A_FILE:
            with _state_folder() as folder:
                yield from _delays(f"{tier}, {name}", run, partial(vars(sick_stores)[name], folder))
        for name, trouble in sick_stores.OF_A_DISK.items():
            with _state_folder() as folder, _small_disk(folder) as (disk, inside):
                yield from _delays(f"{tier}, {name}", inside + run, partial(trouble, disk, inside))
    for name in UNDER_THE_DAEMON:
        with _state_folder() as folder, daemon(str(folder)):
            spoil = partial(vars(sick_stores)[name], folder)
            yield from _delays(f"daemon, {name}", ["rankwatch", "run"], spoil)


def _delays(what: str, run: list[str], trouble: Trouble) -> Iterator[Result]:
    """Medians over rounds, each of a healthy run and one in trouble."""
    _timed(run, nullcontext)  # makes the store
    rounds = [(_timed(run, nullcontext), _timed(run, trouble)) for _ in range(ROUNDS)]
    for index, moment in enumerate(["the job starts", "`run` exits"]):
        delay = statistics.median(sick[index] - healthy[index] for healthy, sick in rounds)
        yield Result(f"{what}: {moment} later by", delay, "s", 1)


def _timed(run: list[str], trouble: Trouble) -> tuple[float, float]:
    """Seconds until the job's first line, and from its failure until `run` has exited."""
    command = [*run, "--", "sh", "-c", "echo; read line; exit 1"]
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        _once_possible(lambda: stack.enter_context(trouble()))
        begun = time.perf_counter()
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as job:
            assert job.stdin and job.stdout
            job.stdout.readline()
            started = time.perf_counter()
            job.stdin.close()
            job.wait()
            return started - begun, time.perf_counter() - started


def _once_possible(spoil: Callable[[], object]) -> None:
    """A lease cannot be taken while the last run's watcher has the journal open."""
    while True:
        try:
            spoil()
            return
        except BlockingIOError:
            time.sleep(0.05)


@contextmanager
def _state_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(RANKWATCH_STATE_DIR=folder, RANKWATCH_CONFIG=os.devnull)
        yield Path(folder)
        sick_stores.remove_notes(folder)


@contextmanager
def _small_disk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    with subprocess.Popen(sick_stores.holding_a_disk(folder), stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        try:
            yield sick_stores.disk_of(holder.pid, folder)
        finally:
            holder.kill()
