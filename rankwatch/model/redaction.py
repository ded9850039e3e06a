"""Takes out of a job's evidence what its owner may not know. See docs/security.md.

Nothing here changes its argument.
"""

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.heartbeats import RankView, Silence, Wait
from rankwatch.model.memory import is_within
from rankwatch.model.process import OomKill, Process


def is_closed(job: JobEvidence, process: Process) -> bool:
    """Whether it is in the job, as sudo can be, and yet the job's owner could not look into it."""
    return job.uid != 0 and (process.uid != job.uid or process.is_setid)


def without_secrets_of_members(job: JobEvidence) -> JobEvidence:
    """Every report is made from this, so that no field and no sentence can give them away."""
    changed = {
        key: _discreet(job, each)
        for key, each in job.members.items()
        if is_closed(job, each.process) or _names_a_strangers_limit(each.oom_kill)
    }
    if any(_names_a_strangers_limit(each.oom_kill) for each in job.helpers):
        job = job.replace(helpers=[_discreet(job, each) for each in job.helpers])
    if not changed:
        return job
    closed = [each for each in changed.values() if is_closed(job, each.process)]
    seats = {each.seat.first for each in closed if each.seat and each.role == "rank"}
    return job.replace(
        members=job.members | changed,
        seats={
            first: each.replace(mapped_files=[], mapped_since={}) if first in seats else each
            for first, each in job.seats.items()
        },
        silences={attempt: _without_views(each, closed) for attempt, each in job.silences.items()},
    )


def _names_a_strangers_limit(kill: OomKill | None) -> bool:
    """Without a scope it is that of whoever was allocating, which need not be the victim's."""
    if not kill or kill.scope or not kill.limit_cgroup or not kill.victim_cgroup:
        return False
    return not is_within(kill.victim_cgroup, kill.limit_cgroup)


def _discreet(job: JobEvidence, member: Member) -> Member:
    if member.oom_kill and _names_a_strangers_limit(member.oom_kill):
        kill = member.oom_kill.replace(limit_cgroup=None, limit=None, usage=None)
        member = member.replace(oom_kill=kill)
    if not is_closed(job, member.process):
        return member
    # What stays is listed, so that a new field is private until it is added here.
    return Member(
        process=member.process,
        role=member.role,
        seat=member.seat,
        command=member.command if member.process.uid == job.uid else [member.process.comm],
        parent=member.parent,
        joined_group=member.joined_group,
        is_step=member.is_step,
        signals=[each.replace(address=None, trap=None) for each in member.signals],
        oom_kill=member.oom_kill,
        oom_log=member.oom_log,
        disconnected_by=member.disconnected_by,
        outside_disconnections=member.outside_disconnections,
        memory=member.memory,
        surroundings=member.surroundings,
        gpu_sample=member.gpu_sample,
        gpu_incidents=member.gpu_incidents,
        exit=member.exit,
        clock_offset=member.clock_offset,
    )


def _without_views(silence: Silence, closed: list[Member]) -> Silence:
    keys = [each.key for each in closed if each.key in silence.views]
    return silence.replace(
        views=silence.views | {key: _outside(silence.views[key]) for key in keys}
    )


def _outside(view: RankView) -> RankView:
    """Whether it works or waits, but not on what."""
    look = view.look and view.look.replace(wait=view.wait and Wait(view.wait.kind))
    return view.replace(
        look=look, heartbeat=None, stacks=[], stuck_worker=None, polled_file=None, lock_holder=None
    )
