"""Wakes the followers of quiet jobs when there is news, so that they need not poll."""

import contextlib
import os
import select
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from functools import cache

from rankwatch import linux

_MODIFIED_ONCE = 0x2 | 0x80000000  # IN_MODIFY | IN_ONESHOT
_EVENT = struct.Struct("i12x")  # its watch. Events on a file have no name.
_OVERFLOW = -1
_SECONDS_BETWEEN_CHECKS = 1.0


class Waker:
    """One thread and one inotify instance for all followers, since a user may have only 128."""

    def __init__(self) -> None:
        self._inotify = linux.inotify_init()
        self._lock = threading.Lock()
        self._watches: dict[threading.Event, set[int]] = {}
        self._sleepers: defaultdict[int, set[threading.Event]] = defaultdict(set)  # by watch
        self._cpu_times: dict[threading.Event, dict[int, int | None]] = {}
        threading.Thread(target=self._run, name="waker", daemon=True).start()

    def arm(
        self, wake: threading.Event, files: Collection[int], cpu_times: dict[int, int | None]
    ) -> bool:
        """Set `wake` when a file is written, or soon after a pid's CPU time changes. Can block.

        False if a file cannot be watched. Either way `disarm` must follow.
        """
        watches: set[int] = set()
        with contextlib.suppress(OSError):
            for file in files:
                path = f"/proc/self/fd/{file}"
                watches.add(linux.inotify_add_watch(self._inotify, path, _MODIFIED_ONCE))
        with self._lock:
            self._watches[wake], self._cpu_times[wake] = watches, cpu_times
            for watch in watches:
                self._sleepers[watch].add(wake)
        return len(watches) == len(files)

    def disarm(self, wake: threading.Event) -> None:
        with self._lock:
            self._cpu_times.pop(wake, None)
            for watch in self._watches.pop(wake, ()):
                self._sleepers[watch].remove(wake)
                if not self._sleepers[watch]:
                    del self._sleepers[watch]
                    with contextlib.suppress(OSError):  # it has gone if it was used
                        linux.inotify_remove_watch(self._inotify, watch)

    def _run(self) -> None:
        readable, checked = select.poll(), time.monotonic()
        readable.register(self._inotify, select.POLLIN)
        while True:
            if readable.poll(1000 * _SECONDS_BETWEEN_CHECKS):
                self._wake_readers(os.read(self._inotify, 4096))
            if time.monotonic() - checked >= _SECONDS_BETWEEN_CHECKS:
                checked = time.monotonic()
                for wake, cpu_times in self._cpu_times.copy().items():
                    if any(linux.cpu_time(pid) != before for pid, before in cpu_times.items()):
                        wake.set()

    def _wake_readers(self, events: bytes) -> None:
        with self._lock:
            for (watch,) in _EVENT.iter_unpack(events):
                for wake in self._watches if watch == _OVERFLOW else self._sleepers.get(watch, ()):
                    wake.set()


@cache
def shared_waker() -> Waker | None:
    """Return the process's one waker, or None where inotify is refused."""
    try:
        return Waker()
    except OSError:
        return None
