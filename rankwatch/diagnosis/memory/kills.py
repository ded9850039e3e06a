"""Verdicts on kills for lack of memory: by the kernel, or by a watchdog ahead of it."""

from rankwatch.diagnosis.activity import activity_of
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.memory.advice import advise
from rankwatch.diagnosis.memory.oom_limit import COUNTED, Shortage, counted_shortage, find_shortage
from rankwatch.diagnosis.memory.patterns import MemoryPattern, surroundings_of
from rankwatch.model.messages import msg
from rankwatch.model.oom_daemons import memory_watchdog
from rankwatch.model.text import name_cgroup, size

_NOT_THE_GPU = msg("GPU memory: a full GPU causes an exception, not a kill.")
# Ray's monitor acts at 95% by default; with more free than this, raylet had another reason.
_RAY_THRESHOLD = 0.15
_PLENTY = 0.3
_ROOM = 0.05
_IN_THE_LOOP = ("training", "generating", "compiling")
_CURRENT_SAMPLE_SECONDS = 10


def explain_oom_kill(case: Case) -> Verdict | None:
    shortage = find_shortage(case.member)
    if not shortage and not case.counted_kill:
        return None
    killed = msg("{process} was killed by the kernel", process=case.title)
    if not shortage and case.counted_kill:
        shortage = counted_shortage(case.counted_kill, surroundings_of(case.job, case.member))
    if not shortage:
        return _at_an_unseen_limit(killed)
    if case.member.oom_kill and case.member.oom_kill.forced:
        return Verdict(
            "unknown",
            "unknown",
            msg(
                "{process} was killed by the kernel's out-of-memory (OOM) killer, which was "
                "triggered on request.",
                process=case.title,
            ),
            basis=[msg("The OOM killer ran because of SysRq-f, not because an allocation failed.")],
            missing=[
                msg(
                    "Who triggered SysRq-f. See the kernel log, and the log of any memory watchdog."
                )
            ],
        )
    return explain_shortage_of_memory(case, shortage, killed)


def explain_shortage_of_memory(case: Case, shortage: Shortage, killed: str) -> Verdict:
    pattern = case.memory_pattern = memory_pattern(case, shortage)
    verdict = Verdict(
        "oom_host",
        "observed" if shortage.observed else "inferred",
        # Translators: {was_killed} is a clause such as "Rank 1 was killed by the kernel".
        msg("{was_killed}: the host ran out of memory (OOM).", was_killed=killed),
        advice=advise(pattern),
        basis=[shortage.basis],
        ruled_out=[_NOT_THE_GPU],
    )
    host = pattern.around.host if pattern.around else None
    free = size(host.available) if host and host.available > _ROOM * host.total else None
    if shortage.scope == "cgroup":
        owner = (
            name_cgroup(shortage.cgroup, pattern.job.pod) if shortage.cgroup else msg("its cgroup")
        )
        verdict.cause = "oom_cgroup"
        if free:
            verdict.ruled_out.insert(
                0, msg("The host's RAM: {size} was available there.", size=free)
            )
        if shortage.limit:
            verdict.summary = msg(
                "{was_killed}: {cgroup} ran out of memory (OOM) at its limit of {size}.",
                was_killed=killed,
                cgroup=owner,
                size=size(shortage.limit),
            )
        else:
            verdict.summary = msg(
                "{was_killed}: {cgroup} ran out of memory (OOM) at its limit.",
                was_killed=killed,
                cgroup=owner,
            )
            verdict.missing = [
                msg("Which cgroup's limit was reached: the kernel log lacks that line.")
            ]
    elif shortage.scope != "host":
        verdict.cause = "oom_numa"
        verdict.summary = msg(
            "{was_killed}: the NUMA nodes that it is bound to ran out of memory (OOM).",
            was_killed=killed,
        )
        if free:
            verdict.ruled_out.insert(
                0,
                msg("The host's RAM: {size} was available in all, on other NUMA nodes.", size=free),
            )
        verdict.advice = [
            msg(
                "Add NUMA nodes to the process's cpuset: AllowedMemoryNodes= or cpuset.mems "
                "(Slurm: --mem-bind)."
            )
            if shortage.scope == "cpuset"
            else msg(
                "Change the process's NUMA memory policy: use numactl --preferred instead of "
                "--membind."
            )
        ]
    return verdict


def explain_watchdog_kill(case: Case) -> Verdict | None:
    sender = case.trigger and case.trigger.sender
    watchdog = memory_watchdog(sender) if sender else None
    if not sender or not watchdog:
        return None
    around = surroundings_of(case.job, case.member)
    shortage = Shortage("host", False, "", ahead_of_it=True)
    killed = msg(
        "{process} was killed by the out-of-memory (OOM) watchdog {watchdog}",
        process=case.title,
        watchdog=watchdog.name,
    )
    summary, free_share = msg("{clause}.", clause=killed), None
    if around:
        host, tightest = around.host, around.tightest if watchdog.sees_cgroups else None
        summary = msg(
            "{was_killed} while {available} of the host's {total} was available.",
            was_killed=killed,
            available=size(host.available),
            total=size(host.total),
        )
        free_share = host.available / host.total
        if tightest and tightest.limit and tightest.room / tightest.limit < free_share:
            shortage = shortage.replace(
                scope="cgroup", limit=tightest.limit, cgroup=tightest.path, usage=tightest.usage
            )
            free_share = tightest.room / tightest.limit
    if not watchdog.kills_for_nothing_else and (free_share is None or free_share > _RAY_THRESHOLD):
        return None

    pattern = case.memory_pattern = memory_pattern(case, shortage)
    advice: list[str] = [
        msg("If the job may use that much memory, change {setting}.", setting=watchdog.setting)
    ]
    if free_share is None or free_share < _PLENTY:
        threshold = msg(
            "To adjust when {watchdog} kills, change {setting}.",
            watchdog=watchdog.name,
            setting=watchdog.setting,
        )
        advice = [*advise(pattern), threshold]
    return Verdict(
        "oom_daemon",
        "observed" if watchdog.kills_for_nothing_else else "inferred",
        summary,
        advice=advice,
        basis=[msg("{sender} sent the signal.", sender=case.name_sender(sender))],
        ruled_out=[msg("The kernel's OOM killer, so dmesg does not show this kill."), _NOT_THE_GPU],
    )


def _at_an_unseen_limit(killed: str) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        msg(
            "{was_killed}: out of memory (OOM), at a limit that rankwatch cannot see.",
            was_killed=killed,
        ),
        advice=[
            msg(
                "Use less memory, or find the limit in the host's kernel log (dmesg). It can be "
                "that of a pod, a parent slice or a NUMA binding."
            )
        ],
        basis=[COUNTED],
        ruled_out=[
            msg("The limit of the process's own cgroup, which was not reached."),
            _NOT_THE_GPU,
        ],
        missing=[
            msg("Which limit was reached: the host still had free memory at the last sample.")
        ],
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
