"""Verdicts on a process that was ended from outside. A SIGKILL alone never proves an OOM kill."""

from signal import SIGKILL, SIGTERM

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.logs import kernel
from rankwatch.diagnosis.logs.clock import same_host
from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.kernel import KernelAccount
from rankwatch.diagnosis.logs.root_cause import Failure, how_it_ended, title
from rankwatch.diagnosis.rules.signals import SLURM_REASONS
from rankwatch.model.logs import Clue, OomCounter, Traces, quotation
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Cause
from rankwatch.model.text import container_of, name_cgroup, signal_name, size

NOT_THE_GPU = msg("GPU out of memory: that raises an exception, and does not kill a process.")
_WHAT_GREW = msg("Which processes used the memory, and how it grew.")
USE_LESS = msg(
    "Use less RAM (fewer data workers or ranks per node, no full copy of the model per rank)."
)
_SLURM_WORDS = {
    "slurm.time_limit": (
        msg("it reached its time limit"),
        msg("Raise --time, or save a checkpoint before the limit (--signal=USR1@300) and resume."),
    ),
    "slurm.preempted": (
        msg("it was preempted"),
        msg("Save checkpoints and use --requeue, or another partition."),
    ),
    "slurm.requeued": (
        msg("it was requeued"),
        msg("Make the job resume from its last checkpoint."),
    ),
    "slurm.node_failure": (
        msg("a node failed"),
        msg("Submit the job again. `scontrol show node` shows why the node failed."),
    ),
    "slurm.task_failure": (
        msg("one of its tasks failed"),
        msg("Read the output of the task that ended first."),
    ),
}
# The options for the limits on time and on memory.
_OTHER_SCHEDULERS = {"PBS": ("-l walltime=", "-l mem="), "LSF": ("-W", "-M")}
_WATCHDOG_SETTINGS = {
    "earlyoom": msg("-m in /etc/default/earlyoom"),
    "systemd-oomd": msg("ManagedOOMMemoryPressureLimit= on the unit"),
    "Ray": "RAY_memory_usage_threshold",
}

_OTHER_SENDERS = msg("the logs of earlyoom, systemd-oomd and the scheduler, and ask other users")
_MARGIN = 600  # seconds by which the kernel log must reach back past the death


def _use_less_or(alternative: str) -> str:
    return msg(
        "Use less RAM (fewer data workers or ranks per node, no full copy of the model per rank), "
        "or {alternative}.",
        alternative=alternative,
    )


def find_oom_kill(failure: Failure, traces: Traces) -> KernelAccount | None:
    root = failure.root
    if root.signal != SIGKILL and (root.has_status or root.traceback):
        return None
    if account := kernel.account_of(failure, traces, "oom_kill"):
        return account
    beside = kernel.pasted_beside(failure, "oom_kill")
    if not beside or root.signal != SIGKILL:
        return None
    # A container's pids are not the kernel's.
    contained = any(container_of(each) for each in beside.facts.get("home", "").split("/"))
    return beside if contained or not failure.suspects else None


def explain_oom_kill(failure: Failure, account: KernelAccount) -> Verdict:
    facts = account.facts
    constraint, cgroup = facts.get("constraint"), facts.get("cgroup")
    cause: Cause = "oom_host"
    what, more = msg("the host ran out of memory"), msg("use a node with more memory")
    if constraint == "MEMCG" or facts.get("scope", "").startswith("Memory cgroup"):
        owner = name_cgroup(cgroup) if cgroup else msg("its cgroup")
        cause, what = "oom_cgroup", msg("{cgroup} ran out of memory at its limit", cgroup=owner)
        more = msg("raise that limit")
    elif constraint in ("CPUSET", "MEMORY_POLICY"):
        cause, what = "oom_numa", msg("the NUMA nodes that it is bound to ran out of memory")
        more = msg("bind the job to more NUMA nodes")
    elif not constraint and "scope" not in facts:
        cause, what = "unknown", msg("the host or a cgroup ran out of memory")
        more = msg("give the job more memory")
    name = facts.get("name", msg("a process"))
    basis = msg(
        "{log} has an OOM kill of {name}, pid {pid}.", log=account.where, name=name, pid=account.pid
    )
    if account.pid not in failure.suspects:
        basis = join([basis, msg("The launcher's output does not have that pid.")])
    return Verdict(
        cause,
        "unknown" if cause == "unknown" else "inferred",
        msg(
            "{process} was killed by the kernel's OOM killer: {reason}.",
            process=title(failure, failure.root),
            reason=what,
        ),
        advice=[_use_less_or(more)],
        basis=[basis],
        ruled_out=[NOT_THE_GPU],
        missing=[_WHAT_GREW],
    )


