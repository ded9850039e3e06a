"""How long a rank with one large mapping waits for its address space, which a reader can lock."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Result

SECONDS = 20
# It has a worker, so that shared pages are counted. Time without a processor is nobody's lock.
RANK = """
import mmap, os, sys, time
held = mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE)
held.madvise(mmap.MADV_NOHUGEPAGE)
held[:: mmap.PAGESIZE] = bytes(len(held) // mmap.PAGESIZE)
reading, writing = os.pipe()
if os.fork() == 0:
    os.close(writing)
    os.read(reading, 1)
    os._exit(0)
counters = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

def clocks():
    while True:
        queued = os.pread(counters, 64, 0).split()[1]
        now, ran = time.monotonic_ns(), time.thread_time_ns()
        if queued == os.pread(counters, 64, 0).split()[1]:
            return now, now - ran - int(queued)

longest, before = [0, 0], clocks()
end = before[0] + int(sys.argv[1]) * 10**9
while before[0] < end:
    mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE).close()
    now = clocks()
    longest, before = [max(most, b - a) for most, a, b in zip(longest, before, now)], now
print(*longest)
"""


def longest_wait() -> Iterator[Result]:
    for tier in (None, "libbpf", "procfs"):
        with tempfile.TemporaryDirectory() as folder:
            run = ["rankwatch", "run", "--tier", tier, "--report", f"{folder}/report", "--"]
            command = [*(map(str, run) if tier else ()), sys.executable, "-c", RANK, str(SECONDS)]
            variables = {"RANKWATCH_STATE_DIR": folder, "RANKWATCH_SOCKET": f"{folder}/socket"}
            ran = subprocess.run(
                command, env=os.environ | variables, capture_output=True, check=True
            )
            if tier:
                with open(f"{folder}/report") as report:
                    history = json.load(report)["findings"][0]["memory"]["history"]
                assert any(point["workers"] for point in history), "its worker was not measured"
        gap, blocked = (int(word) / 1e6 for word in ran.stdout.split())
        where = f"in the {tier} tier" if tier else "with no watcher"
        yield Result(f"8 GiB mapped: longest block {where}", blocked, "ms", 5 if tier else None)
        yield Result("  longest mmap, with waits for a processor", gap, "ms")
