"""Keeps an engine still while a memory limit that it shares with its job is being reached.

Since Linux 6.19.9 a cgroup's OOM killer does not see a victim that is exiting (a72f73c4dd9b), so
whatever asks for a page before the victim's are free brings a second kill. Near a limit merely
running does that, as the kernel has taken back the pages of all code. So every thread stops ahead
of the kill, and goes on at the next exit under that limit, which comes after the freeing.
"""

import contextlib
import ctypes
import math
import os
import re
import select
import struct
import sys
import threading
import time

from rankwatch import linux
from rankwatch.sources.memory.guard import GUARD, Room, margin

# Nothing but a kill shows how a kernel behaves, so its number has to do.
_FIRST_AFFECTED = (6, 19, 9)
# Bytes a second, of which a look sees a few steps before the limit.
_FAST_GROWTH = 2 << 30
# Seconds.
_BETWEEN_LOOKS = (0.03, 1.0)
_WITHOUT_A_LIMIT = 10.0
_AHEAD = 0.2
_AHEAD_WITHIN_THE_MARGIN = 2.0
_LONGEST_PAUSE = 3.0
_LOOKS_TO_STOP = 10
_LAG_KEPT = 0.9  # from one look to the next
_MAX_AWAITED = 1024
_POLLED = struct.Struct("ihh")
_libc = ctypes.PyDLL(None)


def pause_at_oom_kills() -> None:
    """Starts a thread that does so, on the kernels that need it."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:3]))
    if release >= _FIRST_AFFECTED:
        threading.Thread(target=_watch_limits, name="pausing", daemon=True).start()


def _watch_limits() -> None:
    earlier: dict[str | None, Room] = {}
    shortest, longest = _BETWEEN_LOOKS
    due, lag = time.monotonic(), 0.0
    while True:
        rooms = GUARD.limits_of(os.getpid())
        lag = max(time.monotonic() - due, _LAG_KEPT * lag)
        closing = (now for now in rooms if is_about_to_fill(earlier.get(now.cgroup, now), now, lag))
        full, earlier = next(closing, None), {room.cgroup: room for room in rooms}
        if full and full.cgroup and GUARD.cgroups:
            if stop_until_an_exit(GUARD.cgroups.processes(full.cgroup), _LONGEST_PAUSE):
                earlier = {}  # the engine has that exit to look at
            due = time.monotonic()
            continue
        waits = (min(max(room.free / _FAST_GROWTH, shortest), longest) for room in rooms)
        wait = min(waits, default=_WITHOUT_A_LIMIT)
        due = time.monotonic() + wait
        time.sleep(wait)


def is_about_to_fill(before: Room, now: Room, lag: float) -> bool:
    """`lag` is how late a look can be. Stopping takes several times as long."""
    grown = before.free - now.free
    left = now.free * (now.time - before.time) / grown if grown > 0 else math.inf
    if now.free < margin(now.limit, for_long=True):
        ahead = _AHEAD_WITHIN_THE_MARGIN + _LOOKS_TO_STOP * lag
    else:  # one pause after another would keep back the warning that is due here
        ahead = min(_AHEAD + _LOOKS_TO_STOP * lag, _LONGEST_PAUSE)
    return left < ahead and now.free < now.limit // 3


def stop_until_an_exit(pids: list[int], seconds: float) -> bool:
    """Stops all of this process's threads. Returns whether one of those processes has exited."""
    with contextlib.ExitStack() as undo:
        waiting, pidfds = select.poll(), set()
        for pid in pids[:_MAX_AWAITED]:
            with contextlib.suppress(OSError):
                pidfds.add(pidfd := linux.pidfd_open(pid))
                undo.callback(os.close, pidfd)
                waiting.register(pidfd, select.POLLIN)
        pidfds -= {pidfd for pidfd, _ in waiting.poll(0)}
        polled = b"".join(_POLLED.pack(pidfd, select.POLLIN, 0) for pidfd in pidfds)
        # A call through PyDLL keeps the interpreter's lock, which the others then ask for seldom.
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(seconds)
        entries = ctypes.create_string_buffer(polled)
        return bool(_libc.poll(entries, ctypes.c_ulong(len(pidfds)), int(seconds * 1000)) > 0)