def explain_reported_shortage(failure: Failure) -> Verdict | None:
    """Where a platform or a watchdog says that it was memory."""
    root, who = failure.root, title(failure, failure.root)
    killed = root.signal == SIGKILL or not (root.has_status or root.traceback)
    # With the killed rank's own line missing, all that is left is a peer that lost it.
    bereft = root.nature == "lost_peer"
    for clue in failure.episode.of_kind("watchdog", "memory"):
        if clue.kind == "watchdog" and clue.pid:
            fits = clue.pid in failure.suspects and root.signal in (None, SIGTERM, SIGKILL)
        elif clue.source == "Ray":
            fits = killed and failure.launcher in (None, "Ray") and clue.pid in (None, root.pid)
        else:
            fits = killed and same_host(clue.host, root.host) is not False
        if not fits and not (bereft and clue.source == "Slurm"):
            continue
        verdict = Verdict(
            "oom_cgroup",
            "inferred",
            msg("{process} ran out of memory and was killed.", process=who),
            basis=[msg('{source} wrote "{line}".', source=clue.source, line=_excerpt(clue))],
            ruled_out=[NOT_THE_GPU],
            missing=[_WHAT_GREW],
        )
        if setting := _WATCHDOG_SETTINGS.get(clue.source):
            monitor = msg("Ray's memory monitor") if clue.source == "Ray" else clue.source
            verdict.cause = "oom_daemon"
            verdict.summary = msg(
                "{process} was killed by {monitor} to avoid running out of memory.",
                process=who,
                monitor=monitor,
            )
            if usage := clue.facts.get("usage"):
                verdict.summary = msg(
                    "{process} was killed by {monitor} to avoid running out of memory ({usage} in "
                    "use).",
                    process=who,
                    monitor=monitor,
                    usage=usage,
                )
            verdict.advice = [_use_less_or(msg("change {setting}", setting=setting))]
        elif clue.source == "Kubernetes":
            verdict.summary = msg(
                "{process} was killed: its container ran out of memory.", process=who
            )
            verdict.advice = [
                _use_less_or(msg("raise {setting}", setting="resources.limits.memory"))
            ]
        elif clue.source in _OTHER_SCHEDULERS:
            verdict.cause, verdict.summary = (
                "scheduler",
                msg(
                    "{scheduler} ended the job: it ran out of memory at its limit.",
                    scheduler=clue.source,
                ),
            )
            verdict.advice = [
                _use_less_or(msg("raise {setting}", setting=_OTHER_SCHEDULERS[clue.source][1]))
            ]
        elif not fits:
            verdict.cause = "peer_lost"
            verdict.summary = msg(
                "{process} lost its connection to another rank, and Slurm counted an "
                "out-of-memory (OOM) kill in the job.",
                process=who,
            )
            verdict.advice = [_use_less_or(msg("ask for more with --mem"))]
        else:
            if "polled" in clue.facts:
                verdict.cause, verdict.reason = "scheduler", "slurm.memory"
            verdict.summary = msg(
                "{process} was killed: its Slurm job ran out of memory.", process=who
            )
            verdict.advice = [_use_less_or(msg("ask for more with --mem"))]
        return verdict
    return None


def explain_stop_by_platform(failure: Failure) -> Verdict | None:
    """Unless the job had failed first, and the platform only cleared up after it."""
    root = failure.root
    clue = next(iter(failure.episode.of_kind("cancelled", "evicted")), None)
    if not clue or not _was_the_platforms_doing(root, clue):
        return None
    verdict = Verdict(
        "scheduler", "inferred", "", basis=[msg('The log has "{line}".', line=_excerpt(clue))]
    )
    if clue.source in _OTHER_SCHEDULERS:
        verdict.summary = msg(
            "{scheduler} ended the job: it reached its time limit.", scheduler=clue.source
        )
        verdict.advice = [
            msg(
                "Raise {setting}, or resume from a checkpoint.",
                setting=_OTHER_SCHEDULERS[clue.source][0],
            )
        ]
        return verdict
    if clue.kind == "cancelled":
        job = clue.facts["job"]
        verdict.reason = SLURM_REASONS.get(clue.facts.get("reason", ""), "slurm.cancelled")
        cancelled = (
            msg("it was cancelled"),
            msg("Run `sacct -j {job} -o state%30` to see who cancelled the job.", job=job),
        )
        what, advice = _SLURM_WORDS.get(verdict.reason, cancelled)
        verdict.summary, verdict.advice = (
            msg("Slurm ended job {job}: {reason}.", job=job, reason=what),
            [advice],
        )
        verdict.missing = [msg("Who cancelled it.")] if verdict.reason == "slurm.cancelled" else []
        return verdict
    volume, resource = clue.facts.get("volume"), clue.facts.get("resource")
    verdict.cause = "container_stop"
    if volume:
        verdict.summary = msg(
            "Kubernetes evicted the pod: its volume {volume} exceeded its size limit.",
            volume=volume,
        )
        verdict.advice = [msg("Raise that volume's sizeLimit, or write less to it.")]
    else:
        verdict.summary = msg(
            "Kubernetes evicted the pod: there was not enough {resource}.", resource=resource
        )
        verdict.advice = [
            msg("Raise the pod's request and limit for {resource}, or use less.", resource=resource)
        ]
    return verdict


