"""When a rank has to stay in its cgroup. Each function returns the reason, or None."""

import re

from rankwatch.model.evidence import JobEvidence, RankSlot
from rankwatch.model.placement import OriginalCgroup
from rankwatch.model.text import container_of, printable

_FURTHER_COMMANDS = ("ExecStartPost", "ExecReload", "ExecStop", "ExecStopPost")
_CONTAINERS = re.compile(r"/(kubepods|machine\.slice|lxc|docker|libpod)")


def reason_in_job(job: JobEvidence, slot: RankSlot) -> str | None:
    if not job.launcher or (slot.values.world_size == 1 and not job.launcher_owns_job):
        return "it is a lone process"
    if slot.late:
        return "it was found only after it had taken memory, which a move would not count"
    return None


def reason_in_cgroup(original: OriginalCgroup) -> str | None:
    name = printable(original.path.rpartition("/")[2])
    if not original.unified:
        return "this node uses cgroup v1"
    if "slurmstepd" in original.path or "/slurm" in original.path:
        return "Slurm keeps track of a job by its cgroups"
    if original.in_container or container_of(original.path) or _CONTAINERS.search(original.path):
        return "it runs in a container"
    if not name.endswith((".scope", ".service")) or name == "init.scope":
        return "its cgroup is not that of a scope or service"
    if original.has_own_children:
        return f"{name} manages cgroups of its own"
    if original.own_limits:
        return f"{name} sets {original.own_limits[0]}, which programs look up by their cgroup"
    if "memory" not in original.controllers:
        return f"memory accounting is off for {name}"
    if original.local_events:
        return "cgroups are mounted with memory_localevents, so systemd would miss an OOM kill"
    return None


def reason_in_unit(original: OriginalCgroup) -> str | None:
    name, unit = printable(original.path.rpartition("/")[2]), original.properties
    if unit is None:
        return f"systemd did not say how {name} is set up"
    if unit.get("Delegate") == ["yes"]:
        return f"{name} is delegated"
    if original.oomd_monitors:
        return f"systemd-oomd monitors {name}, and would then kill single ranks"
    if not name.endswith(".service"):
        return None
    # systemd cannot start a command in a cgroup that passes a controller on.
    commands = [command for command in _FURTHER_COMMANDS if command in unit]
    if len(unit.get("ExecStart", [])) > 1 or unit.get("SubState") not in (["running"], ["start"]):
        commands.append("ExecStart")
    if commands:
        return f"{name} has further commands to run ({commands[0]}=)"
    if unit.get("KillMode") in (["process"], ["none"]):
        return f"{name} can restart while its old processes remain (KillMode=)"
    if unit.get("Type") == ["forking"]:
        return f"systemd looks for the main process of {name} in its cgroup (Type=forking)"
    return None
