"""What the daemon costs while it watches, and while it has nothing to watch."""

import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import rankwatch
from benchmarks.harness import Result, cpu_percent, daemon, rss_megabytes, start_rank

RANKS = WORKERS = 8
# A job is sampled faster in its first seconds.
SETTLE_SECONDS = 20
MEASURE_SECONDS = 60
RANK_WITH_WORKERS = f"""
import os, signal
os.setsid()
held = b"x" * (256 << 20)
if all(os.fork() for _ in range({WORKERS})):
    print(flush=True)
signal.pause()
"""


def map_megabytes(pid: int) -> float:
    """By the kernel's own count."""
    told = (file.read_text() for file in Path(f"/proc/{pid}/fdinfo").iterdir())
    found = (re.search(r"(?s)map_type:.*memlock:\s*(\d+).*map_id:\s*(\d+)", each) for each in told)
    return sum({each[2]: int(each[1]) for each in found if each}.values()) / 1e6


def daemon_cost() -> Iterator[Result]:
    with daemon() as process:
        time.sleep(2)  # the rest of its start
        idle = cpu_percent(process.pid, MEASURE_SECONDS)
        yield Result("CPU with no job, of one core", idle, "%", 0.05)
        command = [sys.executable, "-c", RANK_WITH_WORKERS]
        ranks = [start_rank(command, rank, RANKS, 1) for rank in range(RANKS)]
        try:
            time.sleep(SETTLE_SECONDS)
            share = cpu_percent(process.pid, MEASURE_SECONDS)
            assert sum(row.workers for row in rankwatch.Client().ranks()) == RANKS * WORKERS
            yield Result(
                f"CPU with {RANKS} ranks of {WORKERS} workers, of one core", share, "%", 0.5
            )
            yield Result("RSS then", rss_megabytes(process.pid), "MB", 48)
            yield Result("  the probes' maps", map_megabytes(process.pid), "MB", 16)
        finally:
            for rank in ranks:
                os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()
