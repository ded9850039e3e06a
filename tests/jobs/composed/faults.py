"""The plan of a composed job, and the ways in which its processes die."""

import ctypes
import errno
import json
import os
import sys
import time
import types

with open("plan.json") as file:
    plan = types.SimpleNamespace(**json.load(file))
ERRORS = {
    "KeyError": KeyError("labels"),
    "ValueError": ValueError("Expected input batch_size (8) to match target batch_size (7)."),
    "RuntimeError": RuntimeError("mat1 and mat2 shapes cannot be multiplied (8x64 and 32x64)"),
    "OSError": OSError(errno.EBADMSG, "Bad message", "data/shard-0007.tar"),
    "AssertionError": AssertionError(),
}


def note(name, value=""):
    """Writes a file that nobody can see half written."""
    with open(f".{os.getpid()}", "w") as file:
        file.write(str(value))
    os.rename(file.name, name)


def await_note(name):
    for _ in range(3000):
        if os.path.exists(name):
            with open(name) as file:
                return file.read()
        time.sleep(0.02)
    sys.exit(f"no {name}")


def die(how):
    note("culprit", os.getpid())
    if how == "segfault":
        ctypes.string_at(8)
    elif how == "abort":
        os.abort()
    elif how == "killed":
        note("victim", os.getpid())
        time.sleep(60)
    raise ERRORS[plan.error]
