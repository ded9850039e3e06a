"""Ranks that no variable names: they are known by the process group that they form."""

from rankwatch.model.events import GroupFormed
from rankwatch.model.evidence import JobEvidence, Member, RankValues
from rankwatch.model.process import Process
from rankwatch.tracking.launchers import first_rank_launches, launcher_by_sign, supervises


def may_form_unnamed_group(job: JobEvidence, member: Member) -> bool:
    """Nothing is put into the code of a rank that a launcher has already numbered."""
    if not member.seat or supervises(job.launcher) or member.joined_group:
        return False
    return not any(each.joined_group for each in job.seated(member.seat))


def values_from_group(job: JobEvidence, member: Member, group: GroupFormed) -> RankValues | None:
    """Its values in a new job. A rank that already has a seat only gets its number corrected."""
    assert member.seat
    own = member.seat.values
    if job.launcher and member.role == "rank":
        if first_rank_launches(job.launcher) and own.world_size == group.size:
            own.rank = group.rank
        return None
    if job.launcher and (own.rank, own.world_size) == (group.rank, group.size):
        return None
    commands = [each.command for each in (member, *_relatives(job, member))]
    name = launcher_by_sign(commands) or ("spawn" if member.role == "worker" else "generic")
    return RankValues(name, group.rank, group.size)


def ancestors_of(job: JobEvidence, member: Member) -> list[Process]:
    """Without a fork server, which starts processes on behalf of its own parent."""
    relatives = [each for each in _relatives(job, member) if not _is_fork_server(each)]
    return [each.process for each in relatives] + job.ancestors


def descendants_of(job: JobEvidence, member: Member) -> list[Member]:
    workers = job.with_role("worker")
    return [each for each in workers if any(other is member for other in _relatives(job, each))]


def _relatives(job: JobEvidence, member: Member) -> list[Member]:
    chain: list[Member] = []
    while member.parent and member.parent in job.members and len(chain) < len(job.members):
        member = job.members[member.parent]
        chain.append(member)
    return chain


def _is_fork_server(member: Member) -> bool:
    return "multiprocessing.forkserver" in " ".join(member.command)
