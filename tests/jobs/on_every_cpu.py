"""Kills 8 ranks of 8 workers, spread over all CPUs, and prints those that lack any evidence."""

import json
import subprocess
import sys
import time

from rankwatch import Client

AWAIT_INTERPRETERS = [sys.executable, "/opt/rankwatch/jobs/await_interpreters.py"]
MAIN_PID = ["systemctl", "show", "--value", "-p", "MainPID", "rankwatch"]
RANK = """
import os, signal, sys

def work(number):
    os.sched_setaffinity(0, [number % os.cpu_count()])
    os.write(2, b"I am %d\\n" % os.getpid())
    os.write(1, b"%d\\n" % os.getpid())
    signal.pause()

os.write(1, b"%d\\n" % os.getpid())
sys.stdin.readline()
rank = int(os.environ["RANK"])
work(9 * rank + next((worker for worker in range(8) if not os.fork()), 8))
"""


def is_complete(client, pid):
    report = client.why(pid)
    own = report.finding(report.subject)
    in_work = [frame.function for frame in own.stack or []] == ["work", "<module>"]
    has = {
        "a finding": own.pid == pid,
        "sender": own.sender,
        "memory": own.memory,
        "stack": in_work,
        "output": f"I am {pid}" in (own.output or []),
    }
    if lacks := [name for name, found in has.items() if not found]:
        print(own.role, pid, "lacks", *lacks, *own.missing)
    return not lacks


subprocess.run(["systemctl", "start", "rankwatch"], check=True)
ranks = [
    subprocess.Popen(
        [sys.executable, "-c", RANK],
        env={"RANK": str(rank), "WORLD_SIZE": "8", "MASTER_PORT": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    for rank in range(8)
]
client = Client(timeout=300)
for rank in ranks:
    rank.stdout.readline()
while sum(bool(row.rss) for row in client.ranks()) < len(ranks):
    time.sleep(1)  # each answer takes the emulated daemon's time
daemon = subprocess.check_output(MAIN_PID, text=True).strip()
subprocess.run([*AWAIT_INTERPRETERS, daemon, *(str(rank.pid) for rank in ranks)], check=True)
for rank in ranks:
    rank.stdin.close()
pids = [int(rank.stdout.readline()) for rank in ranks for _ in range(9)]
workers = sorted(set(pids) - {rank.pid for rank in ranks})
# Not from here, since a launcher that ends workers is cleaning up.
subprocess.run(["kill", "-9", *map(str, workers)], check=True)
lacking = [pid for pid in workers if not is_complete(client, pid)]
for rank in ranks:
    rank.kill()
    rank.wait()
print(json.dumps(lacking + [rank.pid for rank in ranks if not is_complete(client, rank.pid)]))
