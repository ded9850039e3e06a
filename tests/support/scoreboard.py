"""Plays the catalogue under real torchrun, and scores rankwatch beside torchrun's "Root Cause".

scripts/bench runs it: python -m support.scoreboard host|guest
"""

import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support.catalogue import CATALOGUE, FURTHER
from support.guest import guest_with_checkout
from support.machine import Host

REPEATS = 20
ROW = "{:<48} {:>4} {:>7} {:>5} {:>5}   {:>7}  {}"
_BLAMED = re.compile(r"Root Cause.*?exitcode +: (-?\d+) \(pid: (\d+)\)", re.S)
_SIGNALLED = re.compile(r"Process (\d+) got signal: (\d+)")


def play(machine, scenario):
    job, pids, culprit = scenario.play(machine, machine.torchrun)
    report = machine.ask("why", culprit)
    root = report["root_cause"] or {}
    process = culprit in (root.get("pid"), root.get("ns_pid"))
    cause = root.get("cause") == scenario.cause
    confident = root.get("confidence") in ("observed", "inferred")
    # torchrun knows no workers, so naming a worker's rank counts for it.
    acceptable = (
        {culprit, pids[1]} if root.get("role") == "worker" else {culprit, root.get("ns_pid")}
    )
    blamed, says = None, "nothing"
    if found := _BLAMED.search(job.stderr):
        blamed, says = int(found[2]), f"exitcode {found[1]}"
    elif found := _SIGNALLED.search(job.stderr):
        blamed, says = int(found[1]), f"got signal {found[2]}"
    if not (process and cause):
        print(f"  {scenario.name}: {root.get('summary')}", file=sys.stderr)
    score = {
        "runs": 1,
        "process": process,
        "cause": cause,
        "wrong": confident and not (process and cause),
        "torchrun": blamed is not None and blamed in acceptable,
    }
    return Counter({name: int(value) for name, value in score.items()}), says


def show(name, score, says=""):
    columns = [score[each] for each in ("runs", "process", "cause", "wrong", "torchrun")]
    print(ROW.format(name[:48], *columns, says), flush=True)


def score_all(machine, scenarios):
    print(f"{'':<54}{'rankwatch':^19}   torchrun")
    print(ROW.format("", "runs", "process", "cause", "wrong", "process", "says"))
    total = Counter()
    for scenario in scenarios:
        runs = [play(machine, scenario) for _ in range(REPEATS if scenario.racy else 1)]
        score = sum((each for each, _ in runs), Counter())
        show(scenario.name, score, Counter(says for _, says in runs).most_common(1)[0][0])
        total += score
    show("all", total)
    return total["runs"] == total["process"] == total["cause"]


def on_host(folder):
    host = Host(folder)
    try:
        host.start_daemon()
        return score_all(host, [each for each in CATALOGUE if not each.kernel])
    finally:
        host.clean_up()


def in_guest(folder):
    with guest_with_checkout(folder) as guest:
        return score_all(guest, [each for each in CATALOGUE + FURTHER if each.kernel])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as scratch:
        sys.exit(not {"host": on_host, "guest": in_guest}[sys.argv[1]](Path(scratch)))
