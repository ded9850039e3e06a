"""Waits at the bottom of a deep and varied stack, and reports that stack as Python sees it.

It runs on every supported release, and on the one before.
"""

import asyncio
import ctypes
import logging
import os
import sys
import threading
import traceback
from pathlib import Path

from progress import report


def own_stack():
    frames = traceback.extract_stack(sys._getframe(1))
    return [{"file": each.filename, "line": each.lineno, "function": each.name} for each in frames]


def wait(name):
    return reported.append((name, own_stack()[::-1])) or os.read(never, 1)


def announce():
    """Once both threads are inside read()."""
    waiting = [Path(f"/proc/self/task/{each}/wchan") for each in (os.getpid(), helper.native_id)]
    while len(reported) < 2 or any("pipe" not in each.read_text() for each in waiting):
        os.sched_yield()
    report("ready", **dict(reported))
    if sys.argv[2:] == ["crash"]:
        ctypes.string_at(8)
    if sys.argv[2:] == ["hide"]:
        stay_busy_until_pages_are_hidden()


def stay_busy_until_pages_are_hidden():
    """NUMA balancing scans a process only while it runs."""

    def hidden_pages():
        return int(Path("/proc/vmstat").read_text().partition("numa_pte_updates ")[2].split()[0])

    def scans():
        return Path("/proc/thread-self/sched").read_text().partition("numa_scan_seq")[2].split()[1]

    before, first = hidden_pages(), int(scans())
    while hidden_pages() < before + 1000 or int(scans()) < first + 2:
        pass
    report("hidden")


class Waiting(logging.Handler):
    def __init__(self):
        super().__init__()
        logger = logging.getLogger("deep")
        logger.addHandler(self)
        logger.error(
            "a call that is spread %s",
            "over several lines",
        )

    def emit(self, record):
        wait("main")


def générateur():
    yield [Waiting() for _ in range(1)]


async def 训练():
    # A long module, from a file whose name needs four bytes a character.
    source = "x = 1\n" * 9000 + "\n" * 300 + "next(générateur())"
    exec(compile(source, "/data/\U0001f680.py", "exec"), globals())


def descend(levels):
    if levels:
        return descend(levels - 1)
    return asyncio.run(训练())


never, reported = os.pipe()[0], []
helper = threading.Thread(target=wait, args=["helper"])
helper.start()
threading.Thread(target=announce).start()
descend(int(sys.argv[1]))
