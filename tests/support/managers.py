"""One-node Slurm and a runc container, in the guest."""

import json
import shlex

SLURM_BASICS = """\
ClusterName=tests
SlurmctldHost=guest
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
"""
SLURM = f"""{SLURM_BASICS}\
SlurmdSpoolDir=/var/lib/slurm/slurmd
DefMemPerNode=1500
# Other tests reset the guest, which would leave the node down.
ReturnToService=2
NodeName=guest CPUs=2 RealMemory=1800
PartitionName=all Nodes=guest Default=YES
"""
SLURM_CGROUPS = "ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"
CONTAINER = "c0ffee42" * 8
VOLUME = "/var/tmp/volume"


def start_slurm(guest, more_settings=""):
    guest.shell(
        f"printf %s {shlex.quote(SLURM + more_settings)} > /etc/slurm/slurm.conf;"
        f"printf %s {shlex.quote(SLURM_CGROUPS)} > /etc/slurm/cgroup.conf;"
        "systemctl start munge slurmctld slurmd"
    )
    guest.await_true("sinfo -h -o %T | grep -qx idle")


def stop_slurm(guest):
    guest.run("scancel", "--user", "root")
    # A job that is still completing would hold the node at the next start.
    guest.await_true('test -z "$(squeue -h)"')
    guest.run("systemctl", "stop", "slurmd", "slurmctld", "munge")


def in_container(guest, *command, uid=0, resources=None):
    """The command that runs it, on the guest's own files and with no capability."""
    mounts = [{"destination": "/proc", "type": "proc"}, {"destination": "/dev", "type": "tmpfs"}]
    mounts += [
        {"destination": each, "source": each, "options": ["rbind", "ro"]}
        for each in ("/usr", "/opt", "/etc", "/lib", "/lib64", "/bin")
    ]
    mounts += [
        {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup", "options": ["ro"]},
        {"destination": VOLUME, "source": VOLUME, "options": ["bind"]},
    ]
    environment = [f"RANKWATCH_STATE_DIR={VOLUME}/state-{uid}", f"RANKWATCH_SOCKET={VOLUME}/socket"]
    environment += ["PATH=/opt/rankwatch/bin:/opt/torch/bin:/usr/bin", "GLOO_SOCKET_IFNAME=lo"]
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": "root"},
        "process": {
            "args": list(map(str, command)),
            "cwd": "/",
            "env": environment,
            "user": {"uid": uid, "gid": uid},
            "noNewPrivileges": True,
        },
        "mounts": mounts,
        "linux": {
            "cgroupsPath": f"/machine/{CONTAINER}",
            "resources": resources or {},
            "namespaces": [{"type": each} for each in ("pid", "mount", "ipc", "cgroup")],
        },
    }
    bundle = "/var/tmp/bundle"
    guest.shell(
        f"mkdir -p -m 1777 {VOLUME} {bundle}/root/tmp;"
        f"echo {shlex.quote(json.dumps(config))} > {bundle}/config.json"
    )
    return ["runc", "run", "--bundle", bundle, CONTAINER]
