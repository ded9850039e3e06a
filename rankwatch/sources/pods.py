"""Names a pod and its container from the kubelet's log folders, with no call to Kubernetes."""

import contextlib
import os

from rankwatch import linux
from rankwatch.model.clusters import Container, Pod, container_in
from rankwatch.model.text import decode
from rankwatch.sources import proc

POD_LOGS = "/var/log/pods"  # NAMESPACE_NAME_UID
CONTAINER_LOGS = "/var/log/containers"  # NAME_NAMESPACE_CONTAINER-ID.log
_NEW_CGROUP_NAMESPACE = 0x02000000


def find_pod(container: Container) -> Pod | None:
    """Can block. The container's name is there only once the kubelet has seen it start."""
    names = (each.split("_") for each in _listed(POD_LOGS))
    found = next((each for each in names if each[2:] == [container.pod_uid]), None)
    if not found:
        return None
    start, end = f"{found[1]}_{found[0]}_", f"-{container.id}.log"
    logs = [each for each in _listed(CONTAINER_LOGS) if each.endswith(end)]
    name = logs[0].removeprefix(start).removesuffix(end) if logs else None
    return Pod(found[0], found[1], container.pod_uid, name)


def has_kubelet() -> bool:
    return os.path.isdir(POD_LOGS)


def membership_of(pid: int) -> str | None:
    """Return the text of its /proc/PID/cgroup, or None if it has gone."""
    text = proc.read_file(f"/proc/{pid}/cgroup")
    return decode(text) if text else None


def own_pod_uid() -> str | None:
    container = container_in(membership_of(os.getpid()) or "")
    return container.pod_uid if container else None


def see_cgroups_as_the_node_does() -> None:
    """Leave a container's cgroup namespace for that of pid 1. Threads started later follow."""
    with contextlib.suppress(OSError), open("/proc/1/ns/cgroup", "rb") as theirs:
        if not os.path.samestat(os.fstat(theirs.fileno()), os.stat("/proc/self/ns/cgroup")):
            linux.setns(theirs.fileno(), _NEW_CGROUP_NAMESPACE)


def _listed(folder: str) -> list[str]:
    try:
        return [decode(name) for name in os.listdir(os.fsencode(folder))]
    except OSError:
        return []
