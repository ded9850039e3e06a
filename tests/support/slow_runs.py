"""Plays seeded jobs with a slow rank, and healthy ones, and grades what rankwatch says of them.

python -m support.slow_runs --count 100 [--healthy] [--seed N] [--only INDEX...]
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from support.machine import Host
from support.paced_jobs import pids_of, start_ranks

# Each scenario of tests/jobs/paced.py with its reason, and the share of a core that it burns.
FAULTS = {
    "data_loader": ("slow.data_loader", 0),
    "sleep": ("slow.sleep", 0),
    "work": ("slow.work", 0.3),
    "storage": ("slow.storage", 0.1),
    "garbage": ("slow.garbage_collection", 0.3),
    "no_workers": ("slow.data_loader", 0.3),
    "shared_core": ("slow.cpu_shared", 1.2),
    "threads": ("slow.threads", 1.2),
}
HEALTHY = ["steady", "warm_up", "compiling", "evaluation", "joint_evaluation", "generation"]
HEALTHY += ["own_task", "saving", "accumulation", "pipeline"]
DEADLINE = 60
_JOBS_AT_ONCE = 8
# More would make the jobs slow each other down.
_CORES_AT_ONCE = 1.25


class Run(NamedTuple):
    index: int
    scenario: str
    ranks: int
    options: dict

    @property
    def cores(self):
        spinning = 0.03 * self.ranks * (self.options["backend"] == "nccl")
        return FAULTS.get(self.scenario, (None, 0.05))[1] + spinning


def plan(seed, index, healthy):
    chance = random.Random(f"{seed} {index} {healthy}")
    # Those that take a whole machine are fewer.
    scenario = (
        chance.choice(HEALTHY)
        if healthy
        else chance.choices([*FAULTS], [6, 5, 5, 4, 4, 3, 1, 1])[0]
    )
    ranks = chance.randint(2, 4)
    options = {
        "seed": index,
        "backend": chance.choice(["gloo", "nccl"]),
        "sync": chance.choice(["ddp", "plain", "async"]),
        "step": round(chance.uniform(0.1, 0.5), 2),
        "faulty": chance.randrange(ranks),
        "loss": round(chance.choice([0.15, 0.2, chance.uniform(0.15, 0.5)]), 2),
    }
    if scenario in ("shared_core", "threads"):  # for which each rank needs a core
        ranks, options["faulty"], options["loss"] = 2, options["faulty"] % 2, 0.45
    if chance.random() < 0.5:
        options["prints"] = 1
    return Run(index, scenario, ranks, options)


def play(runs):
    """Yields each run with its first event, if any, and the seconds until that."""
    host = Host(Path(tempfile.mkdtemp(prefix="rankwatch-")))
    try:
        host.start_daemon()
        jobs = [
            start_ranks(host, run.scenario, run.ranks, run.options | {"held": 1}, STUB_SPIN="5")
            for run in runs
        ]
        pids = [pids_of(job) for job in jobs]
        if any(run.scenario == "shared_core" for run in runs):
            host.start("taskset", "-c", os.cpu_count() - 1, "sh", "-c", "while :; do :; done")
        open_runs = {host.client.why(pid=each[0]).job.id: at for at, each in enumerate(pids)}
        for pid in (pid for each in pids for pid in each.values()):
            os.kill(pid, signal.SIGUSR1)
        began = time.monotonic()
        while open_runs and time.monotonic() - began < DEADLINE:
            time.sleep(1)
            for event in reversed(host.client.recent_events(1000)):
                if (at := open_runs.pop(event.job, None)) is not None:
                    yield runs[at], event, time.monotonic() - began
                    for rank in jobs[at]:
                        os.killpg(rank.pid, signal.SIGKILL)
        for job, at in open_runs.items():
            pace = host.client.why(job=job).job.pace
            assert pace and len(pace.ranks) == runs[at].ranks, f"{runs[at]} was not sampled"
            if folder := os.environ.get("SAVE_BUNDLES"):
                host.run(
                    "rankwatch", "bundle", "--job", job, "-o", f"{folder}/{runs[at].index}.json.gz"
                )
            yield runs[at], None, None
    finally:
        host.clean_up()
        shutil.rmtree(host.folder, ignore_errors=True)


def grade(run, event):
    if run.scenario not in FAULTS:
        return "false_alarm" if event else "right"
    if not event:
        return "missed"
    if not event.slow or event.slow.ranks != [run.options["faulty"]]:
        return "wrong_rank"
    return "right" if event.slow.reason == FAULTS[run.scenario][0] else "wrong_reason"


def waves(runs):
    """Packs the runs into groups that fit on the machine together."""
    groups = []
    for run in sorted(runs, key=lambda run: -run.cores):
        fitting = (
            group
            for group in groups
            if len(group) < _JOBS_AT_ONCE
            and sum(each.cores for each in group) + run.cores <= max(_CORES_AT_ONCE, group[0].cores)
        )
        if group := next(fitting, None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--healthy", action="store_true")
    parser.add_argument("--only", type=int, nargs="+")
    asked = parser.parse_args()
    runs = [plan(asked.seed, index, asked.healthy) for index in asked.only or range(asked.count)]
    totals = Counter()
    for wave in waves(runs):
        for run, event, seconds in play(wave):
            totals[result := grade(run, event)] += 1
            told = f"after {seconds:.0f} s: {event.summary}" if event else ""
            print(result, *run, told, flush=True)
    print("TOTAL", *(f"{name}={count}" for name, count in totals.items()))


if __name__ == "__main__":
    main()
