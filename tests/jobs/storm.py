"""Starts and signals processes that are no part of a job: storm.py [ROUNDS [NAME=VALUE...]]."""

import itertools
import os
import signal
import sys

from progress import report

# A long command line fills the probes' buffer sooner.
PADDING = "x" * 1500

environment = os.environ | dict(each.split("=") for each in sys.argv[2:])
signal.signal(signal.SIGUSR1, lambda *_: None)
for number in itertools.islice(itertools.count(1), int(sys.argv[1]) if sys.argv[1:] else None):
    child = os.posix_spawn("/bin/sleep", ["sleep", "600", PADDING], environment)
    os.kill(child, signal.SIGKILL)
    for _ in range(20):
        os.kill(os.getpid(), signal.SIGUSR1)
    os.waitpid(child, 0)
    if number % 1000 == 0:
        report("stormed")
