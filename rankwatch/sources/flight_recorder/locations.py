"""Finds where a running rank would write its dump, and later reads it there. Both can block."""

import contextlib
import os
from typing import NamedTuple

from rankwatch.model.dumps import Dump
from rankwatch.model.process import ProcessKey
from rankwatch.model.record import Malformed
from rankwatch.sources import proc
from rankwatch.sources.flight_recorder.contents import read_dump
from rankwatch.sources.job_files import Rights, acting_as, open_file, rights_of

_PREFIX_VARIABLES = (b"TORCH_FR_DUMP_TEMP_FILE", b"TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_MAX_PATH = 4096


class Location(NamedTuple):
    rank: int
    started: int  # on the wall clock
    prefixes: list[str]  # the rank's number follows
    rights: Rights
    mounts: int | None  # the namespace in which the paths hold


def locate(key: ProcessKey, rank: int, started: int) -> Location | None:
    """Return where the process would write, by the variables that it was started with."""
    try:
        entries = proc.read_whole(f"/proc/{key.pid}/environ", proc.MAX_ENVIRONMENT).split(b"\0")
        folder = os.readlink(f"/proc/{key.pid}/cwd")
    except OSError:
        return None
    variables = dict(entry[:_MAX_PATH].partition(b"=")[::2] for entry in reversed(entries))
    prefixes = [os.path.join(folder, os.fsdecode(prefix)) for prefix in _prefixes(variables)]
    mounts, rights = _mounts(key.pid), rights_of(key.pid)
    return (
        Location(rank, started, prefixes, rights, mounts) if rights and proc.is_alive(key) else None
    )


def read_dumps(locations: dict[ProcessKey, Location], pids: list[int]) -> dict[ProcessKey, Dump]:
    """Return the dumps that these ranks have written. `pids` may lead into their namespace."""
    dumps = {}
    with contextlib.ExitStack() as closing:
        # All are opened first, since a container's files go with its last process.
        files = {key: _open(location, pids, closing) for key, location in locations.items()}
        for key, file in files.items():
            with contextlib.suppress(Malformed, OSError):
                dump = None if file is None else read_dump(file, locations[key].rank)
                if dump and dump.last_queued >= locations[key].started:
                    dumps[key] = dump
    return dumps


def _prefixes(variables: dict[bytes, bytes]) -> list[bytes]:
    if chosen := [variables[name] for name in _PREFIX_VARIABLES if name in variables]:
        return chosen
    home = variables.get(b"HOME", b"/tmp") + b"/.cache"
    # PyTorch's default has changed between releases.
    caches = dict.fromkeys([variables.get(b"XDG_CACHE_HOME", home), home])
    return [*(cache + b"/torch/comm_lib_trace_rank_" for cache in caches), b"/tmp/nccl_trace_rank_"]


def _mounts(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/mnt").st_ino
    return None


def _open(location: Location, pids: list[int], closing: contextlib.ExitStack) -> int | None:
    """Open a regular file of the rank's user that was written since the rank started."""
    pid = next((pid for pid in (os.getpid(), *pids) if _mounts(pid) == location.mounts), None)
    for prefix in location.prefixes if pid and location.mounts else ():
        folder, name = os.path.split(f"{prefix}{location.rank}")
        with contextlib.suppress(OSError, RecursionError):
            if pid == os.getpid():  # a home folder is often reached through a link
                with acting_as(location.rights):
                    folder = os.path.realpath(folder)
            if (file := open_file(pid or 0, f"{folder}/{name}", location.rights)) is None:
                continue
            closing.callback(os.close, file)
            status = os.fstat(file)
            if status.st_uid == location.rights.uid and status.st_mtime_ns >= location.started:
                return file
    return None
