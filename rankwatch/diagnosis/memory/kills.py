"""Verdicts on kills for lack of memory: by the kernel, or by a watchdog ahead of it."""

from rankwatch.diagnosis.activity import activity_of
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.memory.advice import advise
from rankwatch.diagnosis.memory.oom_limit import COUNTED, Shortage, counted_shortage, find_shortage
from rankwatch.diagnosis.memory.patterns import MemoryPattern, surroundings_of
from rankwatch.model.oom_daemons import memory_watchdog
from rankwatch.model.text import name_cgroup, size

_NOT_THE_GPU = "GPU memory: a lack of that raises an exception, it does not kill."
# Ray's monitor acts at 95% by default; with more free than this, raylet had another reason.
_RAY_THRESHOLD = 0.15
_PLENTY = 0.3
_ROOM = 0.05
_IN_THE_LOOP = ("training", "generating", "compiling")
_CURRENT_SAMPLE_SECONDS = 10


def explain_oom_kill(case: Case) -> Verdict | None:
    killed = f"{case.title} was killed by the kernel"
    shortage = find_shortage(case.member)
    if not shortage and case.counted_kill:
        shortage = counted_shortage(case.counted_kill, surroundings_of(case.job, case.member))
        if not shortage:
            return _at_an_unseen_limit(killed)
    if not shortage:
        return None
    if case.member.oom_kill and case.member.oom_kill.forced:
        return Verdict(
            "unknown",
            "unknown",
            f"{killed}'s OOM killer, which was set off on request.",
            basis=["The OOM killer ran for SysRq-f, not for a failed allocation."],
            missing=["Who triggered SysRq-f; see the kernel log and any memory watchdog's."],
        )
    return explain_shortage_of_memory(case, shortage, killed)


def explain_shortage_of_memory(case: Case, shortage: Shortage, killed: str) -> Verdict:
    pattern = case.memory_pattern = memory_pattern(case, shortage)
    verdict = Verdict(
        "oom_host",
        "observed" if shortage.observed else "inferred",
        f"{killed}: the host ran out of memory.",
        advice=advise(pattern),
        basis=[shortage.basis],
        ruled_out=[_NOT_THE_GPU],
    )
    host = pattern.around.host if pattern.around else None
    free = size(host.available) if host and host.available > _ROOM * host.total else None
    if shortage.scope == "cgroup":
        limit = f" of {size(shortage.limit)}" if shortage.limit else ""
        owner = name_cgroup(shortage.cgroup, pattern.job.pod) if shortage.cgroup else "its cgroup"
        verdict.cause = "oom_cgroup"
        verdict.summary = f"{killed}: {owner} reached its memory limit{limit}."
        if free:
            verdict.ruled_out.insert(0, f"The host's RAM: {free} was available there.")
        if not shortage.limit:
            verdict.missing = ["Which cgroup's limit it was: the kernel log left that line out."]
    elif shortage.scope != "host":
        verdict.cause = "oom_numa"
        verdict.summary = f"{killed}: the NUMA nodes that it is bound to ran out of memory."
        if free:
            verdict.ruled_out.insert(0, f"The whole host: other nodes had room, {free} in all.")
        verdict.advice = [
            "A cpuset confines it: widen AllowedMemoryNodes= or cpuset.mems (Slurm: --mem-bind)."
            if shortage.scope == "cpuset"
            else "A memory policy confines it: use numactl --preferred instead of --membind."
        ]
    return verdict


def explain_watchdog_kill(case: Case) -> Verdict | None:
    sender = case.trigger and case.trigger.sender
    watchdog = memory_watchdog(sender) if sender else None
    if not sender or not watchdog:
        return None
    around = surroundings_of(case.job, case.member)
    shortage = Shortage("host", False, "", ahead_of_it=True)
    state, free_share = "", None
    if around:
        host, tightest = around.host, around.tightest if watchdog.sees_cgroups else None
        state = f" while {size(host.available)} of the host's {size(host.total)} was available"
        free_share = host.available / host.total
        if tightest and tightest.limit and tightest.room / tightest.limit < free_share:
            shortage = shortage.replace(
                scope="cgroup", limit=tightest.limit, cgroup=tightest.path, usage=tightest.usage
            )
            free_share = tightest.room / tightest.limit
    if not watchdog.kills_for_nothing_else and (free_share is None or free_share > _RAY_THRESHOLD):
        return None

    pattern = case.memory_pattern = memory_pattern(case, shortage)
    advice = [f"If that much may be used, change {watchdog.setting}."]
    if free_share is None or free_share < _PLENTY:
        advice = [*advise(pattern), f"{watchdog.name}'s threshold is {watchdog.setting}."]
    return Verdict(
        "oom_daemon",
        "observed" if watchdog.kills_for_nothing_else else "inferred",
        f"{case.title} was killed by the memory watchdog {watchdog.name}{state}.",
        advice=advice,
        basis=[f"{case.name_sender(sender)} sent the signal."],
        ruled_out=["The kernel's OOM killer, so dmesg has nothing on it.", _NOT_THE_GPU],
    )


def _at_an_unseen_limit(killed: str) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        f"{killed} for lack of memory, at a limit that cannot be seen from here.",
        advice=[
            "Use less memory, or find the limit: that of a pod or a slice around its cgroup, or a "
            "NUMA binding. The host's kernel log names it."
        ],
        basis=[COUNTED],
        ruled_out=["Its own cgroup's limit, which was not hit.", _NOT_THE_GPU],
        missing=["Whose limit it was: the host still had room when it was last sampled."],
    )


def memory_pattern(case: Case, shortage: Shortage) -> MemoryPattern:
    activity = activity_of(case)
    is_current = activity.phase and (activity.stack_age or 0) <= _CURRENT_SAMPLE_SECONDS
    phase = activity.phase.name if activity.phase and is_current else None
    # A function named train can do anything, loading included.
    return MemoryPattern(
        case.job, case.member, case.time or 0, shortage, None if phase in _IN_THE_LOOP else phase
    )


# Names of earlier releases.
memory_story = memory_pattern
