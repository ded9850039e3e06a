"""Runs work in a process of its own, which can be killed or left behind."""

import contextlib
import os
import select
import subprocess
import sys
import time
from typing import Any


def helper_command(module: str, *arguments: object) -> list[str]:
    """Returns a command that calls the module's `main`, with this process's import path."""
    paths = [path for path in sys.path if os.path.isabs(path)]
    program = (
        f"import sys; sys.path[:] = {paths!r}; from {module} import main; main(*{arguments!r})"
    )
    return [sys.executable, "-I", "-c", program]


def bounded_output(command: list[str], seconds: float, most: int, **options: Any) -> bytes | None:
    """Returns the command's output, or None if it fails or exceeds a bound. Options are Popen's.

    Not subprocess.run: the daemon may not kill a user's process, and must not wait for it.
    """
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **options,
        )
    except OSError:
        return None
    assert process.stdout
    output, deadline = bytearray(), time.monotonic() + seconds
    readable = select.poll()
    readable.register(process.stdout, select.POLLIN)
    with process.stdout, contextlib.suppress(subprocess.TimeoutExpired):
        while len(output) < most and readable.poll(max(deadline - time.monotonic(), 0) * 1000):
            if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                return None if process.wait(1) else bytes(output)
            output += chunk
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        process.kill()
        process.wait(1)
    return None