def how_the_signal_came(death: Death, number: int) -> str:
    if death.clue("signalled"):
        return msg("received {signal} and stopped its ranks", signal=signal_name(number))
    return how_it_ended(death)


def _excerpt(clue: Clue) -> str:
    return quotation(clue.text.partition(". ")[0], 110)


def _was_the_platforms_doing(root: Death, clue: Clue) -> bool:
    """srun also cancels a step, with no reason given, because one of its tasks has failed."""
    first = clue.kind == "evicted" or clue.start <= root.position
    reason = clue.facts.get("reason")
    if root.signal == SIGTERM or (root.was_stopped and not root.nature):
        return True
    if root.nature == "lost_peer":
        return first or reason in ("NODE FAILURE", "PREEMPTION")
    if first and (reason not in (None, "TASK FAILURE") or clue.source in _OTHER_SCHEDULERS):
        return True
    return first and not root.nature and (root.signal == SIGKILL or not root.has_status)


def weigh_unexplained_kill(failure: Failure, traces: Traces, verdict: Verdict) -> None:
    """The cause stays unknown, whatever is found."""
    here = same_host(failure.host, traces.host)
    words = f"Killed process {failure.root.pid or ''}".strip()
    host = failure.host if here is False else msg("the job's host")
    verdict.advice = [
        msg(
            "The usual sender is the out-of-memory (OOM) killer: on {host}, search `sudo dmesg "
            "-T` for '{words}'. If it is not there, check {others}.",
            host=host,
            words=words,
            others=_OTHER_SENDERS,
        )
    ]
    others = failure.episode.of_kind("oom_kill")
    others += kernel.nearby(failure, traces, "oom_kill") if failure.stamp else []
    when = min(failure.stamp.local, failure.stamp.utc) if failure.stamp else failure.log.modified
    if others:
        verdict.basis.append(
            msg(
                "The kernel's OOM killer killed {name} (pid {pid}), but nothing links that pid to "
                "this job. A container's pids differ from the kernel's.",
                name=others[-1].facts.get("name"),
                pid=others[-1].pid,
            )
        )
        verdict.advice = [
            join(
                [msg("If that process was part of this job, the job ran out of memory."), USE_LESS]
            )
        ]
    elif here is False:
        return
    elif when is not None and when < traces.booted:
        if here:
            verdict.advice = [
                msg(
                    "The host has rebooted since then: search `journalctl -k -b -1` for '{words}'.",
                    words=words,
                )
            ]
    elif proof := _no_oom_kill(failure, traces, when):
        if here and failure.stamp:
            verdict.ruled_out.insert(0, msg("An OOM kill by the kernel: {proof}.", proof=proof))
            verdict.advice = [msg("Check {others}.", others=_OTHER_SENDERS)]
        else:
            verdict.basis.append(
                msg("If the job ran on this host, this was not an OOM kill: {proof}.", proof=proof)
            )
            verdict.advice = [
                msg(
                    "If the job ran on this host, check {others}. If not, first search `sudo "
                    "dmesg -T` on its host for '{words}': the usual sender is the out-of-memory "
                    "(OOM) killer.",
                    others=_OTHER_SENDERS,
                    words=words,
                )
            ]
    elif traces.counter:
        _weigh_counter(failure, traces.counter, verdict)


def _no_oom_kill(failure: Failure, traces: Traces, when: float | None) -> str | None:
    if traces.node_oom_kills == 0:
        return msg("{host} has had none since it booted", host=traces.host)
    since = traces.kernel_log_since
    covered = failure.stamp and when and since and since < when - _MARGIN
    return msg("{host} logged none around that time", host=traces.host) if covered else None


def _weigh_counter(failure: Failure, counter: OomCounter, verdict: Verdict) -> None:
    if not counter.kills:
        verdict.basis.append(
            msg("If the job ran in your current cgroup, this was not an OOM kill.")
        )
        return
    cgroup = msg("Your current cgroup")
    if counter.limit:
        cgroup = msg("Your current cgroup (limit {size})", size=size(counter.limit))
    who, ended = title(failure, failure.root), how_the_signal_came(failure.root, SIGKILL)
    verdict.summary = msg(
        "{process} {ended}; it may have been an out-of-memory (OOM) kill.", process=who, ended=ended
    )
    verdict.basis.append(
        plural(
            counter.kills,
            "{cgroup} has had {count} OOM kill. That count has no pid or time.",
            "{cgroup} has had {count} OOM kills. That count has no pid or time.",
            cgroup=cgroup,
        )
    )
    verdict.advice = [
        join(
            [
                msg("If that count rises each time the job dies, the job runs out of memory."),
                USE_LESS,
            ]
        )
    ]
