"""A script that restarts its job again and again, and many jobs at once without eBPF."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import rankwatch
from benchmarks.harness import Result, cpu_percent, daemon, rss_megabytes

RESTARTS, FIRST_RESTARTS = 5000, 50
IDLE_JOBS = 200
# A young job is sampled faster, and saved more often.
SETTLE_SECONDS = 60
MEASURE_SECONDS = 60
# Long enough for the engine to let go of the jobs that have ended.
REST_SECONDS = 5

# A launcher whose rank 3 is killed.
FAILING_LAUNCHER = """
import posix, time
shared = {"WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0"}
ranks = [
    posix.posix_spawn("/bin/sleep", ["sleep", "60"], shared | {"RANK": str(rank)})
    for rank in range(8)
]
time.sleep(0.005)
posix.kill(victim := ranks.pop(3), 9)
posix.waitpid(victim, 0)
for pid in ranks:
    posix.kill(pid, 15)
    posix.waitpid(pid, 0)
posix._exit(1)
"""
# For each number that it reads, it starts the launcher so many times, and prints a line.
RESTARTING_SCRIPT = 'while read n; do for _ in $(seq "$n"); do "$@"; done; echo; done; exit 1'

WAITING_LAUNCHER = """
import posix, sys
shared = {"WORLD_SIZE": "2", "MASTER_PORT": sys.argv[1]}
command = [sys.executable, "-S", "rank.py", sys.argv[1]]
ranks = [posix.posix_spawn(command[0], command, shared | {"RANK": rank}) for rank in "01"]
posix.waitpid(ranks[1], 0)
posix.kill(ranks[0], 15)
posix.waitpid(ranks[0], 0)
posix._exit(1)
"""
# Rank 1 raises once its input is closed.
WAITING_RANK = """
import posix, sys, time
print("step 1", flush=True)
posix.read(0, 1)
if posix.environ[b"RANK"] == b"0":
    time.sleep(600)
raise ValueError(f"job {sys.argv[1]}")
"""


def restarts(count: int = RESTARTS) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        launcher, report = Path(folder, "launcher.py"), Path(folder, "report.json")
        launcher.write_text(FAILING_LAUNCHER)
        script = ["sh", "-c", RESTARTING_SCRIPT, "sh", sys.executable, "-S", str(launcher)]
        own = {"RANKWATCH_SOCKET": f"{folder}/none", "RANKWATCH_STATE_DIR": folder}
        with subprocess.Popen(
            ["rankwatch", "run", "--report", str(report), "--", *script],
            env=os.environ | own | {"RANKWATCH_CONFIG": os.devnull},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        ) as run:
            early = _engine_size_after(run, FIRST_RESTARTS)
            late = _engine_size_after(run, count - FIRST_RESTARTS)
            start = time.monotonic()
            run.communicate()
            ending = time.monotonic() - start
        told = rankwatch.Report.from_dict(json.loads(report.read_text()))
    root, past = told.root_cause, told.job.past_failures
    counted = 1 + sum(1 + failure.left_out for failure in past)
    is_right = root and (root.rank, root.cause, counted) == (3, "killed_by_process", count)
    yield Result(f"RSS of the engine after {count:,} restarts", late, "MB")
    yield Result(f"  its growth since restart {FIRST_RESTARTS}", late - early, "MB", 5)
    yield Result("  from the script's end to that of `run`", ending, "s", 1)
    yield Result("  wrong verdicts or counts of failures", float(not is_right), "", 0)


def idle_jobs(count: int = IDLE_JOBS) -> Iterator[Result]:
    """Each has a launcher and two ranks, which share a log file. At the end all fail at once."""
    with tempfile.TemporaryDirectory() as folder, daemon(tier="procfs") as process:
        Path(folder, "launcher.py").write_text(WAITING_LAUNCHER)
        Path(folder, "rank.py").write_text(WAITING_RANK)
        waiting, release = os.pipe()
        try:
            launchers = [_start_launcher(folder, number, waiting) for number in range(count)]
            time.sleep(SETTLE_SECONDS)
            share = cpu_percent(process.pid, MEASURE_SECONDS)
            size = rss_megabytes(process.pid)
        finally:
            os.close(waiting)
            os.close(release)
        for launcher in launchers:
            launcher.wait()
        time.sleep(REST_SECONDS)
        client = rankwatch.Client(timeout=120)  # it has 200 verdicts to give first
        roots = [client.why(launcher.pid).root_cause for launcher in launchers]
    wrong = sum(not root or root.rank != 1 for root in roots)
    vague = [
        root
        for number, root in enumerate(roots)
        if not root or not root.summary.endswith(f"ValueError: job {number}")
    ]
    for root in filter(None, vague):
        print(root.summary, *root.missing, *root.output or [], file=sys.stderr)
    yield Result(f"CPU with {count} idle jobs, without eBPF", share, "%", 10)
    yield Result("  RSS", size, "MB")
    yield Result("  verdicts on the wrong rank, or none", wrong, "", 0)
    yield Result("  verdicts without the exception", len(vague), "", 0)


def _engine_size_after(run: "subprocess.Popen[bytes]", count: int) -> float:
    assert run.stdin and run.stdout
    run.stdin.write(b"%d\n" % count)
    run.stdout.readline()
    time.sleep(REST_SECONDS)
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    (engine,) = [
        pid for pid in children if b"embedded" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    return rss_megabytes(int(engine))


def _start_launcher(folder: str, number: int, waiting: int) -> "subprocess.Popen[bytes]":
    with open(f"{folder}/{number}.out", "wb") as log:
        command = [sys.executable, "-S", "launcher.py", str(number)]
        return subprocess.Popen(command, cwd=folder, stdin=waiting, stdout=log, stderr=log)
