"""What the daemon costs while it watches, and while it has nothing to watch."""

import os
import signal
import sys
import time
from collections.abc import Iterator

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
        finally:
            for rank in ranks:
                os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()
