"""Samples stacks with py-spy, which does not pause the process. Can block."""

import contextlib
import json
import os
import sys
import sysconfig
import threading
import time
from functools import cache
from typing import Any

from rankwatch.model.events import StacksSampled
from rankwatch.model.last_moments import ThreadStack
from rankwatch.model.masking import mask_path
from rankwatch.model.process import ProcessKey
from rankwatch.model.report import Frame
from rankwatch.sources import proc
from rankwatch.sources.helper import bounded_output
from rankwatch.sources.job_files import Rights, rights_of
from rankwatch.sources.memory.guard import GUARD

DEADLINE = 10.0
_MAX_DUMP = 8 << 20
_MAX_THREADS = 32
_MAX_FRAMES = 256
_MAX_NAME = 400
_DEMOTING = os.path.join(os.path.dirname(__file__), "demoting.py")
# Before 3.12, a second thread can see sysconfig's variables half filled in.
_SYSCONFIG = threading.Lock()


def sample_stacks(key: ProcessKey) -> StacksSampled | None:
    program, status = find_py_spy(), proc.read_file(f"/proc/{key.pid}/status")
    rights = rights_of(key.pid)
    if not program or not status or not rights or not GUARD.allows(key.pid, for_long=True):
        return None
    started = time.monotonic_ns()
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(key.pid)]
    dump = bounded_output(_run_with(rights, command), DEADLINE, _MAX_DUMP, env={})
    # Meanwhile it may have executed a setuid program, or its pid passed to another process.
    if not dump or rights_of(key.pid) != rights or not proc.is_alive(key):
        return None
    own_pids = {key.pid, *map(int, proc.field(status, b"NSpid"))}
    with contextlib.suppress(ValueError):
        stacks = _stacks(json.loads(dump), own_pids, started)
        if any(stack.frames for stack in stacks):
            return StacksSampled(key, stacks)
    return None


def _run_with(rights: Rights, command: list[str]) -> list[str]:
    """Runs py-spy with those rights, as it parses files that the job names and follows links."""
    if not rights.differ_from_ours:
        return command
    ids = (int(DEADLINE), rights.uid, rights.gid, ",".join(map(str, rights.groups)))
    return [sys.executable, "-I", "-S", _DEMOTING, *map(str, ids), *command]


def _stacks(threads: list[Any], own_pids: set[int], started: int) -> list[ThreadStack]:
    stacks: list[ThreadStack] = []
    # The oldest thread is listed last.
    for thread in reversed(threads[-_MAX_THREADS:]):
        frames = [
            Frame(_text(frame["filename"]), frame["line"] or None, _function(frame["name"]))
            for frame in thread["frames"][:_MAX_FRAMES]
        ]
        number, name = thread["os_thread_id"], _text(thread["thread_name"] or "")
        is_main = number in own_pids or name == "MainThread" or (not number and not stacks)
        complete = len(frames) == len(thread["frames"])
        stacks.append(ThreadStack(started, number or 0, name, is_main, complete, frames))
    return stacks


def _function(name: str) -> str:
    """Returns a function's name without its class, as in a traceback."""
    return _text(name.rpartition(".")[2])


def _text(name: str) -> str:
    # Masked before the last cut, which could take away the name that marks a secret.
    text = name[-2 * _MAX_NAME :].encode(errors="backslashreplace").decode()
    return mask_path(text)[-_MAX_NAME:]


@cache
def find_py_spy() -> str | None:
    """Finds py-spy in this installation only: root must not run what PATH happens to find."""
    schemes = (sysconfig.get_default_scheme(), *(["posix_user"] if os.geteuid() else []))
    with _SYSCONFIG:
        paths = [f"{sysconfig.get_path('scripts', scheme)}/py-spy" for scheme in schemes]
    return next((path for path in paths if os.access(path, os.X_OK)), None)
