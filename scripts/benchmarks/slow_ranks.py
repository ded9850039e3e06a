"""How often a slow rank is named and a healthy job is left alone, and what that costs."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator

import rankwatch
from benchmarks.harness import Result, cpu_percent, daemon
from benchmarks.jobs import CHECKOUT, TORCH_PYTHON

COUNT = 100
RANKS = 8
SETTLE_SECONDS, MEASURE_SECONDS = 20, 60


def accuracy() -> Iterator[Result]:
    for what, options, budget in (("slow ranks missed", [], 5), ("false alarms", ["--healthy"], 0)):
        command = [str(TORCH_PYTHON), "-m", "support.slow_runs", "--count", str(COUNT), *options]
        played = subprocess.run(command, cwd=CHECKOUT / "tests", stdout=subprocess.PIPE, text=True)
        print(played.stdout, end="")
        right = re.search(r"TOTAL.* right=(\d+)", played.stdout)
        yield Result(f"{what}, of {COUNT} runs", COUNT - int(right[1] if right else 0), "", budget)


def cost() -> Iterator[Result]:
    without = _daemon_cpu("steady", "slow_ranks = false")
    yield Result(f"CPU with {RANKS} ranks that train, unsampled", without, "%")
    yield Result("  more with sampling", _daemon_cpu("steady") - without, "%", 0.2)
    yield Result("  and once a slow rank is known", _daemon_cpu("sleep") - without, "%", 0.2)


def _daemon_cpu(scenario: str, settings: str = "") -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(TORCH_PYTHON), str(CHECKOUT / "tests/jobs/paced.py"), scenario]
    command += [f"ranks={RANKS}", f"port={port}", "sync=ddp"]
    with daemon(more=settings) as watcher:
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        try:
            time.sleep(SETTLE_SECONDS)
            while scenario == "sleep" and not rankwatch.Client().recent_events():
                time.sleep(1)
            share = cpu_percent(watcher.pid, MEASURE_SECONDS)
            assert bool(rankwatch.Client().why(job.pid).job.pace) != bool(settings)
            return share
        finally:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()
