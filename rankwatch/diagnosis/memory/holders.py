"""Who held the memory when it ran out."""

from rankwatch.diagnosis.memory.growth import Point
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.memory import MemoryHolders, Surroundings, is_within
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, ProcessMemory
from rankwatch.model.record import Record
from rankwatch.model.report import Holder
from rankwatch.model.text import program_name

_MAX_NEIGHBOURS = 5
_MOST = 0.9
_WORTH_NAMING = 0.02  # of the limit
_HOST_NOISE = 0.1  # what the processes too small to be listed may add up to
# Older than this, a list of holders describes another situation.
_HOLDERS_LIFETIME = 60 * SECOND


class RankUse(Record):
    """A rank with its workers, at one moment."""

    member: Member
    rank: int
    own: int
    shmem: int
    workers: int
    pinned: int
    history: list[Point]

    @property
    def size(self) -> int:
        return self.own + self.workers


def memory_at_death(member: Member) -> ProcessMemory | None:
    """What the probe read at the fatal signal; afterwards the kernel begins to free it."""
    number = member.exit.signal if member.exit else None
    fatal = (each for each in member.signals if each.number == number and not each.handled)
    return next((each.memory for each in fatal if each.memory), member.memory)


def ranks_at(job: JobEvidence, victim: Member, time: int, cgroup: str | None) -> list[RankUse]:
    """The ranks of the victim's attempt that were alive, within `cgroup`."""
    uses = []
    for member in job.with_role("rank"):
        slot, end = member.seat, member.exit
        left = end and (end.time or (member.memory.time + SECOND if member.memory else 1))
        attempt = victim.seat.attempt if victim.seat else job.attempt
        if not slot or slot.attempt != attempt or (left and left < time - SECOND // 10):
            continue
        group = member.surroundings and member.surroundings.cgroup
        if cgroup and group and not is_within(group.path, cgroup):
            continue
        record = job.record_of(member)
        last = memory_at_death(member)
        samples = [(each.time, each.anon + each.swap, each.shmem) for each in record.history]
        samples += [(last.time, last.anon + last.swap, last.shmem)] if last else []
        if not samples:
            continue
        read_at, own, shmem = min(samples, key=lambda each: abs(each[0] - time))
        earlier = [each for each in record.history if each.time < time]
        workers = (earlier[-1].workers or 0) if earlier else 0
        if victim.role == "worker" and victim.seat == slot and (died := memory_at_death(victim)):
            workers = max(workers, died.anon - own)  # it may have grown since the last sample
            read_at = max(read_at, died.time)
        # An old reading with the time of the kill would look as if the growth had stopped.
        read_at = min(read_at, time)
        history = [Point(each.time, each.held) for each in earlier if each.time < read_at]
        history.append(Point(read_at, own + shmem + workers))
        pinned = (member.memory and member.memory.pinned) or 0
        uses.append(RankUse(member, slot.values.rank, own, shmem, workers, pinned, history))
    return uses


def census_near(job: JobEvidence, time: int) -> MemoryHolders | None:
    near = [each for each in job.censuses if abs(each.time - time) <= _HOLDERS_LIFETIME]
    return min(near, key=lambda each: abs(each.time - time), default=None)


def credit_unmeasured_workers(
    job: JobEvidence,
    ranks: list[RankUse],
    around: Surroundings,
    holders: MemoryHolders,
    cgroup: str | None,
) -> None:
    """In a shared cgroup workers are measured seldom. What no other process holds is theirs."""
    reading = around.limit_at(cgroup) if cgroup else around.host
    families = [
        (use, record.workers)
        for use in ranks
        if (record := job.record_of(use.member)).workers
        and record.workers.count
        and not (record.placement and record.placement.placed)
    ]
    if not families or not reading or reading.anon is None:
        return
    launcher = job.launcher_member
    known = sum(use.size for use in ranks) + (
        launcher.memory.anon if launcher and launcher.memory else 0
    )
    known += sum(each.anon for each in holders.neighbours if is_within(each.cgroup, cgroup or "/"))
    unclaimed = reading.anon - known
    if unclaimed < _WORTH_NAMING * reading.anon or (
        not cgroup and unclaimed < _HOST_NOISE * reading.anon
    ):
        return
    level = (unclaimed + sum(use.workers for use, _ in families)) // len(families)
    behind = sum(max(level - use.workers, 0) for use, _ in families)
    for use, workers in families:
        share = unclaimed * max(level - use.workers, 0) // behind
        use.workers = min(
            use.workers + share, max(workers.count * workers.largest_anon, use.workers)
        )
        use.history[-1] = Point(use.history[-1].time, use.size + use.shmem)


def list_holders(
    job: JobEvidence,
    ranks: list[RankUse],
    around: Surroundings | None,
    listed: MemoryHolders | None,
    cgroup: str | None,
    limit: int,
) -> list[Holder]:
    """Largest first. No byte is in two of them, except that `pinned` is a part of its rank."""
    holders = []
    for use in ranks:
        name = (
            msg("rank {rank}", rank=use.rank)
            if job.launcher
            else program_name(use.member.command) or msg("the job")
        )
        holders.append(Holder("rank", name, use.own, use.member.key.pid, use.rank))
        if use.workers:
            workers = msg("workers of {process}", process=name)
            holders.append(Holder("workers", workers, use.workers, rank=use.rank))
        if use.pinned >= _WORTH_NAMING * limit:
            pinned = msg("pinned by {process}", process=name)
            holders.append(Holder("pinned", pinned, use.pinned, rank=use.rank))
    if (launcher := job.launcher_member) and (memory := launcher.memory):
        name = program_name(launcher.command) or launcher.process.comm
        holders.append(Holder("launcher", name, memory.anon, launcher.key.pid))

    if around:
        reading = around.limit_at(cgroup) if cgroup else around.host
        shmem = max((reading and reading.shmem) or 0, *(each.shmem for each in ranks), 0)
        if shmem >= _WORTH_NAMING * limit:
            holders += _shared_memory(shmem, listed)
    neighbours = [
        Holder(
            "process",
            "rankwatch" if process.key == job.node.watcher else process.comm,
            each.anon,
            process.key.pid,
            user=job.user_name(process.uid),
        )
        for each in (listed.neighbours if listed else [])
        if is_within(each.cgroup, cgroup or "/")
        and (process := each.process).key not in job.members
    ]
    # Forks count their shared pages once each, so together they get at most what is left.
    left = limit - sum(each.size for each in holders if each.kind != "pinned")
    for neighbour in neighbours:
        neighbour.size = max(min(neighbour.size, left), 0)
        left -= neighbour.size
    holders += [each for each in neighbours[:_MAX_NEIGHBOURS] if each.size >= _WORTH_NAMING * limit]
    if rest := sum(each.size for each in neighbours if each not in holders):
        holders.append(Holder("process", msg("smaller processes"), rest))
    return sorted(holders, key=lambda each: -each.size)


def _shared_memory(size: int, holders: MemoryHolders | None) -> list[Holder]:
    """A tmpfs is named only if it can account for most of it: others may have filled it."""
    mounts = holders.tmpfs if holders else []
    mount = min(mounts, key=lambda each: abs(each.used - size), default=None)
    unnamed = Holder("shmem", msg("shared memory"), size)
    if not mount or mount.in_files < size / 2:
        return [unnamed]
    named = Holder(
        "tmpfs", msg("files in {path}", path=mount.mount_point), min(mount.in_files, size)
    )
    if mount.largest_file and _MOST * mount.in_files <= mount.largest_size:
        named = Holder("tmpfs", mount.largest_file, mount.largest_size)
    rest = size - named.size
    return [named, unnamed.replace(size=rest)] if rest > (1 - _MOST) * size else [named]
