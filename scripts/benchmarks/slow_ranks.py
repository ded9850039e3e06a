"""How often a slow rank is named and a healthy job is left alone, and what that costs."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator

import rankwatch
from benchmarks.harness import Result, cpu_percent, daemon
from benchmarks.jobs import CHECKOUT, TORCH_PYTHON

COUNT = 100
RANKS = 8
SETTLE_SECONDS, MEASURE_SECONDS = 30, 60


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
    command = [str(TORCH_PYTHON), str(CHECKOUT / "tests/jobs/paced.py"), scenario, "sync=ddp"]
    variables = os.environ | {"WORLD_SIZE": str(RANKS), "MASTER_PORT": str(port)}
    variables |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with daemon(more=settings) as watcher:
        ranks = [
            subprocess.Popen(
                command, env=variables | {"RANK": str(rank)}, stdout=subprocess.DEVNULL
            )
            for rank in range(RANKS)
        ]
        try:
            time.sleep(SETTLE_SECONDS)
            while scenario == "sleep" and not rankwatch.Client().recent_events():
                time.sleep(1)
            share = cpu_percent(watcher.pid, MEASURE_SECONDS)
            assert bool(rankwatch.Client().why(ranks[0].pid).job.pace) != bool(settings)
            return share
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.wait()
