"""Looks into the maps of the watchers that this process has started, without disturbing them."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from rankwatch.sources import proc
from rankwatch.sources.bpf import layout, syscalls
from rankwatch.sources.bpf.syscalls import Map
from rankwatch.sources.python.interpreter import find_interpreter
from support.processes import descendants, find_started, state_of
from support.waiting import wait_until

MAP_BY_ID, DESCRIBE = 14, 15
NAME_IN_DESCRIPTION = slice(24, 40)


def await_interpreter(pid, namespace):
    """A test's rank is ready within 50 ms, which a busy watcher may need to find its Python."""
    rank = find_started(pid, namespace)
    if not rank or not find_interpreter(rank):
        return
    for watcher in descendants(os.getpid()):
        with contextlib.ExitStack() as opened:
            maps = _maps_of(watcher.key.pid, opened)
            is_done = functools.partial(_is_done_with, watcher.key.pid, maps, rank, pid)
            wait_until(is_done, f"a watcher to find the interpreter of pid {pid}")


def _is_done_with(watcher, maps, rank, pid):
    return (
        not _has(maps.get("watched"), layout.Watch(), rank, pid)
        or _has(maps.get("interpreters"), layout.Interpreter(), rank, pid)
        or state_of(watcher) in "TXZ"
    )


def _has(table, entry, key, inner_pid):
    """The watcher may be in the rank's pid namespace or in ours."""
    return table and any(
        table.lookup(ctypes.c_uint32(pid), entry) and entry.start == key.start
        for pid in (key.pid, inner_pid)
    )


def _maps_of(pid, opened):
    maps = {}
    with contextlib.suppress(OSError):
        for file in list(Path(f"/proc/{pid}/fdinfo").iterdir()):
            for number in proc.field(proc.read_file(str(file)) or b"", b"map_id"):
                descriptor = syscalls.bpf(MAP_BY_ID, (ctypes.c_uint32 * 3)(int(number)))
                opened.callback(os.close, descriptor)
                maps[_name_of(descriptor)] = Map(descriptor)
    return maps


def _name_of(descriptor):
    description = ctypes.create_string_buffer(NAME_IN_DESCRIPTION.stop)
    request = descriptor | len(description) << 32, ctypes.addressof(description)
    syscalls.bpf(DESCRIBE, (ctypes.c_uint64 * 2)(*request))
    return description.raw[NAME_IN_DESCRIPTION].rstrip(b"\0").decode()
