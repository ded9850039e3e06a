"""Attaches the probes of bpf/syscalls.c, in the cheapest way that the kernel allows."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rankwatch.sources.base import CallProbeKind
from rankwatch.sources.bpf.bcc import programs
from rankwatch.sources.bpf.loader import SYSTEM_CALL_PROBE, Link, Probes

log = logging.getLogger(__name__)

# Those that show output and libraries, and then those that only fail, the likeliest first.
_FIRST_CALLS = ("write", "mmap", "writev")
_FURTHER_CALLS = (
    "openat", "clone", "clone3", "vfork", "mprotect", "fallocate", "pwrite64", "pipe2", "socket",
    "socketpair", "accept4", "fcntl", "sendfile64", "fsync", "mkdir", "mkdirat", "close",
)  # fmt: skip
_PREFIX = "__arm64_sys_" if os.uname().machine == "aarch64" else "__x64_sys_"
_BEFORE_WRITE, _AFTER_CALL = "before_write", "after_call"
_WITH_BACKUP = {
    "fexit": ("after_write", "backup_write"),
    "tracepoint": (SYSTEM_CALL_PROBE, "backup_sys_exit"),
}

# The kernel function of each program.
FEXIT_TARGETS = {f"after_{call}": _PREFIX + call for call in (*_FIRST_CALLS, *_FURTHER_CALLS)}
FEXIT_TARGETS["backup_write"] = FEXIT_TARGETS["after_write"]
PROGRAMS: dict[CallProbeKind, tuple[str, ...]] = {
    "fexit": tuple(FEXIT_TARGETS),
    "kprobes": (_BEFORE_WRITE, _AFTER_CALL),
    "tracepoint": _WITH_BACKUP["tracepoint"],
}

_Attach = Callable[[], Link]


def kinds_to_try(btf: str | None) -> list[CallProbeKind]:
    """Returns the ways that may work here, the cheapest first. `btf` is the kernel's file of it."""
    kinds: list[CallProbeKind] = ["kprobes" if _has_kprobes() else "tracepoint"]
    if btf and _fexit_is_safe(btf):
        kinds.insert(0, "fexit")
    forced = os.environ.get("RANKWATCH_CALL_PROBES")
    return [kind for kind in PROGRAMS if kind == forced] or kinds


def _fexit_is_safe(btf: str) -> bool:
    """Before this struct (Linux 5.12 and 5.10.28), detaching crashed tasks asleep in the call."""
    with open(btf, "rb") as types:
        return b"\0bpf_tramp_image\0" in types.read()


def _has_kprobes() -> bool:
    """Asks for one on a function that does not exist, since a real one is slow to remove."""
    if not os.path.exists("/sys/bus/event_source/devices/kprobe"):
        return False
    try:
        programs.to_kernel_function(-1, "rankwatch_no_such_function")
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.EINVAL)
    return True


class CallProbes:
    """Only the first few are attached at once, since each takes the kernel milliseconds."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.is_on = self.sees_output = False
        self._first, self._further = self._attachers()
        self._links: dict[_Attach, Link | None] = {}
        self._backup: Link | None = None
        self._thread = ThreadPoolExecutor(1, "call probes")

    def follow(self, wanted: bool) -> None:
        if wanted != self.is_on:
            self.is_on = wanted
            self._switch(self._first)
            self.sees_output = bool(self._links.get(self._first[0]))
            if wanted and not self.sees_output:
                log.warning("cannot attach the probes on system calls (%s)", self._probes.call_kind)
            if self._further:
                self._thread.submit(self._switch, self._further)
        self._guard()

    def wait(self) -> None:
        """Returns once all are attached, or detached."""
        self._thread.submit(int).result()

    def close(self) -> None:
        self.is_on = False
        self._thread.shutdown()

    def _attachers(self) -> tuple[list[_Attach], list[_Attach]]:
        probes = self._probes
        if probes.call_kind == "tracepoint":
            return [partial(probes.attach, SYSTEM_CALL_PROBE)], []

        def after(call: str) -> _Attach:
            if probes.call_kind == "fexit":
                return partial(probes.attach, f"after_{call}")
            return partial(probes.attach_to_kernel, _AFTER_CALL, _PREFIX + call, on_return=True)

        before: list[_Attach] = [
            partial(probes.attach_to_kernel, _BEFORE_WRITE, _PREFIX + call)
            for call in ("write", "writev")
            if probes.call_kind == "kprobes"
        ]
        return [*before, *map(after, _FIRST_CALLS)], list(map(after, _FURTHER_CALLS))

    def _switch(self, attachers: list[_Attach]) -> None:
        for attach in attachers:
            if not self.is_on:
                if link := self._links.pop(attach, None):
                    self._probes.detach(link)
            elif not self._links.get(attach):
                with contextlib.suppress(OSError):  # not every kernel has every call
                    self._links[attach] = attach()

    def _guard(self) -> None:
        """Attaches the backup probe, but only once a call was skipped, since it costs as much."""
        probe, backup = _WITH_BACKUP.get(self._probes.call_kind, (None, ""))
        if self._backup and not self.is_on:
            self._probes.detach(self._backup)
            self._backup = None
        elif probe and self.sees_output and not self._backup and self._probes.times_skipped(probe):
            with contextlib.suppress(OSError):
                self._backup = self._probes.attach(backup)
