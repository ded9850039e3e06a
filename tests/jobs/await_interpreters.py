"""await_interpreters.py WATCHER PID...: waits until the watcher's probes can read those stacks."""

import contextlib
import ctypes
import os
import sys
import time
from pathlib import Path

from rankwatch.sources import proc
from rankwatch.sources.bpf import layout, syscalls
from rankwatch.sources.bpf.syscalls import Map

MAP_BY_ID, DESCRIBE = 14, 15
NAME_IN_DESCRIPTION = slice(24, 40)


def maps_of(pid, opened):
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


if __name__ == "__main__":
    watcher, *pids = map(int, sys.argv[1:])
    with contextlib.ExitStack() as opened:
        table = maps_of(watcher, opened)["interpreters"]
        while not all(table.lookup(ctypes.c_uint32(pid), layout.Interpreter()) for pid in pids):
            time.sleep(0.1)
