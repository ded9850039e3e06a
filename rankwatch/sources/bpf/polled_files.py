"""Finds the file that a rank keeps asking about between its sleeps."""

import contextlib
import threading
from collections.abc import Iterator
from ctypes import c_uint32

from rankwatch.model.process import ProcessKey
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.loader import POLLING_PROBE, Link, Probes
from rankwatch.sources.looks import path_in
from rankwatch.sources.rights import rights_of

_REPEATEDLY = 1


class PolledFiles:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._paths = probes.map("polled_paths")
        self._lock = threading.Lock()
        self._link: Link | None = None
        self._users = 0

    @contextlib.contextmanager
    def noting(self, keys: list[ProcessKey]) -> Iterator[dict[ProcessKey, str]]:
        """What it yields is filled in as the block ends."""
        found: dict[ProcessKey, str] = {}
        for key in keys:
            self._paths.update(c_uint32(key.pid), layout.PolledPath())
        self._change_users(len(keys))
        try:
            yield found
        finally:
            self._change_users(-len(keys))
            for key in keys:
                entry = layout.PolledPath()
                is_noted = self._paths.lookup(c_uint32(key.pid), entry)
                if is_noted and entry.repeats >= _REPEATEDLY and rights_of(key.pid):
                    found[key] = path_in(key.pid, entry.path)
                self._paths.delete(c_uint32(key.pid))

    def _change_users(self, more: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._users += more
            if self._users and not self._link:
                self._link = self._probes.attach(POLLING_PROBE)
            elif self._link and not self._users:
                self._probes.detach(self._link)
                self._link = None
