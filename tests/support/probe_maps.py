"""Looks into the maps of the watchers that this process has started, without disturbing them."""

import contextlib
import ctypes
import functools
import os

from jobs.await_interpreters import maps_of

from rankwatch.sources.bpf import layout
from rankwatch.sources.python.interpreter import find_interpreter
from support.processes import descendants, find_started, state_of
from support.waiting import wait_until


def await_interpreter(pid, namespace):
    """A test's rank is ready within 50 ms, which a busy watcher may need to find its Python."""
    rank = find_started(pid, namespace)
    if not rank or not find_interpreter(rank):
        return
    for watcher in descendants(os.getpid()):
        with contextlib.ExitStack() as opened:
            maps = maps_of(watcher.key.pid, opened)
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
