"""Finds CPython in a process, by the symbols that even a stripped build exports.

It reads the process's memory and no file, so containers, deleted files and NFS make no difference.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from rankwatch.model.process import ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import mapped_objects, rights_of

_OFFSETS = os.path.join(os.path.dirname(__file__), "offsets.json")
_RELEASE_CANDIDATE = 0xC
_MAX_OFFSET = 0xFFFE
# Before 3.11 there is no Py_Version; these first appeared in the release beside them.
_FIRST_EXPORTED_IN = {"Py_NewRef": "3.10", "PyFrame_GetBack": "3.9"}


class Interpreter(NamedTuple):
    start_stack: int
    runtime: int
    code_type: int
    string_type: int
    layout: dict[str, int]


def find_interpreter(key: ProcessKey) -> Interpreter | None:
    """Finds the process's CPython. None too for a build of unknown layout. Can block."""
    with contextlib.suppress(OSError), proc.open_file(f"/proc/{key.pid}/mem") as memory:
        return interpreter_in(key, memory.fileno())
    return None


def interpreter_in(key: ProcessKey, memory: int) -> Interpreter | None:
    """Like `find_interpreter`, given a descriptor of the process's memory."""
    found = proc.stat(key.pid)
    if not found or found.key != key:
        return None
    program = re.escape(os.fsencode(os.path.basename(proc.executable(key.pid) or "/")))
    objects = mapped_objects(key.pid, re.compile(rb"libpython3|%b( \(deleted\))?$" % program))
    read = partial(proc.read_at, key.pid, memory)
    for mapping in objects[:8] if rights_of(key.pid) else ():
        with contextlib.suppress(BadElf, OSError, OverflowError):
            if interpreter := _describe(Elf(read, mapping.address), read, found.start_stack):
                return interpreter
    return None


def _describe(elf: Elf, read: Callable[[int, int], bytes], start_stack: int) -> Interpreter | None:
    def number(address: int) -> int:
        return int.from_bytes(read(8, address), "little")

    runtime, code_type, string_type = map(elf.find, ("_PyRuntime", "PyCode_Type", "PyUnicode_Type"))
    if not runtime or not code_type or not string_type:
        return None
    if address := elf.find("Py_Version"):
        version = number(address)
        settled = version >> 4 & 0xF >= _RELEASE_CANDIDATE
        release = f"{version >> 24 & 0xFF}.{version >> 16 & 0xFF}" if settled else None
    else:
        release = next(
            (symbol for name, symbol in _FIRST_EXPORTED_IN.items() if elf.find(name)), None
        )
    entry = _releases().get(release or "")
    if not entry:
        return None
    published = {name: number(runtime + at) for name, at in entry["published_at"].items()}
    if published.pop("free_threaded", 0) or max(published.values(), default=0) > _MAX_OFFSET:
        return None
    return Interpreter(start_stack, runtime, code_type, string_type, entry["layout"] | published)


@cache
def _releases() -> dict[str, dict[str, dict[str, int]]]:
    with open(_OFFSETS) as table:
        return dict(json.load(table)) if os.uname().machine in ("x86_64", "aarch64") else {}
