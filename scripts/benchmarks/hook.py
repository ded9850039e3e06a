"""What `run --hook` adds to the start of a job's Python."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Result

PAIRS = 100
# It runs under the hook, and starts interpreters with and without it in turn.
COMPARE = f"""
import os, subprocess, sys, time
def start(environment):
    before = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)
    return 1000 * (time.perf_counter() - before)
hooked = dict(os.environ)
plain = hooked | {{"PYTHONPATH": hooked["PYTHONPATH"].partition(":")[2]}}
for _ in range({PAIRS}):
    print(start(hooked) - start(plain))
"""


def hook_start_up() -> Iterator[Result]:
    run = ["rankwatch", "run", "--tier", "procfs", "--hook", "--", sys.executable, "-c", COMPARE]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"RANKWATCH_STATE_DIR": folder}
        printed = subprocess.run(run, env=environment, capture_output=True, check=True).stdout
    delay = statistics.median(map(float, printed.split()))
    yield Result("a Python starts later with --hook, median", delay, "ms", 20)
