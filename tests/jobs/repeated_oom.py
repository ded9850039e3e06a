"""repeated_oom.py COUNT [reader | alone]: has so many ranks killed at its cgroup's memory limit.

A neighbour keeps allocating under the same limit, and is the kernel's choice after the rank. The
last line of output says how often a second process was killed. `reader` reads each rank's /proc
entry in a loop, as a careless watcher would. With `alone` the neighbour does not allocate.
The first rank waits for the end of stdin.
"""

import contextlib
import json
import mmap
import os
import signal
import sys
import time

PIECE = 512 << 10  # more than a CPU has charged in advance
RANK = """
import sys, time
open("/proc/self/oom_score_adj", "w").write("1000")
held = [b"x" * (8 << 20)]
time.sleep(0.3)
sys.stdin.read()
print(flush=True)
while True:
    held.append(b"x" * (1 << 20))
    time.sleep(0.005)
"""


def kills():
    with open("/proc/vmstat") as counts:
        return next(int(line.split()[1]) for line in counts if line.startswith("oom_kill "))


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


def allocate():
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("700")
    if "alone" in sys.argv:
        signal.pause()
    while True:
        with mmap.mmap(-1, PIECE, mmap.MAP_PRIVATE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(PIECE // mmap.PAGESIZE)
        time.sleep(0.002)


def read(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        while os.pread(file.fileno(), 4096, 0):
            pass


def one_kill(number):
    """Returns the rank's pid, and whether more than one process was killed."""
    before, (growing, output) = kills(), os.pipe()
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(20000 + number)}
    if not number:  # these make it a job at once
        variables |= {"TORCHELASTIC_RUN_ID": "first", "TORCHELASTIC_RESTART_COUNT": "0"}
    command, to_us = [sys.executable, "-S", "-c", RANK], [(os.POSIX_SPAWN_DUP2, output, 1)]
    rank = os.posix_spawn(sys.executable, command, variables, file_actions=to_us)
    os.close(output)
    os.read(growing, 1)
    os.close(growing)
    neighbour = fork(allocate)
    reader = fork(lambda: read(rank)) if "reader" in sys.argv else None
    assert os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]) == -signal.SIGKILL
    if reader:
        os.waitpid(reader, 0)
    time.sleep(0.1)  # a second kill comes within milliseconds
    os.kill(neighbour, signal.SIGTERM)
    os.waitpid(neighbour, 0)
    assert kills() > before
    return rank, kills() - before > 1


victims = dict(map(one_kill, range(int(sys.argv[1]))))
print(json.dumps({"victims": list(victims), "second_kills": sum(victims.values())}))
