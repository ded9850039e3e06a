"""Plays composed jobs under `rankwatch run`, and scores the answers against their truth.

From tests/: python -m support.compositions --help
"""

import argparse
import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.compose import compose
from support.loopback import on_loopback
from support.machine import Host

WITHOUT_PRIVILEGES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
TIERS = {"root": [], "unprivileged": WITHOUT_PRIVILEGES if os.geteuid() == 0 else []}
# silent: the report is right, but `run` printed no verdict. unplayed: the job left its plan.
GRADES = ["right", "silent", "wrong", "wrong_observed", "false_alarm", "unplayed"]
BANNER = "--- rankwatch ---"
DEADLINE = 90


def play(composition, tier, keep=None):
    """Returns its grade and a line about it. The folder of a miss is copied into `keep`."""
    # An engine outlives `run`, and writes its store, for as long as a helper of the job lives.
    with tempfile.TemporaryDirectory(prefix="rankwatch-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        run = ["rankwatch", "run", "--report", "report.json", "--"]
        command = [*TIERS[tier], *run, *composition.write(folder)]
        (folder / "command").write_text(shlex.join(command) + "\n")
        _run(command, folder, composition.output)
        grade, details = _judge(composition, tier, folder)
        if keep and grade != "right":
            kept = keep / f"{tier}-{composition.number}"
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("socket"))
    return grade, f"{tier} {composition.number} {grade}: {composition} | {details}"


def _run(command, folder, output):
    """Saves all output as `stderr`, and is the outsider who kills a process that asks for it."""
    environment = on_loopback(Host(folder).environment)
    environment.pop("PYTHONUNBUFFERED", None)
    with open(folder / "stderr", "ab", buffering=0) as saved:
        ours, theirs = os.openpty() if output == "terminal" else os.pipe()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=saved if output == "file" else theirs,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        end = time.monotonic() + DEADLINE
        try:
            while time.monotonic() < end:
                has_ended = process.poll() is not None
                if select.select([ours], [], [], 0.05)[0]:
                    saved.write(os.read(ours, 1 << 16))
                elif has_ended:
                    break
                _kill(folder / "victim")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            _kill(folder / "helper")
            os.close(ours)
            os.close(theirs)


def _kill(pid_file):
    with contextlib.suppress(OSError):
        pid = int(pid_file.read_text())
        if pid_file.parent.samefile(f"/proc/{pid}/cwd"):  # else the pid is another's by now
            os.kill(pid, signal.SIGKILL)


def _judge(composition, tier, folder):
    cause, error = composition.truth(sees_senders=tier == "root")
    if not (folder / ("culprit" if cause else "finished")).exists():
        return "unplayed", "the job did not reach its ending"
    pid = int((folder / "culprit").read_text()) if cause else None
    truth = f"truth: {_in_words(pid, cause, error)}"
    try:
        report = json.loads((folder / "report.json").read_text())
    except (OSError, ValueError):
        return "wrong", f"{truth} | no report"
    if report["tier"] and (report["tier"] in ("libbpf", "bcc")) != (tier == "root"):
        return "unplayed", f"it ran in the {report['tier']} tier"
    root = report["root_cause"] or {}
    raised = error and ((root.get("exception") or {}).get("type") or "").rpartition(".")[2]
    answer = root.get("pid"), root.get("cause"), raised
    has_printed = BANNER in (folder / "stderr").read_text(errors="replace")
    if not cause:
        grade = "false_alarm" if root or has_printed else "right"
    elif answer == (pid, cause, error):
        grade = "right" if has_printed else "silent"
    else:
        grade = "wrong_observed" if root.get("confidence") == "observed" else "wrong"
    said = f"{_in_words(*answer)}, {root['confidence']}: {root['summary']}" if root else "none"
    return grade, f"{truth} | answer{'' if has_printed else ', not printed'}: {said}"


def _in_words(*verdict):
    return " ".join(str(each) for each in verdict if each) or "healthy"


def play_all(compositions, tier, jobs, keep=None):
    """Yields what `play` returns, in order."""
    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(lambda each: play(each, tier, keep), compositions)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tier", choices=TIERS, help="default: both")
    parser.add_argument("--count", type=int, default=30, help="jobs in each tier")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the misses' folders here")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many run at once")
    options = parser.parse_args()
    compositions = [compose(options.seed, each) for each in options.only or range(options.count)]
    all_right = True
    for tier in [options.tier] if options.tier else TIERS:
        totals = Counter()
        for grade, line in play_all(compositions, tier, options.jobs, options.keep):
            totals[grade] += 1
            if grade != "right":
                all_right = False
                print(line, flush=True)
        print(f"TOTAL {tier}", *(f"{grade}={totals[grade]}" for grade in GRADES), flush=True)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
