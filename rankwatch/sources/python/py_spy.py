"""Samples stacks with py-spy, which does not pause the process. Can block."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from functools import cache

from rankwatch.model.events import StacksSampled
from rankwatch.model.masking import mask_path
from rankwatch.model.process import ProcessKey
from rankwatch.model.remains import ThreadStack
from rankwatch.model.report import Frame
from rankwatch.sources import proc

DEADLINE = 10.0
_MAX_THREADS = 32
_MAX_FRAMES = 256
_MAX_NAME = 400


def sample_stacks(key: ProcessKey) -> StacksSampled | None:
    program, status = find_py_spy(), proc.read_file(f"/proc/{key.pid}/status")
    if not program or not status:
        return None
    started = time.monotonic_ns()
    try:
        command = [program, "dump", "--nonblocking", "--json", "--pid", str(key.pid)]
        dump = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=DEADLINE, env={}
        )
        threads = json.loads(dump.stdout)
    except (OSError, subprocess.TimeoutExpired, ValueError):
        return None
    own_pids = {key.pid, *map(int, proc.field(status, b"NSpid"))}
    stacks: list[ThreadStack] = []
    # The oldest thread is listed last.
    for thread in reversed(threads[-_MAX_THREADS:]):
        frames = [
            Frame(_text(each["filename"]), each["line"] or None, _function(each["name"]))
            for each in thread["frames"][:_MAX_FRAMES]
        ]
        number, name = thread["os_thread_id"], _text(thread["thread_name"] or "")
        is_main = number in own_pids or name == "MainThread" or (not number and not stacks)
        complete = len(frames) == len(thread["frames"])
        stacks.append(ThreadStack(started, number or 0, name, is_main, complete, frames))
    return StacksSampled(key, stacks) if any(each.frames for each in stacks) else None


def _function(name: str) -> str:
    """Without its class, as in a traceback."""
    return _text(name.rpartition(".")[2])


def _text(name: str) -> str:
    return mask_path(name[-_MAX_NAME:].encode(errors="backslashreplace").decode())


@cache
def find_py_spy() -> str | None:
    """Only from this installation: root must not run what PATH happens to find."""
    schemes = (sysconfig.get_default_scheme(), *(["posix_user"] if os.geteuid() else []))
    folders = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    return shutil.which("py-spy", path=os.pathsep.join(folders))
