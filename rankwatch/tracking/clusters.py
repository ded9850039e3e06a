"""Records which Slurm job or pod a job belongs to."""

from rankwatch.model.clusters import Container, Pod, SlurmStep
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.job_events import PodDescribed
from rankwatch.tracking.launchers import SLURM_ARRAY, SLURM_JOB, SLURM_STEP
from rankwatch.tracking.requests import FindEarlierDeaths, NamePod, Request, SaveDetails


def note_slurm_variables(job: JobEvidence, variables: dict[str, str]) -> None:
    """Anyone can set them, so they count only where the cgroup does not say otherwise."""
    number = variables.get(SLURM_JOB)
    if not number or (job.slurm_by_cgroup and number != job.slurm_job):
        return
    job.slurm_job = number
    if not job.slurm_by_cgroup:
        job.slurm_step = variables.get(SLURM_STEP, job.slurm_step)
    if all(name in variables for name in SLURM_ARRAY):
        job.slurm_array = "_".join(variables[name] for name in SLURM_ARRAY)


def note_slurm_cgroup(job: JobEvidence, member: Member, found: SlurmStep) -> None:
    # A launcher can be in the batch step while its ranks are in another.
    if member.role == "rank" and not job.slurm_by_cgroup:
        if job.slurm_job != found.job:
            job.slurm_array = None
        job.slurm_job, job.slurm_step, job.slurm_by_cgroup = found.job, found.step, True


def copy_slurm_ids(old: JobEvidence, job: JobEvidence) -> None:
    if not job.slurm_job:
        job.slurm_job, job.slurm_step = old.slurm_job, old.slurm_step
        job.slurm_array = old.slurm_array


def note_container(job: JobEvidence, container: Container | None) -> list[Request]:
    """Give the job to the container's pod, unless it is the daemon's own."""
    if job.pod or not container or not job.node.is_foreign(container):
        return []
    job.container, job.pod = container, Pod(None, None, container.pod_uid)
    return [NamePod(job)]


def record_pod(event: PodDescribed) -> list[Request]:
    """Add to what is known of the job's pod."""
    job, known = event.job, event.job.pod
    if not known or known.uid != event.pod.uid:
        return []
    before = job.pod, job.workload, job.pod_ending
    job.pod = event.pod.replace(container=event.pod.container or known.container)
    job.workload, job.pod_ending = event.workload or job.workload, event.ending or job.pod_ending
    if before == (job.pod, job.workload, job.pod_ending):
        return []
    # Earlier runs are those of the namespace, which was not known before.
    recall = [FindEarlierDeaths(job)] if not known.namespace and not job.tentative else []
    return [*recall, SaveDetails(job)]
