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
    """Each method returns the jobs that have changed in a way that matters to an answer."""

    def __init__(self) -> None:
        self._latest: GpuSample | None = None
        self._with_pid: list[GpuIncident] = []

    def sampled(self, jobs: Collection[JobEvidence], sample: GpuSample) -> list[JobEvidence]:
        before = {each.pci: each for each in self._latest.gpus} if self._latest else {}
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
        if incident.pid:
            self._with_pid = [*self._with_pid[1 - _MAX_INCIDENTS :], incident]
        elif not incident.fatal and any(_same(each, incident) for each in self._with_pid):
            return []
        changed = []
        for job in jobs:
            for rank in job.with_role("rank"):
                known = rank.gpu_incidents
                earlier = next((each for each in known if _same(each, incident)), None)
                concerned = self._concerns(job, rank, incident)
                if concerned and not earlier:
                    known.append(incident)
                    if len(known) > _MAX_INCIDENTS:  # harmless ones come in storms
                        known.remove(min(known, key=lambda each: bool(each.meaning.action)))
                elif concerned and earlier:
                    earlier.pid = earlier.pid or incident.pid
                    earlier.fatal |= incident.fatal
                    continue
                elif earlier and incident.pid and not earlier.pid:  # it proves to be another's
                    rank.gpu_incidents = [each for each in known if each is not earlier]
                else:
                    continue
                changed.append(job)
        return changed

    def _concerns(self, job: JobEvidence, rank: Member, incident: GpuIncident) -> bool:
        """For a fault of the whole GPU, the pid is only that of whoever was calling the driver."""
        pids = {pid for each in job.seated(rank.seat) for pid in _pids(job, each)}
        in_log = {job.kernel_pid(each) for each in job.seated(rank.seat)}
        one_process = incident.meaning.one_process
        if incident.pid in in_log - {None} and (one_process or not rank.gpu_sample):
            return True
        if incident.pid and one_process and None not in in_log:
            return False
        own = rank.gpu_sample.gpus if rank.gpu_sample else []
        gpu = next((each for each in own if each.pci == incident.pci), None)
        if not gpu or not one_process:
            return bool(gpu)
        return all(each.pid in pids for each in gpu.others)


def _note_use(job: JobEvidence, member: Member, sample: GpuSample) -> bool:
    """Whether it has come to hold a GPU, or ceased to."""
    earlier = member.gpu_sample.gpus if member.gpu_sample else []
    lost = {each.pci for each in sample.gpus if each.lost}
    used = list(_gpus_of(job, member, sample))
    # A lost GPU lists no processes, and its last good figures are the ones to keep.
    used += [each.replace(lost=True) for each in earlier if each.pci in lost]
    if member.role == "rank" and (not used or member.doomed_at):
        return False
    time = (
        member.gpu_sample.time
        if member.gpu_sample and any(each.lost for each in used)
        else sample.time
    )
    member.gpu_sample = GpuSample(time, used) if used else None
    return bool(used) != bool(earlier)


def _gpus_of(job: JobEvidence, member: Member, sample: GpuSample) -> Iterator[Gpu]:
    pids = _pids(job, member)
    for gpu in sample.gpus:
        if entry := next((each for each in gpu.others if each.pid in pids), None):
            yield gpu.replace(own=entry.used)


def _pids(job: JobEvidence, member: Member) -> set[int]:
    """Current drivers give pids as the caller sees them, and old ones as the kernel does."""
    return {member.key.pid, job.kernel_pid(member) or member.key.pid}


def _has_new_ecc_error(earlier: Gpu, later: Gpu) -> bool:
    return (
        earlier.ecc_uncorrected is not None
        and (later.ecc_uncorrected or 0) > earlier.ecc_uncorrected
    )


def _same(one: GpuIncident, other: GpuIncident) -> bool:
    alike = (one.pci, one.xid, one.lost) == (other.pci, other.xid, other.lost)
    return alike and abs(one.time - other.time) <= _SAME_FAULT
