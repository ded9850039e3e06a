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
_MAX_FILES = 256
# Putting a probe on or taking it off can hold up every fork on the node, and a DataLoader forks
# new workers in each epoch.
_MOST_OF_THEIR_OWN = 16

_File = tuple[int, int]


class GroupProbes:
    """The uprobes on forming process groups. Both methods can block.

    All users of a file share one on a whole node. Elsewhere the first few get one each.
    """

    def __init__(self, probes: Probes, whole_node: bool) -> None:
        self._probes = probes
        self._whole_node = whole_node
        self._lock = threading.Lock()
        # By pid. A process that has ended keeps its place, for the count.
        self._links: dict[_File, dict[int, Link | None]] = {}
        self.users: dict[ProcessKey, _File] = {}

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
            if not (file := self.users.pop(key, None)):
                return
            links = self._links[file]
            if file not in self.users.values():
                unused = list(self._links.pop(file).values())
            elif link := links.get(key.pid):
                unused, links[key.pid] = [link], None
            else:
                return
        for link in filter(None, unused):
            self._probes.detach(link)

    def _attach(self, key: ProcessKey, library: int) -> None:
        status = os.fstat(library)
        file = status.st_dev, status.st_ino
        if self.users.get(key, file) != file:  # it runs another program now
            self.remove(key)
        with self._lock:
            links = self._links.get(file, {})
            if not links.get(_EVERY_PROCESS) and not links.get(key.pid):
                # From the file, not the process: a wrong offset would break the file's other users.
                offset = Elf(partial(os.pread, library)).find(_BACKEND_CONSTRUCTOR)
                if not offset or len(self._links) >= _MAX_FILES:
                    return
                is_shared = self._whole_node or len(links) >= _MOST_OF_THEIR_OWN
                pid = _EVERY_PROCESS if is_shared else key.pid
                links[pid] = self._probes.attach_to_function(
                    GROUP_PROBE, f"/proc/self/fd/{library}", offset, pid
                )
            self._links[file], self.users[key] = links, file
