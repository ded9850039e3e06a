"""Ties GPU samples and errors to the processes that use each GPU."""

from collections.abc import Collection, Iterator

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.gpu_evidence import GpuIncident, GpuSample
from rankwatch.model.gpus import Gpu
from rankwatch.model.process import SECOND

# The kernel log and NVML both tell of an Xid, and one fault can log hundreds.
_SAME_FAULT = 10 * SECOND
_MAX_INCIDENTS = 16


class Gpus:
    """Records GPU state. Each method returns the jobs whose answer may have changed."""

    def __init__(self) -> None:
        self._latest: GpuSample | None = None
        self._with_pid: list[GpuIncident] = []

    def sampled(self, jobs: Collection[JobEvidence], sample: GpuSample) -> list[JobEvidence]:
        """Record a sample, and as an incident a GPU that was lost or has a new ECC error."""
        before = {gpu.pci: gpu for gpu in self._latest.gpus} if self._latest else {}
        self._latest, changed = sample, []
        # The earlier sample can be from long before a job began, and so can what has changed.
        sampled_before = [job for job in jobs if job.gpu_sample]
        for job in jobs:
            job.gpu_note = None
            if not job.ranks_are_dead:
                job.gpu_sample = sample
            for member in job.members.values():
                if member.alive and member.seat and _note_use(job, member, sample) and job.ended:
                    changed.append(job)
        for gpu in sample.gpus:
            earlier = before.get(gpu.pci)
            if earlier and (gpu.lost > earlier.lost or _has_new_ecc_error(earlier, gpu)):
                incident = GpuIncident(sample.time, gpu.pci, None, lost=gpu.lost)
                changed += self.erred(sampled_before, incident)
        return changed

    def erred(self, jobs: Collection[JobEvidence], incident: GpuIncident) -> list[JobEvidence]:
        """Record an incident with each rank that it concerns."""
        if incident.pid:
            self._with_pid = [*self._with_pid[1 - _MAX_INCIDENTS :], incident]
        elif not incident.fatal and any(_same(other, incident) for other in self._with_pid):
            return []
        changed = []
        for job in jobs:
            for rank in job.with_role("rank"):
                known = rank.gpu_incidents
                earlier = next((other for other in known if _same(other, incident)), None)
                concerned = self._concerns(job, rank, incident)
                if concerned and not earlier:
                    known.append(incident)
                    if len(known) > _MAX_INCIDENTS:  # harmless ones come in storms
                        known.remove(min(known, key=lambda other: bool(other.meaning.action)))
                elif concerned and earlier:
                    earlier.pid = earlier.pid or incident.pid
                    earlier.fatal |= incident.fatal
                    continue
                elif earlier and incident.pid and not earlier.pid:  # it proves to be another's
                    rank.gpu_incidents = [other for other in known if other is not earlier]
                else:
                    continue
                changed.append(job)
        return changed

    def _concerns(self, job: JobEvidence, rank: Member, incident: GpuIncident) -> bool:
        """Whether it is the rank's. For a fault of a whole GPU, the pid is merely a caller's."""
        pids = {pid for member in job.seated(rank.seat) for pid in _pids(job, member)}
        in_log = {job.kernel_pid(member) for member in job.seated(rank.seat)}
        one_process = incident.meaning.one_process
        if incident.pid in in_log - {None} and (one_process or not rank.gpu_sample):
            return True
        if incident.pid and one_process and None not in in_log:
            return False
        own = rank.gpu_sample.gpus if rank.gpu_sample else []
        gpu = next((gpu for gpu in own if gpu.pci == incident.pci), None)
        if not gpu or not one_process:
            return bool(gpu)
        return all(user.pid in pids for user in gpu.others)


def _note_use(job: JobEvidence, member: Member, sample: GpuSample) -> bool:
    """Record the process's GPUs. Return whether it has come to hold one, or ceased to."""
    earlier = member.gpu_sample.gpus if member.gpu_sample else []
    lost = {gpu.pci for gpu in sample.gpus if gpu.lost}
    used = list(_gpus_of(job, member, sample))
    # A lost GPU lists no processes, and its last good figures are the ones to keep.
    used += [gpu.replace(lost=True) for gpu in earlier if gpu.pci in lost]
    if member.role == "rank" and (not used or member.doomed_at):
        return False
    time = (
        member.gpu_sample.time
        if member.gpu_sample and any(gpu.lost for gpu in used)
        else sample.time
    )
    member.gpu_sample = GpuSample(time, used) if used else None
    return bool(used) != bool(earlier)


def _gpus_of(job: JobEvidence, member: Member, sample: GpuSample) -> Iterator[Gpu]:
    pids = _pids(job, member)
    for gpu in sample.gpus:
        if entry := next((user for user in gpu.others if user.pid in pids), None):
            yield gpu.replace(own=entry.used)


def _pids(job: JobEvidence, member: Member) -> set[int]:
    """Return its pids: current drivers give the caller's view, and old ones the kernel's."""
    return {member.key.pid, job.kernel_pid(member) or member.key.pid}


def _has_new_ecc_error(earlier: Gpu, later: Gpu) -> bool:
    return (
        earlier.ecc_uncorrected is not None
        and (later.ecc_uncorrected or 0) > earlier.ecc_uncorrected
    )


def _same(one: GpuIncident, other: GpuIncident) -> bool:
    alike = (one.pci, one.xid, one.lost) == (other.pci, other.xid, other.lost)
    return alike and abs(one.time - other.time) <= _SAME_FAULT
