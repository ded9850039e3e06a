"""How an engine's process starts and ends."""

import contextlib
import ctypes
import gc
import logging
import os
import resource
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from rankwatch.daemon.pausing import pause_at_oom_kills
from rankwatch.model.text import printable
from rankwatch.system import manager

_M_ARENA_MAX = -8


class _OneSafeLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"rankwatch: {printable(record.message)}"


def run_and_exit(main: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    """Set the process up for an engine, run `main`, and exit without waiting for threads."""
    import uvloop

    handler = logging.StreamHandler()
    handler.setFormatter(_OneSafeLine())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # The procfs tier holds a descriptor for each process.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    # Threads take turns anyway, so a heap for each would only hold memory. musl has no such call.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)

    # Both shorten the pauses that an answer can meet: a full collection of all that was imported,
    # and a turn of another thread.
    gc.freeze()
    sys.setswitchinterval(0.001)

    # The service is under no limit of a job's.
    if not manager.is_supervised():
        pause_at_oom_kills()

    uvloop.new_event_loop().run_until_complete(main())
    sys.stderr.flush()
    # A normal exit would wait for threads, and one may be stuck in the kernel for good.
    os._exit(0)
