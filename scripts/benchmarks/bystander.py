"""A process that no watcher follows. Each line names an action, and gets its microseconds."""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable

# About what a login shell on a cluster has.
ENVIRONMENT = {f"VARIABLE_{number}": "x" * 40 for number in range(60)}
BATCHES = 25
OWN = os.getpid()


def fork_and_exec() -> None:
    if not (child := os.fork()):
        os.execve("/bin/true", ["true"], ENVIRONMENT)
    os.waitpid(child, 0)


def batch(action: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        action()
    return 1e6 * (time.perf_counter() - start) / count


ACTIONS: dict[str, tuple[Callable[[], object], int]] = {
    "signal": (lambda: os.kill(OWN, signal.SIGUSR1), 500),
    "call": (os.getppid, 4000),
    "exec": (fork_and_exec, 2),
}

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
signal.signal(signal.SIGUSR1, lambda *_: None)
for line in sys.stdin:
    print(statistics.median(batch(*ACTIONS[line.strip()]) for _ in range(BATCHES)), flush=True)
