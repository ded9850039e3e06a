"""Tells on `run`'s stderr when its job stalls or is slow, and when that clears."""

import os
import re
import sys

from rankwatch.cli.output import note_own_line
from rankwatch.cli.run.signals import start_thread
from rankwatch.cli.run.watcher import Watcher
from rankwatch.model.listings import EventRow
from rankwatch.model.messages import join, msg
from rankwatch.model.text import printable
from rankwatch.render.language import translate

_MAX_SUMMARY = 800
# The line goes where the job's own do, and must not be read as its progress.
_COUNT = re.compile(r"(step|iter|iteration)\W*(?=\d)", re.I)


class StallPrinter:
    """Follows the job's events in a thread, which alone waits if stderr is full."""

    def __init__(self, watcher: Watcher, pid: int) -> None:
        self._watcher, self._pid = watcher, pid
        self._finished = False
        if sys.stderr and watcher.is_watching:
            start_thread(self._follow)

    def finish(self) -> None:
        self._finished = True

    def _follow(self) -> None:
        for event in self._watcher.client().events(pid=self._pid):
            if self._finished:
                return
            if event.kind in ("stall", "stall_cleared", "slow", "slow_cleared"):
                line = stall_line(event)
                note_own_line(line)
                # Not through sys.stderr, whose lock a blocked write would hold at the exit.
                os.write(2, f"{line}\n".encode(sys.stderr.encoding, "backslashreplace"))


def stall_line(event: EventRow) -> str:
    summary = _COUNT.sub(r"\1 no. ", printable(translate(event.summary))[:_MAX_SUMMARY])
    if event.kind in ("stall", "slow"):
        more = translate(msg("See `rankwatch why --job {job}`.", job=printable(event.job)))
        summary = translate(join([summary, more]))
    return f"rankwatch: {summary}"
