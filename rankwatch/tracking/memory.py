"""Keeps each job's memory readings and histories."""

from rankwatch.model.events import FilesMapped, FilesOpen, Measured, MemoryEvent, WorkersMeasured
from rankwatch.model.evidence import JobEvidence, Member, SlotRecord
from rankwatch.model.history import CgroupSample, HostSample, RankSample, extend
from rankwatch.model.memory import MemoryHolders, Surroundings
from rankwatch.model.process import ProcessMemory
from rankwatch.tracking.clusters import note_slurm_cgroup
from rankwatch.tracking.launchers import FRAMEWORK_PACKAGES

# A rank may keep moving to new cgroups; the histories must not grow with that.
_SPARE_CGROUPS = 16
_HOLDER_LISTS_KEPT = 2


def record_memory(job: JobEvidence, member: Member, event: MemoryEvent) -> None:
    """Record a reading of a process's memory, workers or files."""
    record = job.seats.get(member.seat.first) if member.seat and member.role == "rank" else None
    doomed = member.doomed_at
    match event:
        case FilesOpen():
            member.open_files = event.files
        case Measured() if doomed is None or event.memory.time < doomed or not member.memory:
            _record_sample(job, member, event, record)
            if member.surroundings and member.surroundings.slurm:
                note_slurm_cgroup(job, member, member.surroundings.slurm)
        case WorkersMeasured() if record and doomed is None:
            if event.workers.own is None and record.workers:
                event.workers.own = record.workers.own
            record.workers = event.workers
        case FilesMapped() if record:
            record.mapped_files = event.files
            record.mapped_since = {
                file.path: record.mapped_since.get(file.path, event.time) for file in event.files
            }
            known = FRAMEWORK_PACKAGES.intersection(event.packages)
            job.frameworks = sorted(known.union(job.frameworks))


def record_holders(job: JobEvidence, holders: MemoryHolders) -> None:
    """Record who holds memory. The lists from just before and just after a kill are kept."""
    holders.neighbours = [
        neighbour for neighbour in holders.neighbours if neighbour.process.key not in job.members
    ]
    deaths = [
        time
        for member in job.members.values()
        if member.seat and member.seat.attempt == job.attempt and member.role != "worker"
        if (time := member.doomed_at)
    ]
    if not deaths or not job.censuses or job.censuses[-1].time < min(deaths):
        job.censuses = [*job.censuses, holders][-_HOLDER_LISTS_KEPT:]


def _record_sample(
    job: JobEvidence, member: Member, event: Measured, record: SlotRecord | None
) -> None:
    memory, previous = event.memory, member.memory
    # A sample can be overtaken by what a probe read later.
    if not previous or memory.time >= previous.time:
        if memory.pinned is None and previous:
            memory.pinned = previous.pinned
        member.memory = memory
    if around := event.surroundings:
        if around.unread_since and member.surroundings and member.surroundings.unread_since:
            around.unread_since = member.surroundings.unread_since
        member.surroundings = around
        _record_surroundings(job, around)
        if record:
            workers = _workers_share(memory, around, record)
            sizes = (memory.anon, memory.file, memory.shmem, memory.swap)
            extend(record.history, RankSample(memory.time, *sizes, workers))


def _workers_share(memory: ProcessMemory, around: Surroundings, record: SlotRecord) -> int | None:
    if not record.workers or not record.workers.count:
        return 0
    # A cgroup of its own counts each page once, and costs nothing to ask.
    if record.placement and around.cgroup and record.placement.cgroup == around.cgroup.path:
        record.workers.own = max((around.cgroup.anon or 0) - memory.anon, 0)
    return record.workers.own


def _record_surroundings(job: JobEvidence, around: Surroundings) -> None:
    host, time = around.host, around.time
    if not job.host_history or job.host_history[-1].time != time:
        held = host.total - host.available + host.swap_used
        extend(
            job.host_history,
            HostSample(time, held, host.available, host.page_cache, host.swap_used),
        )
    for group in filter(None, (around.cgroup, *around.limits)):
        history = job.cgroup_histories.get(group.path)
        if group.usage is None or (history and history[-1].time == time):
            continue
        if history is None:
            history = job.cgroup_histories[group.path] = []
            if len(job.cgroup_histories) > len(job.seats) + _SPARE_CGROUPS:
                del job.cgroup_histories[next(iter(job.cgroup_histories))]
        details = (group.page_cache or 0, group.dirty, group.pressure, group.peak)
        extend(history, CgroupSample(time, group.held, group.usage, *details))


# Its name in earlier releases.
record_census = record_holders
