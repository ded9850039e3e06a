"""Kills by the kernel's OOM killer: at whose limit."""

from signal import SIGKILL

from rankwatch.model.evidence import Member
from rankwatch.model.process import OomKill, OomScope
from rankwatch.model.record import Record

# A charge fails a few pages short of the limit, and other CPUs go on freeing meanwhile.
_AT_THE_LIMIT = 0.98


class Shortage(Record):
    """Where memory ran out."""

    scope: OomScope
    observed: bool
    basis: str
    limit: int | None = None
    cgroup: str | None = None
    usage: int | None = None
    ahead_of_it: bool = False  # a watchdog acted before it had


def find_shortage(member: Member) -> Shortage | None:
    kill, logged = member.oom_kill, member.oom_log
    if not (kill or logged) or not member.exit or member.exit.signal != SIGKILL:
        return None
    kill = kill or OomKill(time=0)
    if kill.scope:
        basis = "The kernel's OOM killer was seen choosing and killing it."
        return Shortage(kill.scope, True, basis, kill.limit, kill.limit_cgroup, kill.usage)

    full = bool(kill.limit and kill.usage and kill.usage >= _AT_THE_LIMIT * kill.limit)
    fullest = (kill.limit, kill.limit_cgroup, kill.usage) if full else (None, None, None)
    if logged and logged.scope:
        basis = "The kernel log names it as the OOM killer's victim."
        if logged.scope != "cgroup":
            return Shortage(logged.scope, True, basis)
        if logged.limit_cgroup in (None, kill.limit_cgroup) and full:
            return Shortage("cgroup", True, basis, *fullest)
        return Shortage("cgroup", True, basis, logged.limit, logged.limit_cgroup)
    if full and not logged:
        basis = "The OOM killer killed it while the allocating cgroup was at its limit."
        return Shortage("cgroup", False, basis, *fullest)
    basis = "The OOM killer killed it while no cgroup was at its limit; a NUMA node may have been."
    return Shortage("host", False, basis)
