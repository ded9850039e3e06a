"""Kills by the kernel's OOM killer: at whose limit."""

from signal import SIGKILL

from rankwatch.model.evidence import Member
from rankwatch.model.memory import Surroundings
from rankwatch.model.messages import join, msg
from rankwatch.model.process import CountedKill, OomKill, OomScope
from rankwatch.model.record import Record

# A charge fails a few pages short of the limit, and other CPUs go on freeing meanwhile.
_AT_THE_LIMIT = 0.98
# By the last sample, which is a moment older.
_NEARLY_FULL = 0.85
COUNTED = msg("The cgroup's count of OOM kills rose when the process was killed.")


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
    end = member.exit
    if not (kill or logged) or not end or not (end.signal == SIGKILL or end.status is None):
        return None
    kill = kill or OomKill(time=0)
    if kill.scope:
        basis = msg("The kernel's OOM killer was seen choosing and killing this process.")
        return Shortage(kill.scope, True, basis, kill.limit, kill.limit_cgroup, kill.usage)

    full = bool(kill.limit and kill.usage and kill.usage >= _AT_THE_LIMIT * kill.limit)
    fullest = (kill.limit, kill.limit_cgroup, kill.usage) if full else (None, None, None)
    if logged and logged.scope:
        basis = msg("The kernel log says that the OOM killer killed this process.")
        if logged.scope != "cgroup":
            return Shortage(logged.scope, True, basis)
        if logged.limit_cgroup in (None, kill.limit_cgroup) and full:
            return Shortage("cgroup", True, basis, *fullest)
        return Shortage("cgroup", True, basis, logged.limit, logged.limit_cgroup)
    if full and not logged:
        basis = msg(
            "The OOM killer killed this process while the cgroup that asked for memory was at its "
            "limit."
        )
        return Shortage("cgroup", False, basis, *fullest)
    basis = msg(
        "The OOM killer killed this process while no cgroup was at its limit. A NUMA node may "
        "have been full."
    )
    return Shortage("host", False, basis)


def counted_shortage(kill: CountedKill, around: Surroundings | None) -> Shortage | None:
    """None if neither a visible limit nor the host's RAM accounts for it."""
    host = around.host if around else None
    host_is_full = bool(host and host.available < (1 - _NEARLY_FULL) * host.total)
    reading = around.limit_at(kill.limit_cgroup) if around else None
    is_full = bool(reading and kill.limit and reading.held >= _NEARLY_FULL * kill.limit)
    # In cgroup v1 the limit's counter also rises whenever page cache has to give way.
    had_room = bool(reading and kill.limit and (reading.usage or 0) < _NEARLY_FULL * kill.limit)
    if kill.limit_cgroup and (kill.limit_is_certain or is_full or (had_room and not host_is_full)):
        return Shortage("cgroup", False, COUNTED, kill.limit, kill.limit_cgroup, kill.limit)
    if host_is_full:
        return Shortage("host", False, join([COUNTED, msg("The host's RAM was used up.")]))
    return None
