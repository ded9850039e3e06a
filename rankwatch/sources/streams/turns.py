"""Lets a user's followers do their longer work one at a time.

A thread that waits for the interpreter's lock wakes every millisecond. With hundreds of them, as
when many jobs start or fail together, that took all of a node's cores.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

# A turn that takes longer is probably stuck on a mount, and is no longer waited for.
_LONGEST_TURN = 1.0


class Turns:
    def __init__(self) -> None:
        self._lock, self._taken_at = threading.Lock(), 0.0

    @contextmanager
    def take(self, meanwhile: Callable[[], object], interval: float) -> Iterator[None]:
        """Wait for the turn, and call `meanwhile` at that interval until it comes."""
        while not (lock := self._lock).acquire(timeout=interval):
            meanwhile()
            if time.monotonic() - self._taken_at > _LONGEST_TURN:
                self._lock, self._taken_at = threading.Lock(), time.monotonic()
        self._taken_at = time.monotonic()
        try:
            yield
        finally:
            lock.release()


@cache
def turns_of(uid: int) -> Turns:
    """Each user has their own, since a job can make the reading of its files slow."""
    return Turns()
