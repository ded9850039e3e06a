"""Jobs of one that nothing announces: any Python may be one, and any OOM victim becomes one.

Each starts as a candidate, which is neither listed nor stored and has no workers.
"""

import re
from signal import SIGHUP, SIGINT, SIGPIPE, SIGTERM

from rankwatch.model.evidence import JobEvidence, Member, Seat, SeatRecord
from rankwatch.model.process import CLOCK_TICK, SECOND, Process
from rankwatch.model.text import program_name, script_of
from rankwatch.tracking.launchers import JOB_OF_ONE
from rankwatch.tracking.registry import Registry

_LONG_LIVED = 2 * SECOND
_MAX_CANDIDATES = 4096
_INSTALLED = re.compile(r"^/(usr/(share|lib\w*)|lib|snap)/|(^|/)s?bin/|/(site|dist)-packages/")


def add_candidate(registry: Registry, member: Member, ancestors: list[Process]) -> None:
    if len(registry.jobs) >= _MAX_CANDIDATES:
        return
    job = registry.found_job(None, member.process, member.process.uid)
    job.discovered = job.tentative = True
    job.ancestors = ancestors
    hosts = filter(None, (registry.seated(each.key) for each in ancestors))
    job.within = next((host.id for host, _ in hosts), None)
    job.seats[member.key] = SeatRecord()
    seat = Seat(JOB_OF_ONE, 0, member.key)
    registry.add(job, member.replace(role="rank", seat=seat, is_step=False))


def is_own_script(command: list[str]) -> bool:
    """As in `python train.py`, unlike an installed tool."""
    script = script_of(command)
    return bool(script and script.endswith(".py") and not _INSTALLED.search(script))


def starts_other_work(member: Member) -> bool:
    """A notebook or a sweep starts whole jobs, which are no workers of its own."""
    return member.process.is_wrapper or (
        member.process.is_interpreter and is_own_script(member.command)
    )


def candidate_is_a_job(job: JobEvidence, now: int) -> bool:
    (member,) = job.members.values()
    if job.frameworks or member.oom_kill or member.oom_log:
        return True
    if program_name(member.command) == "rankwatch":  # `run` dies as its command did
        return False
    unit = member.surroundings and member.surroundings.unit
    is_users = is_own_script(member.command) and not (unit or "").endswith(".service")
    if not member.exit:
        started = job.node.start_of(member.key) - job.node.clock_offset
        return is_users and bool(member.surroundings) and now - started > _LONG_LIVED + CLOCK_TICK
    if is_users:
        return bool(member.exit.status)
    # Tools end their helpers, and are themselves stopped, all the time.
    by_parent = any(
        each.sender and each.sender.process.key == member.parent for each in member.signals
    )
    routine = member.exit.signal in (None, SIGHUP, SIGINT, SIGPIPE, SIGTERM)
    return member.process.is_interpreter and not routine and not (by_parent and _is_helper(member))


def _is_helper(member: Member) -> bool:
    return "multiprocessing" in " ".join(member.command) or bool(
        _INSTALLED.search(script_of(member.command) or "")
    )
