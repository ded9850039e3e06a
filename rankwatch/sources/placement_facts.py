"""Finds out what placement has to know about a rank's cgroup and its unit. Can block."""

import os
import re

from rankwatch.model.placement import CGROUP_ROOT, JOB_SLICE, REST, OriginalCgroup, home_of
from rankwatch.sources import proc
from rankwatch.sources.helper import bounded_output
from rankwatch.sources.job_files import NO_GROUP

SYSTEMCTL_DEADLINE = 5
_MAX_OUTPUT = 1 << 20
_PROPERTIES = (
    "Id,LoadState,SubState,Type,KillMode,Delegate,ManagedOOMSwap,ManagedOOMMemoryPressure,"
    "ExecStart,ExecStartPost,ExecReload,ExecStop,ExecStopPost"
)
# Each file, and how it reads when nothing is set.
_LIMITS = {
    "memory.max": b"max",
    "memory.high": b"max",
    "memory.swap.max": b"max",
    "memory.low": b"0",
    "memory.min": b"0",
    "cpu.max": b"max",
    "cpuset.cpus": b"",
    "cpuset.mems": b"",
}
_USER_MANAGER = re.compile(r"(.*/user@(\d+)\.service)(/.+)")
Properties = dict[str, list[str]]


def unified_cgroup(pid: int) -> str | None:
    lines = os.fsdecode(proc.read_file(f"/proc/{pid}/cgroup") or b"").split("\n")
    return next((line[3:] for line in lines if line.startswith("0::")), None)


def inspect_original_cgroup(pid: int, cgroup: str) -> OriginalCgroup:
    """Describes a process's original cgroup from the cgroup's files alone."""
    path = home_of(cgroup)
    folder = CGROUP_ROOT + path
    mount = next((mount for mount in proc.mounts(os.getpid()) if mount.point == CGROUP_ROOT), None)
    if not mount or mount.filesystem != "cgroup2":
        return OriginalCgroup(path, unified=False)

    def words(name: str) -> list[bytes]:
        return (proc.read_file(f"{folder}/{name}") or b"").split()

    with os.scandir(folder) as entries:
        children = {entry.name for entry in entries if entry.is_dir()}
    ours = {name for name in children if JOB_SLICE.fullmatch(name)}
    foreign = children - ours - {REST} if ours else children or words("cgroup.subtree_control")
    return OriginalCgroup(
        path,
        in_container=any(
            os.stat(f"/proc/{pid}/ns/{kind}").st_ino != os.stat(f"/proc/self/ns/{kind}").st_ino
            for kind in ("pid", "cgroup")
        ),
        controllers=[word.decode() for word in words("cgroup.controllers")],
        has_own_children=bool(foreign),
        own_limits=[
            name for name, unset in _LIMITS.items() if words(name)[:1] not in ([], [unset])
        ],
        local_events="memory_localevents" in mount.options,
    )


def ask_systemd(home: OriginalCgroup) -> None:
    """Adds the unit's properties, and whether systemd-oomd monitors it or a unit above it."""
    oomd_runs = bool(
        proc.read_file(f"{CGROUP_ROOT}/system.slice/systemd-oomd.service/cgroup.procs")
    )
    inside = _USER_MANAGER.fullmatch(home.path)
    units = (
        _show(inside[3], int(inside[2]), oomd_runs) if inside else _show(home.path, None, oomd_runs)
    )
    above = _show(inside[1], None, True) if inside and oomd_runs else []
    if units is None or above is None or units[0].get("LoadState") != ["loaded"]:
        return
    home.properties = units[0]
    policies = ["ManagedOOMMemoryPressure"]
    if proc.host_memory().swap_total:
        policies.append("ManagedOOMSwap")
    monitored = any(unit.get(name) == ["kill"] for unit in units + above for name in policies)
    home.oomd_monitors = oomd_runs and monitored


def _show(path: str, uid: int | None, with_ancestors: bool) -> list[Properties] | None:
    """Returns the units' properties, innermost first. A user's manager is asked as that user."""
    # systemd puts _ before a name that could clash with a controller's file.
    names = [name.removeprefix("_") for name in reversed(path.split("/")) if name]
    names = [*names, "-.slice"] if with_ancestors else names[:1]
    scope = [] if uid is None else ["--user"]
    shown = _output_of(["systemctl", *scope, "show", "-p", _PROPERTIES, "--", *names], uid)
    if not shown:
        return None
    units = []
    for block in shown.decode(errors="replace").split("\n\n"):
        unit: Properties = {}
        for name, _, value in (line.partition("=") for line in block.split("\n")):
            if value:
                unit.setdefault(name, []).append(value)
        units.append(unit)
    return units


def _output_of(command: list[str], uid: int | None) -> bytes | None:
    # In a group that is not the user's, who could otherwise trace it in the daemon's cgroup.
    user = {} if uid is None else {"user": uid, "group": NO_GROUP, "extra_groups": []}
    env = {"PATH": "/usr/bin:/bin", "XDG_RUNTIME_DIR": f"/run/user/{uid}"}
    return bounded_output(command, SYSTEMCTL_DEADLINE, _MAX_OUTPUT, env=env, **user)
