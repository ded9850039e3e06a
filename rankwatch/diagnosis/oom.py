"""Kills by the kernel's OOM killer: at whose limit."""

from signal import SIGKILL

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.model.evidence import Member
from rankwatch.model.process import OomKill, OomScope
from rankwatch.model.record import Record
from rankwatch.model.text import printable, size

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


def explain_oom_kill(case: Case) -> Verdict | None:
    shortage = find_shortage(case.member)
    if not shortage:
        return None
    killed = f"{case.title} was killed by the kernel"
    if case.member.oom_kill and case.member.oom_kill.forced:
        return Verdict(
            "unknown",
            "unknown",
            f"{killed}'s OOM killer, which someone set off by hand.",
            basis=["The OOM killer ran for SysRq-f, not for a failed allocation."],
            missing=["Who triggered SysRq-f; see the kernel log and any memory watchdog's."],
        )
    verdict = Verdict(
        "oom_host",
        "observed" if shortage.observed else "inferred",
        f"{killed}: the host ran out of memory.",
        advice=["Lower the job's use of host RAM (fewer data workers or ranks), or add RAM."],
        basis=[shortage.basis],
        ruled_out=["GPU memory: running out of that raises an exception and kills nothing."],
    )
    if shortage.scope == "cgroup":
        group = printable(shortage.cgroup or "its cgroup")
        limit = f" of {size(shortage.limit)}" if shortage.limit else ""
        verdict.cause = "oom_cgroup"
        verdict.summary = f"{killed}: {group} reached its memory limit{limit}."
        verdict.advice = [f"Raise the memory limit of {group}, or lower the job's use of RAM."]
        if not shortage.limit:
            verdict.missing = ["Which cgroup's limit it was: the kernel log left that line out."]
    elif shortage.scope != "host":
        verdict.cause = "oom_numa"
        verdict.summary = f"{killed}: the NUMA nodes that it may use ran out of memory."
        verdict.advice = ["Let it use all nodes: numactl --preferred, not --membind."]
    return verdict
