"""Attaches the probes of bpf/syscalls.c, in the cheapest way that the kernel allows."""

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rankwatch.sources.base import CallProbeKind
from rankwatch.sources.bpf.backup_probes import backup_of
from rankwatch.sources.bpf.bcc import programs
from rankwatch.sources.bpf.loader import SYSTEM_CALL_PROBE, Link, Probes

log = logging.getLogger(__name__)

_IS_ARM64 = os.uname().machine == "aarch64"
_PREFIX = "__arm64_sys_" if _IS_ARM64 else "__x64_sys_"
# Those that show output and libraries, and then those that only fail, the likeliest first.
_FIRST_CALLS = ("write", "mmap", "writev")
_FURTHER_CALLS = (
    "openat", "clone", "mprotect", "fallocate", "pwrite64", "pipe2", "socket", "socketpair",
    "accept4", "fcntl", "sendfile64", "fsync", "mkdir",
)  # fmt: skip
_FUNCTIONS = {call: _PREFIX + call for call in (*_FIRST_CALLS, *_FURTHER_CALLS)}
_FUNCTIONS |= {"clone": "kernel_clone", "mkdir": _PREFIX + ("mkdirat" if _IS_ARM64 else "mkdir")}
_CLONE_BEFORE_LINUX_5_10 = "_do_fork"
_BEFORE_WRITE, _AFTER_CALL = "before_write", "after_call"
_WITH_BACKUP = {
    "fexit": ("after_write", "backup_write"),
    "tracepoint": (SYSTEM_CALL_PROBE, backup_of(SYSTEM_CALL_PROBE)),
}

# The kernel function of each program.
_TARGETS = {f"after_{call}": function for call, function in _FUNCTIONS.items()}
_TARGETS["backup_write"] = _TARGETS["after_write"]
PROGRAMS: dict[CallProbeKind, tuple[str, ...]] = {
    "fexit": tuple(_TARGETS),
    "kprobes": (_BEFORE_WRITE, _AFTER_CALL),
    "tracepoint": _WITH_BACKUP["tracepoint"],
}

_Attach = Callable[[], Link]


def kinds_to_try(has_fexit: bool) -> list[CallProbeKind]:
    """Returns the ways that may work here, the cheapest first."""
    kinds: list[CallProbeKind] = ["kprobes" if _has_kprobes() else "tracepoint"]
    forced = [kind for kind in PROGRAMS if kind == os.environ.get("RANKWATCH_CALL_PROBES")]
    return forced or (["fexit", *kinds] if has_fexit else kinds)


def fexit_targets(btf_file: str) -> dict[str, str]:
    """Returns the kernel function of each fexit program; none where fexit is not safe."""
    with open(btf_file, "rb") as file:
        btf = file.read()
    # Before this struct (Linux 5.12 and 5.10.28), detaching crashed tasks asleep in the call.
    if b"\0bpf_tramp_image\0" not in btf:
        return {}
    # RHEL 8 lacks that function. The wrapper misses only vfork.
    return _TARGETS | ({} if b"\0kernel_clone\0" in btf else {"after_clone": _PREFIX + "clone"})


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
    """Most are attached by a thread, since each takes the kernel milliseconds."""

    # Attaching fexit or kprobes interrupts every CPU, so they outlast a gap between two Pythons.
    idle_seconds = 60.0

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._first, self._further = self._attachers()
        self._links: dict[_Attach, Link | None] = {}
        self._lock = threading.Lock()
        self._is_wanted, self._is_closed = threading.Event(), False
        self._thread = ThreadPoolExecutor(1, "call probes")
        probe, backup = _WITH_BACKUP.get(probes.call_kind, (None, ""))
        self._guarded, self._backup = probe, partial(probes.attach, backup)

    @property
    def sees_output(self) -> bool:
        return bool(self._links.get(self._first[0]))

    def follow(self, wanted: bool) -> None:
        if wanted and not self._is_wanted.is_set():
            self._is_wanted.set()
            self._attach(self._first)
            if not self.sees_output:
                log.warning("cannot attach the probes on system calls (%s)", self._probes.call_kind)
            if self._further:
                self._thread.submit(self._attach, self._further)
        elif not wanted and self._is_wanted.is_set():
            self._is_wanted.clear()
            if self._further:
                self._thread.submit(self._detach_when_idle)
            else:
                self._detach()
        # Only once a call was skipped, since it costs as much again.
        is_unguarded = wanted and self._backup not in self._links
        if is_unguarded and self._guarded and self._probes.times_skipped(self._guarded):
            self._attach([self._backup])

    def wait(self) -> None:
        """Returns once all are attached, or detached."""
        self._thread.submit(int).result()

    def close(self) -> None:
        self._is_closed = True
        self._is_wanted.set()
        self._thread.shutdown()

    def _attachers(self) -> tuple[list[_Attach], list[_Attach]]:
        probes = self._probes
        if probes.call_kind == "tracepoint":
            return [partial(probes.attach, SYSTEM_CALL_PROBE)], []
        if probes.call_kind == "fexit":
            after: list[_Attach] = [partial(probes.attach, f"after_{call}") for call in _FUNCTIONS]
            return after[: len(_FIRST_CALLS)], after[len(_FIRST_CALLS) :]
        before: list[_Attach] = [
            partial(probes.attach_to_kernel, _BEFORE_WRITE, _FUNCTIONS[call])
            for call in ("write", "writev")
        ]
        after = [
            partial(probes.attach_to_kernel, _AFTER_CALL, function, on_return=True)
            for function in (*_FUNCTIONS.values(), _CLONE_BEFORE_LINUX_5_10)
        ]
        return before + after[: len(_FIRST_CALLS)], after[len(_FIRST_CALLS) :]

    def _attach(self, attachers: list[_Attach]) -> None:
        for attach in attachers:
            with self._lock, contextlib.suppress(OSError):  # not every kernel has every function
                if attach not in self._links and not self._is_closed:
                    self._links[attach] = None
                    self._links[attach] = attach()

    def _detach_when_idle(self) -> None:
        if not self._is_wanted.wait(self.idle_seconds):
            self._detach()

    def _detach(self) -> None:
        for attach in reversed(list(self._links)):
            with self._lock:
                if not self._is_wanted.is_set() and (link := self._links.pop(attach)):
                    self._probes.detach(link)
