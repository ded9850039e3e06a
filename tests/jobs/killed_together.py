"""Starts jobs of idle ranks, kills each with one command, and prints what the daemon found."""

import json
import os
import subprocess
import sys
from pathlib import Path

from rankwatch import Client


def is_starting(rank):
    return Path(f"/proc/{rank.pid}/stat").read_text().rpartition(")")[2].split()[0] in "RD"


def start_and_kill(port, size):
    variables = {"WORLD_SIZE": str(size), "MASTER_PORT": str(port)}
    ranks = [
        subprocess.Popen(["sleep", "600"], env=variables | {"RANK": str(number)})
        for number in range(size)
    ]
    while any(map(is_starting, ranks)):
        os.sched_yield()
    subprocess.run(["kill", "-9", *(str(each.pid) for each in ranks)], check=True)
    for rank in ranks:
        rank.wait()
    findings = Client(timeout=120).why(ranks[0].pid).findings
    return sorted((each.rank, each.cause) for each in findings if each.role == "rank")


jobs, size = map(int, sys.argv[1:])
print(json.dumps([start_and_kill(port, size) for port in range(1, jobs + 1)]))
