"""Ranks that no variable names: they are known by the process group that they form."""

import re

from rankwatch.model.events import GroupFormed
from rankwatch.model.evidence import JobEvidence, Member, RankValues
from rankwatch.model.lookup import REGISTERED
from rankwatch.model.process import Process
from rankwatch.tracking.launchers import first_rank_launches, launcher_by_sign, supervises
from rankwatch.tracking.registry import Registry


def may_form_unnamed_group(job: JobEvidence, member: Member) -> bool:
    """Whether to probe for its group. A rank that a launcher has numbered is not probed."""
    if not member.seat or supervises(job.launcher) or job.launcher == REGISTERED:
        return False
    return not any(other.joined_group for other in job.seated(member.seat))


def values_from_group(
    registry: Registry, job: JobEvidence, member: Member, group: GroupFormed
) -> RankValues | None:
    """Return its values in a new job. A rank with a slot only gets its number corrected."""
    assert member.seat
    own = member.seat.values
    if job.launcher and member.role == "rank":
        provisional = member.seat.late or first_rank_launches(job.launcher)
        if provisional and own.world_size == group.size:
            own.rank = group.rank
        return None
    if job.launcher and (own.rank, own.world_size) == (group.rank, group.size):
        return None
    parent = _relatives(registry, member)[:1]
    is_fork = any(relative.command == member.command for relative in parent)
    name = launcher_by_sign([relative.command for relative in (member, *parent)])
    return RankValues(name or ("spawn" if is_fork else "generic"), group.rank, group.size)


def spawned_together(job: JobEvidence, member: Member, values: RankValues) -> list[Member]:
    """All of its group in the order of their ranks, where the order of their start shows that.

    A forked process can form its group before the probe is in place.
    """
    siblings = [
        worker
        for worker in job.with_role("worker")
        if worker.alive and worker.parent == member.parent and _kind(worker) == _kind(member)
    ]
    siblings.sort(key=lambda sibling: (sibling.key.start, sibling.key.pid))
    fits = len(siblings) == values.world_size and siblings[values.rank] is member
    return siblings if fits and values.launcher == "spawn" else []


def ancestors_of(registry: Registry, job: JobEvidence, member: Member) -> list[Process]:
    """Return its ancestors, without a fork server, which acts for its own parent."""
    relatives = [
        relative for relative in _relatives(registry, member) if not _is_fork_server(relative)
    ]
    known = {relative.key for relative in relatives}
    further = [ancestor for ancestor in job.ancestors if ancestor.key not in known]
    return [relative.process for relative in relatives] + further


def descendants_of(registry: Registry, job: JobEvidence, member: Member) -> list[Member]:
    return [
        worker
        for worker in job.with_role("worker")
        if any(other.key == member.key for other in _relatives(registry, worker))
    ]


def _relatives(registry: Registry, member: Member) -> list[Member]:
    """Return its ancestors, as far as any job has them."""
    chain: list[Member] = []
    while member.parent and (known := registry.memberships(member.parent)):
        member = known[0][1]
        chain.append(member)
    return chain


def _kind(member: Member) -> str:
    """Return its command without digits: spawned siblings differ only in their descriptors."""
    return re.sub(r"\d+", "", " ".join(member.command))


def _is_fork_server(member: Member) -> bool:
    return "multiprocessing.forkserver" in " ".join(member.command)
