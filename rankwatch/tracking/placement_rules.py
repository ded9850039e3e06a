"""When a rank has to stay in its cgroup. Each function returns the reason, or None."""

import re

from rankwatch.model.evidence import JobEvidence, RankSlot
from rankwatch.model.messages import msg
from rankwatch.model.placement import OriginalCgroup
from rankwatch.model.text import container_of, printable

_FURTHER_COMMANDS = ("ExecStartPost", "ExecReload", "ExecStop", "ExecStopPost")
_CONTAINERS = re.compile(r"/(kubepods|machine\.slice|lxc|docker|libpod)")


def reason_in_job(job: JobEvidence, slot: RankSlot) -> str | None:
    if not job.launcher or (slot.values.world_size == 1 and not job.launcher_owns_job):
        return msg("the job has only one process")
    if slot.late:
        return msg(
            "it was found late, and a new cgroup would not count the memory that it already had"
        )
    return None


def reason_in_cgroup(original: OriginalCgroup) -> str | None:
    name = printable(original.path.rpartition("/")[2])
    if not original.unified:
        return msg("this node uses cgroup v1")
    if "slurmstepd" in original.path or "/slurm" in original.path:
        return msg("Slurm keeps track of a job by its cgroups")
    if original.in_container or container_of(original.path) or _CONTAINERS.search(original.path):
        return msg("it runs in a container")
    if not name.endswith((".scope", ".service")) or name == "init.scope":
        return msg("its cgroup is not a systemd scope or service")
    if original.has_own_children:
        return msg("{unit} manages cgroups of its own", unit=name)
    if original.own_limits:
        return msg(
            "{unit} sets {limit}, which programs read from their own cgroup",
            unit=name,
            limit=original.own_limits[0],
        )
    if "memory" not in original.controllers:
        return msg("memory accounting is off for {unit}", unit=name)
    if original.local_events:
        return msg("cgroups are mounted with memory_localevents, so systemd would miss an OOM kill")
    return None


def reason_in_unit(original: OriginalCgroup) -> str | None:
    name, unit = printable(original.path.rpartition("/")[2]), original.properties
    if unit is None:
        return msg("systemd did not report how {unit} is set up", unit=name)
    if unit.get("Delegate") == ["yes"]:
        return msg("{unit} is delegated", unit=name)
    if original.oomd_monitors:
        return msg("systemd-oomd monitors {unit}, and would then kill single ranks", unit=name)
    if not name.endswith(".service"):
        return None
    # systemd cannot start a command in a cgroup that passes a controller on.
    commands = [command for command in _FURTHER_COMMANDS if command in unit]
    if len(unit.get("ExecStart", [])) > 1 or unit.get("SubState") not in (["running"], ["start"]):
        commands.append("ExecStart")
    if commands:
        return msg("{unit} has more commands to run ({setting}=)", unit=name, setting=commands[0])
    if unit.get("KillMode") in (["process"], ["none"]):
        return msg("{unit} can restart while its old processes remain (KillMode=)", unit=name)
    if unit.get("Type") == ["forking"]:
        return msg(
            "systemd looks for the main process of {unit} in its cgroup (Type=forking)", unit=name
        )
    return None
