"""Tries each thing that evidence comes from, and knows the command that adds a missing one."""

import os
import platform
import sys
from functools import cache
from importlib.util import find_spec

from rankwatch.model.checkup import Piece
from rankwatch.model.evidence import INITIAL_PID_NAMESPACE
from rankwatch.model.installation import IS_PACKAGED
from rankwatch.model.messages import join, msg
from rankwatch.model.tiers import WITH_PROBES
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable, WatchFilter
from rankwatch.sources.bpf import old_libbpf, prerequisites
from rankwatch.sources.kernel_log import can_read_kernel_log
from rankwatch.sources.memory.cgroups import MemoryHierarchy
from rankwatch.sources.python.py_spy import find_py_spy
from rankwatch.sources.tiers import open_tier

_BY_PROBES = msg("who sent a signal, crash addresses, the stack at death, counts of collectives")
# The installer, and the packages of libbpf and of bcc with the kernel's headers.
_PACKAGES = {
    "debian": ("apt install", "libbpf1", "python3-bpfcc linux-headers-$(uname -r)"),
    "rhel": ("dnf install", "libbpf", "python3-bcc kernel-devel-$(uname -r)"),
    "fedora": ("dnf install", "libbpf", "python3-bcc kernel-devel-$(uname -r)"),
    "suse": ("zypper install", "libbpf1", "python3-bcc kernel-default-devel"),
}
_OLD_LIBBPF = {"jammy", "focal", "bullseye"}
# Where bcc is too old for the probes, this package has a kernel that needs none.
_NEWER_KERNEL = {"focal": "linux-generic-hwe-20.04"}


def check_evidence() -> tuple[str, list[Piece]]:
    """The tier that this user gets without a daemon, and the pieces that matter to it."""
    contained = in_container()
    # First, since it forks and the tiers start threads.
    ptrace = _check_ptrace(contained)
    tier, pieces = _check_probes(contained)
    tier = tier or ("procfs" if _obstacle("netlink") else "netlink")
    pieces += [ptrace, _check_py_spy(), _check_kernel_log(contained)]
    return tier, pieces + ([_check_counters()] if tier == "procfs" else [])


def in_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
    return any(map(os.path.exists, marks)) or proc.pid_namespace("self") != INITIAL_PID_NAMESPACE


def call_probes_in(tier: str) -> str | None:
    """Returns how that tier sees system calls here."""
    return _try(tier)[1] if tier in WITH_PROBES else None


def _obstacle(tier: str) -> str | None:
    return _try(tier)[0]


@cache
def _try(tier: str) -> tuple[str | None, str | None]:
    """Returns what stops the tier, or else how it sees system calls."""
    try:
        source = open_tier(tier, WatchFilter(frozenset(), frozenset(), whole_node=False))
    except TierUnavailable as error:
        return str(error), None
    source.close()
    return None, source.inspector.call_probe_kind if source.inspector else None


def _check_probes(contained: bool) -> tuple[str, list[Piece]]:
    if refusal := prerequisites.why_probes_are_refused():
        how = (
            msg(
                "run the service on the host, and add -v /run/rankwatch:/run/rankwatch to docker "
                "run"
            )
            if contained
            else "sudo rankwatch install && sudo systemctl enable --now rankwatch"
        )
        is_the_kernel = refusal != prerequisites.missing_privilege()
        return "", [Piece("eBPF", False, _BY_PROBES, refusal, None if is_the_kernel else how)]
    problem = _obstacle("libbpf")
    if not problem:
        return "libbpf", [Piece("eBPF", True, _BY_PROBES)]

    lacks = [
        *([] if prerequisites.find_bcc_python() else ["bcc"]),
        *([] if prerequisites.find_kernel_headers() else [msg("the kernel headers")]),
    ]
    libbpf, bcc, kernel = _install_commands()
    obstacle = (
        msg("it needs {missing}", missing=join(lacks, msg(" and "))) if lacks else _obstacle("bcc")
    )
    quick = Piece(
        "libbpf",
        False,
        _BY_PROBES if obstacle else msg("a faster start, with no compiling"),
        problem,
    )
    if not prerequisites.has_ring_buffer():
        quick.command = kernel
    elif old_libbpf.CURE in problem:
        quick.command = msg("install rankwatch's deb or rpm, or a release wheel")
    elif not prerequisites.has_libbpf():
        quick.command = libbpf
    if not obstacle:
        return "bcc", [Piece("bcc", True, _BY_PROBES), quick]
    slow = Piece("bcc", False, _BY_PROBES, obstacle, bcc if lacks and not kernel else None)
    return "", [quick] if quick.command else [quick, slow]


