"""Puts a probe on PyTorch's library, to learn the rank of a process that no variable names."""

import contextlib
import os
import re
import threading
from functools import partial

from rankwatch.model.process import ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.bpf.loader import GROUP_PROBE, Link, Probes
from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import mapped_objects, open_mapped

_LIBRARY = re.compile(rb"libtorch_cpu\.so$")
_BACKEND_CONSTRUCTOR = "_ZN4c10d7BackendC2Eii"
_EVERY_PROCESS = -1
_MAX_PROBES = 256


class GroupProbes:
    """The uprobes on forming process groups. Both methods can block.

    Only on a whole node is one probe shared by all users of a file.
    """

    def __init__(self, probes: Probes, whole_node: bool) -> None:
        self._probes = probes
        self._whole_node = whole_node
        self._lock = threading.Lock()
        self._links: dict[object, Link] = {}
        self.users: dict[ProcessKey, object] = {}

    def add(self, key: ProcessKey) -> None:
        for mapped in mapped_objects(key.pid, _LIBRARY)[:1]:
            library = open_mapped(key.pid, mapped)
            if library is None:
                return
            try:
                with contextlib.suppress(BadElf, OSError, OverflowError):
                    self._attach(key, library)
            finally:
                os.close(library)
        if not proc.is_alive(key):
            self.remove(key)

    def remove(self, key: ProcessKey) -> None:
        """A probe keeps its file's mount busy, so it goes with its last user."""
        with self._lock:
            target = self.users.pop(key, None)
            link = None if target in self.users.values() else self._links.pop(target, None)
        if link:
            self._probes.detach(link)

    def _attach(self, key: ProcessKey, library: int) -> None:
        status = os.fstat(library)
        target = (status.st_dev, status.st_ino) if self._whole_node else key
        # From the file, not the process: a wrong offset would break the file's other users.
        offset = Elf(partial(os.pread, library)).find(_BACKEND_CONSTRUCTOR)
        with self._lock:
            if target not in self._links:
                if not offset or len(self._links) >= _MAX_PROBES:
                    return
                pid = _EVERY_PROCESS if self._whole_node else key.pid
                self._links[target] = self._probes.attach_to_function(
                    GROUP_PROBE, f"/proc/self/fd/{library}", offset, pid
                )
            self.users[key] = target
