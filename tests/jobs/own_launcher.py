"""A launcher that sets no variable, and registers its ranks: own_launcher.py COMMAND...

It registers on SIGUSR1 if LATE is set. When a rank exits it asks why, and stops the other.
"""

import os
import signal
import subprocess
import sys

from progress import report

import rankwatch

client = rankwatch.Client()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
attempts = int(os.environ.get("ATTEMPTS", 1))
for attempt in range(attempts):
    ranks = [subprocess.Popen(sys.argv[1:]) for _ in range(2)]
    if "LATE" in os.environ:
        signal.sigwait([signal.SIGUSR1])
    counted = attempt if attempts > 1 else None
    jobs = [
        client.register(rank.pid, number + 2, 4, local_rank=number, name="sweep-7", attempt=counted)
        for number, rank in enumerate(ranks)
    ]
    report("registered", pids=[rank.pid for rank in ranks], jobs=jobs)
    ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid
    answer = client.why(ended, wait=True)
    report("asked", cause=answer.root_cause.cause, final=answer.final)
    for rank in ranks:
        rank.terminate()
        rank.wait()
sys.exit(1)