def _install_commands() -> tuple[str, str, str | None]:
    """Returns those for libbpf, for bcc, and for a newer kernel where bcc would not help."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    names = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    if not (packages := next((_PACKAGES[name] for name in names if name in _PACKAGES), None)):
        return (
            msg("install libbpf with your package manager"),
            msg("install bcc's Python module and the kernel headers with your package manager"),
            None,
        )
    installer, libbpf, bcc = packages
    codename = release.get("VERSION_CODENAME", "")
    if codename in _OLD_LIBBPF:
        libbpf = "libbpf0"
    newer = _NEWER_KERNEL.get(codename)
    kernel = newer and msg(
        "{command} (it takes effect after a reboot)", command=f"{installer} {newer}"
    )
    return f"{installer} {libbpf}", f"{installer} {bcc}", kernel


def _command_to_add(distribution: str) -> str:
    if IS_PACKAGED:
        return msg("apt reinstall rankwatch, or dnf reinstall rankwatch (the package includes it)")
    return f"{sys.executable} -m pip install {distribution}"


def _check_ptrace(contained: bool) -> Piece:
    piece = Piece(
        "ptrace", _may_read_a_child(), msg("sampled Python stacks, and `rankwatch stacks`")
    )
    if not piece.present:
        scope = proc.kernel_setting("kernel.yama.ptrace_scope")
        piece.problem = (
            msg("kernel.yama.ptrace_scope is {value}", value=scope)
            if scope not in ("", "0")
            else msg("permission denied")
        )
        piece.command = (
            msg("docker run --cap-add SYS_PTRACE (Kubernetes: add SYS_PTRACE to its capabilities)")
            if contained
            else msg(
                "sudo sysctl kernel.yama.ptrace_scope=1 (a process can then trace its children)"
            )
        )
    return piece


def _may_read_a_child() -> bool:
    """Tries what `run` does for its engine, which Yama allows to an ancestor alone."""
    waiting, release = os.pipe()
    if (target := os.fork()) == 0:
        os.close(release)
        os._exit(len(os.read(waiting, 1)))
    allowed = proc.may_read_memory(target)
    os.close(release)
    os.close(waiting)
    os.waitpid(target, 0)
    return allowed


def _check_py_spy() -> Piece:
    piece = Piece(
        "py-spy", bool(find_py_spy()), msg("stack samples for more Python versions and builds")
    )
    if not piece.present:
        piece.problem = msg("it is not installed in rankwatch's environment")
        piece.command = _command_to_add("py-spy")
    return piece


def _check_kernel_log(contained: bool) -> Piece:
    piece = Piece(
        msg("kernel log"),
        can_read_kernel_log(),
        msg("GPU Xid errors, and which process the OOM killer killed"),
    )
    if not piece.present:
        piece.problem = msg("/dev/kmsg cannot be read")
        piece.command = (
            "docker run --cap-add SYSLOG --device /dev/kmsg"
            if contained
            else "sudo sysctl kernel.dmesg_restrict=0"
        )
    return piece


def _check_counters() -> Piece:
    cgroups = MemoryHierarchy.find()
    own = cgroups and cgroups.path_in(proc.read_file("/proc/self/cgroup") or b"")
    paths = list(cgroups.lineage(own)) if cgroups and own else []
    counted = any(cgroups and cgroups.oom_kills(path) is not None for path in paths)
    piece = Piece(
        msg("OOM counter"), counted, msg("proof of an OOM kill, and the cgroup's memory limit")
    )
    if not counted:
        piece.problem = msg("this process is not in a readable memory cgroup")
        piece.command = (
            "docker run -v /sys/fs/cgroup:/sys/fs/cgroup:ro --cgroupns host"
            if in_container()
            else "systemd-run --user --scope rankwatch run -- COMMAND"
        )
    return piece


def check_cluster_shell() -> Piece:
    piece = Piece(
        "ClusterShell", bool(find_spec("ClusterShell")), msg("`why --hosts`, for many nodes")
    )
    if not piece.present:
        piece.problem = msg("it is not installed")
        piece.command = _command_to_add("ClusterShell")
    return piece
