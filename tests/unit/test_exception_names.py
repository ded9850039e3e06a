"""An exception is found in a log whatever its class is called."""

import subprocess
import sys
from functools import cache

import pytest

from support.logs import explain

PROGRAMS = {
    "struct.error": "import struct; struct.unpack('i', b'')",
    "socket.gaierror": "import socket; socket.getaddrinfo('x', 1, flags=socket.AI_NUMERICHOST)",
    "bad_batch": "class bad_batch(Exception): pass\nraise bad_batch('empty')",
    "stop": "class stop(Exception): pass\nraise stop",
    "f.<locals>.Bad": "def f():\n  class Bad(Exception): pass\n  raise Bad('empty')\nf()",
}


@cache
def printed_by(program):
    return subprocess.run(
        [sys.executable, "-S", "-c", program], capture_output=True
    ).stderr.decode()


@pytest.mark.parametrize("prefix", ["", "[rank0]: ", "2024-03-05T03:04:05Z stderr F "])
@pytest.mark.parametrize("name", PROGRAMS)
def test_real_traceback(tmp_path, name, prefix):
    text = "".join(prefix + line for line in printed_by(PROGRAMS[name]).splitlines(True))
    root = explain(tmp_path, text).root_cause
    assert root.cause == "python_exception"
    assert root.exception.type.removeprefix("__main__.") == name


@pytest.mark.parametrize("other", ["wandb: syncing", "done", "train.py: step 4"])
@pytest.mark.parametrize("position", [1, 2, 3])
def test_line_of_another_program_is_not_the_exception(tmp_path, other, position):
    lines = printed_by("def f(): raise KeyError(1)\nf()").splitlines()
    lines = [line for line in lines if not line.startswith("    ")]
    lines.insert(position, other)
    assert explain(tmp_path, "\n".join(lines)).root_cause.exception.type == "KeyError"


def test_stack_that_was_only_printed_is_no_failure(tmp_path):
    stack = printed_by("import traceback; traceback.print_stack()")
    assert explain(tmp_path, f"{stack}loss: 2.31\n") is None
