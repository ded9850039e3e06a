"""Keeps the terminal with a command that starts a process group of its own, as `timeout` does.

Unwrapped, it would have led the foreground group already and stayed in it. Under `run` it would
find itself in the background, where reading the terminal stops it.
"""

import contextlib
import os
import signal
import time

# Such commands do it first thing, and nothing announces it.
_WATCH_SECONDS = 2.0
_POLL_INTERVAL = 0.02


class Terminal:
    def __init__(self, child: int) -> None:
        self._child = child
        self._until = time.monotonic() + _WATCH_SECONDS
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            if os.getpgrp() == os.getpid():
                self._descriptor = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)

    def is_ours(self) -> bool:
        return self._foreground() in (os.getpid(), self._child)

    def poll_interval(self) -> float | None:
        watching = self._descriptor is not None and time.monotonic() < self._until
        return _POLL_INTERVAL if watching else None

    def follow_command(self) -> None:
        with contextlib.suppress(OSError):
            if self._foreground() == os.getpid() and os.getpgid(self._child) == self._child:
                self._give_to(self._child)
                os.killpg(self._child, signal.SIGCONT)

    def take_back(self) -> None:
        with contextlib.suppress(OSError):
            if self._foreground() == self._child:
                self._give_to(os.getpid())

    def _foreground(self) -> int | None:
        with contextlib.suppress(OSError):
            if self._descriptor is not None:
                return os.tcgetpgrp(self._descriptor)
        return None

    def _give_to(self, group: int) -> None:
        assert self._descriptor is not None
        os.tcsetpgrp(self._descriptor, group)
