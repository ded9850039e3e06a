"""What Kubernetes and Slurm call a job, and how its cgroup shows that."""

import re

from rankwatch.model.record import Record

FIRST_POD_OWNER = 1 << 32

# Only cgroups that no user can make lead to a pod's or a job's, so nobody can pose as another.
# Nodes that are containers themselves, as with kind, have theirs below Docker's.
_ABOVE_A_POD = (
    r"\.\.|[^/]+\.slice|kubelet|kubepods|burstable|besteffort"
    r"|docker|(?:docker-)?[0-9a-f]{64}(?:\.scope)?"
)
_POD = (
    rf"(?:/(?:{_ABOVE_A_POD}))*?/(?:[\w-]*kubepods[\w-]*-)?pod([0-9a-f_-]{{32,36}})(?:\.slice)?"
    r"(?:/[\w-]*?([0-9a-f]{64})|/|$)"
)
_SLURM_ID = "[0-9]{1,10}"
_SLURM_STEP = (
    r"(?:/system\.slice/[^/]*slurmstepd[^/]*\.scope|/slurm[^/]*/uid_\d+)"
    r"/job_(\d+)(?:/step_(\w+))?"
)


class Container(Record):
    """A container of a pod, as far as its cgroup tells."""

    pod_uid: str
    id: str | None


class Pod(Record):
    namespace: str | None
    name: str | None
    uid: str
    container: str | None = None

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid[:8]


class Workload(Record):
    """The object that a pod was made for, such as a JobSet."""

    kind: str
    name: str


class PodEnding(Record):
    """Why Kubernetes stopped a pod's container."""

    reason: str  # as a finding's
    message: str  # Kubernetes' own words


class SlurmStep(Record):
    job: str
    step: str | None


def container_at(cgroup: str | None) -> Container | None:
    """Return the pod's container that the cgroup lies in."""
    found = re.match(_POD, cgroup) if cgroup and "pod" in cgroup else None
    return Container(found[1].replace("_", "-"), found[2]) if found else None


def container_in(membership: str) -> Container | None:
    """The same, from the text of /proc/PID/cgroup."""
    return next(filter(None, map(container_at, cgroups_in(membership))), None)


def cgroups_in(membership: str) -> list[str]:
    return [line.split(":", 2)[-1] for line in membership.split("\n")]


def slurm_step_in(membership: str) -> SlurmStep | None:
    """Return the job and step that the text of /proc/PID/cgroup names."""
    paths = [path for path in cgroups_in(membership) if "slurm" in path]
    found = next(filter(None, (re.match(_SLURM_STEP, path) for path in paths)), None)
    return SlurmStep(found[1], found[2]) if found else None


def names_of(
    slurm_job: str | None,
    step: str | None,
    array: str | None,
    pod: Pod | None,
    workload: Workload | None,
) -> list[str]:
    """Return what a scheduler calls a job, or something that it is part of. The usual name last."""
    # A job can put anything into its variables, such as the id of another.
    array = array if re.fullmatch(_SLURM_ID + "_" + _SLURM_ID, array or "") else None
    names = (
        [slurm_job or "", *filter(None, [array])]
        if re.fullmatch(_SLURM_ID, slurm_job or "")
        else []
    )
    if step:
        names = [*(f"{name}.{step}" for name in names), *names]
    if array and names:
        names.insert(0, array.partition("_")[0])
    if pod and pod.name:
        names += [pod.title, *([f"{pod.namespace}/{workload.name}"] if workload else [])]
    return names


def owner_of_pod(pod_uid: str) -> int:
    """Return the number that stands for a pod where a job's owner is a uid. It is above any uid."""
    digits = int(re.sub("[^0-9a-f]", "", pod_uid) or "0", 16)
    return FIRST_POD_OWNER + digits % ((1 << 61) - 1)
