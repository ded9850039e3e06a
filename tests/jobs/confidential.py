"""Stands for a program whose arguments, stack, output and files are not for the job's owner."""

import ctypes
import signal
import sys

from progress import report


def classified_function():
    print("classified output", file=sys.stderr, flush=True)
    report("ready")
    signal.sigwait([signal.SIGUSR1])
    ctypes.string_at(0xC1A55)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
classified_function()
