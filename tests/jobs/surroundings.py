"""Starts a command, and at SIGUSR1 pulls something from under it: surroundings.py WHAT COMMAND...

WHAT is `hangup` or `interrupt`, on a terminal of the command's own, or `thread`, which ends the
thread that started it.
"""

import os
import signal
import subprocess
import sys
import threading

what, *command = sys.argv[1:]
asked = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: asked.set())
master, terminal = os.openpty()
started = []


def start_and_wait():
    before = ["setpriv", "--pdeathsig", "TERM"] if what == "thread" else ["setsid", "--ctty"]
    started.append(subprocess.Popen([*before, *command], stdin=terminal))
    asked.wait()


thread = threading.Thread(target=start_and_wait)
thread.start()
thread.join()
if what == "hangup":
    os.close(master)
elif what == "interrupt":
    os.write(master, b"\x03")
sys.exit(started[0].wait() != 0)
