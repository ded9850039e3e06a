"""What the two eBPF tiers need of a node. Each check is cheap, and compiles nothing."""

import contextlib
import glob
import os
import resource
import subprocess

from rankwatch.model.messages import msg
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf import libbpf
from rankwatch.sources.bpf.bcc import programs

BTF = "/sys/kernel/btf/vmlinux"
COMPILER = os.path.join(os.path.dirname(__file__), "bcc", "compiler.py")
# The second is where RHEL 8 keeps the interpreter of its own tools.
_PYTHONS = ("/usr/bin/python3", "/usr/libexec/platform-python", "/usr/bin/python3.*[0-9]")
_SEARCH_DEADLINE = 30.0
_TRACING, _FENTRY = 26, 24


def has_btf() -> bool:
    return os.path.exists(BTF)


def has_ring_buffer() -> bool:
    """Whether the kernel has both BTF and BPF's ring buffer, as the libbpf tier needs."""
    try:
        with open(BTF, "rb") as types:
            return b"\0BPF_MAP_TYPE_RINGBUF\0" in types.read()
    except OSError:
        return False


def has_libbpf() -> bool:
    try:
        libbpf.library()
    except TierUnavailable:
        return False
    return True


def why_probes_are_refused() -> str | None:
    """Tries a tracing program that does nothing."""
    lift_memory_lock_limit()
    try:
        os.close(programs.load(programs.returning(0)))
    except PermissionError:
        return missing_privilege()
    except OSError as error:
        return msg("this kernel has no eBPF for raw tracepoints ({reason})", reason=error.strerror)
    return None


def forbids_function_probes() -> bool:
    """Tries an fentry program on no function. A kernel that allows them finds only that wrong."""
    try:
        os.close(programs.load(programs.returning(0), kind=_TRACING, attach_type=_FENTRY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def missing_privilege() -> str:
    return msg("it needs root") if os.geteuid() else msg("it needs CAP_BPF and CAP_PERFMON")


def lift_memory_lock_limit() -> None:
    """Raises RLIMIT_MEMLOCK, against which maps and programs count before Linux 5.11."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)


def find_bcc_python() -> str | None:
    """The distribution's interpreter that has bcc, whatever runs rankwatch."""
    for python in (path for pattern in _PYTHONS for path in sorted(glob.glob(pattern))):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if run_compiler(python, ["--find"], _SEARCH_DEADLINE).returncode == 0:
                return python
    return None


def run_compiler(
    python: str, arguments: list[str], deadline: float
) -> "subprocess.CompletedProcess[bytes]":
    """Runs bcc with no environment, from which it, Python and the linker would all take paths."""
    return subprocess.run(
        [python, "-I", "-B", COMPILER, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        cwd="/",
        env={},
        timeout=deadline,
    )


def find_kernel_headers() -> str | None:
    """Those of the running kernel, where bcc looks for them."""
    folder = f"/lib/modules/{os.uname().release}/build"
    return folder if os.path.exists(f"{folder}/include/generated/autoconf.h") else None
