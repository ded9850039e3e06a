"""A rank with more threads, children or output than the probes' tables hold: ACTION NUMBER.

It acts, reports that it is ready, and raises at SIGUSR1.
"""

import atexit
import os
import signal
import sys
import threading

from progress import report


def start_threads(count):
    for _ in range(count):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def start_workers(count):
    """Each has written to both of its streams before the next one starts."""
    for _ in range(count):
        done, tell = os.pipe()
        if not (worker := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.write(1, b"loading a shard\n")
            os.write(2, b"UserWarning: it is slow\n")
            os.close(tell)
            signal.pause()
        os.close(tell)
        os.read(done, 1)
        os.close(done)
    return worker


def print_at_exit(count):
    def summarise():
        for number in range(count):
            print(f"eval/metric_{number:04} {'x' * 120}", file=sys.stderr)

    atexit.register(summarise)


def descend(depth):
    """With frames that differ, so that Python prints each."""
    if not depth:
        raise ValueError("the batch is empty")
    return descend(depth - 1) if depth % 2 else (lambda: descend(depth - 1))()


action, number, *depth = sys.argv[1:]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("warming up", file=sys.stderr)
report("ready", worker=globals()[action](int(number)))
signal.sigwait([signal.SIGUSR1])
descend(int(depth[0]) if depth else 0)
