"""Probes that are loaded in the kernel, whether by libbpf or after bcc has compiled them."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from rankwatch.sources import proc
from rankwatch.sources.base import CallProbeKind
from rankwatch.sources.bpf import syscalls
from rankwatch.sources.bpf.bcc import programs
from rankwatch.sources.bpf.syscalls import Map

# Function entries, which not every kernel allows.
OPTIONAL_PROBES: tuple[str, ...] = ("on_oom_kill_process", "on_do_group_exit")
# Exit comes before fork and exec, so that no process is added that would never be removed.
REQUIRED_PROBES = (
    "on_sched_process_exit",
    "on_signal_generate",
    "on_signal_deliver",
    "on_mark_victim",
    "on_inet_sock_set_state",
    "on_tcp_destroy_sock",
    "on_sched_process_fork",
    "on_sched_process_exec",
)
SYSTEM_CALL_PROBE = "on_sys_exit"
POLLING_PROBE = "on_sys_enter"
MEMORY_ITERATOR = "memory_samples"
GROUP_PROBE = "on_group_formed"
COLLECTIVE_PROBES = ("on_collective", "on_collective_in_batch")
# A storm of events could otherwise prolong one read for ever.
MAX_RECORDS_AT_ONCE = 4096


class Link(NamedTuple):
    handle: int
    is_descriptor: bool = False


class EventBuffer(Protocol):
    @property
    def dropped(self) -> int:
        """Returns how many events were dropped, by the kernel's own count if it keeps one."""

    def fileno(self) -> int: ...

    def read(self) -> list[bytes]:
        """Returns the waiting records, in the order in which they were sent."""

    def close(self) -> None: ...


class Probes(ABC):
    """Raises OSError when the kernel refuses something."""

    reads_stacks = True
    has_backup_probes = False
    call_kind: CallProbeKind = "tracepoint"

    def __init__(self) -> None:
        self._links: set[Link] = set()
        self._batches_work: bool | None = None
        self.entries: dict[str, int] = {}  # that each map has room for

    @abstractmethod
    def map(self, name: str) -> Map: ...

    @abstractmethod
    def open_events(self) -> EventBuffer: ...

    @abstractmethod
    def attach(self, name: str) -> Link: ...

    @abstractmethod
    def attach_to_function(self, name: str, path: str, offset: int, pid: int) -> Link: ...

    def attach_to_functions(
        self, single: str, batched: str, path: str, offsets: list[int], pid: int
    ) -> dict[Link, list[int]]:
        """Attaches either of two like programs to all or none. Returns links with their offsets."""
        program = self._descriptor_of(batched)
        if self._batches_work is None:
            self._batches_work = syscalls.batches_work(program)
        if self._batches_work:
            link = Link(syscalls.attach_batch(program, path, offsets, pid), is_descriptor=True)
            return {self._keep(link): offsets}
        links: dict[Link, list[int]] = {}
        try:
            for offset in offsets:
                links[self.attach_to_function(single, path, offset, pid)] = [offset]
        except OSError:
            for link in links:
                self.detach(link)
            raise
        return links

    def attach_to_kernel(self, name: str, function: str, on_return: bool = False) -> Link:
        link = programs.to_kernel_function(self._descriptor_of(name), function, on_return)
        return self._keep(Link(link, is_descriptor=True))

    def attach_iterator(self, name: str) -> Link:
        link = syscalls.attach_iterator(self._descriptor_of(name))
        return self._keep(Link(link, is_descriptor=True))

    def times_skipped(self, name: str) -> int:
        """Returns how often the kernel skipped it, as it was already running on that CPU."""
        told = proc.read_file(f"/proc/self/fdinfo/{self._descriptor_of(name)}") or b""
        count = re.search(rb"recursion_misses:\s*(\d+)", told)
        return int(count[1]) if count else 0

    def detach(self, link: Link) -> None:
        # close() can meet a thread that is taking the same link off.
        with contextlib.suppress(KeyError):
            self._links.remove(link)
            self._destroy(link)

    def close(self) -> None:
        for link in list(self._links):
            self.detach(link)

    @abstractmethod
    def _descriptor_of(self, program: str) -> int: ...

    def _keep(self, link: Link) -> Link:
        self._links.add(link)
        return link

    def _destroy(self, link: Link) -> None:
        os.close(link.handle)
