"""Jobs that were stopped from above: by systemd, Slurm, a container's end or the node's."""

import os
import re

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.memory.story import surroundings_of
from rankwatch.diagnosis.sent_signals import escalation
from rankwatch.model.process import SECOND, Process
from rankwatch.model.report import Cause
from rankwatch.model.text import container_of, duration, printable, signal_name, size

_RUNTIMES = re.compile(r"(runc|crun|conmon|podman|dockerd|crio|containerd|runsc|youki)\b")
_SLURM_REASONS = {
    "TIME LIMIT": (
        "reached its time limit",
        "Ask for more with --time, or save in time: --signal=B:USR1@300 warns five minutes ahead.",
    ),
    "PREEMPTION": (
        "was preempted",
        "Save checkpoints and submit with --requeue, or use a partition without preemption.",
    ),
    "NODE FAILURE": ("lost one of its nodes", "sinfo -R says which node failed, and why."),
    "JOB REQUEUE": ("was requeued", "It will start again; have it resume from a checkpoint."),
    "TASK FAILURE": ("had a task fail", "Ask all of its nodes with `rankwatch why --hosts`."),
}
_NOT_THE_JOB = "An OOM kill by the kernel, or a fault of its own."


def is_manager(process: Process) -> bool:
    """By its executable."""
    return (
        bool(_RUNTIMES.match(process.program)) or process.is_slurm or process.program == "systemd"
    )


def stopped_by(case: Case) -> Cause | None:
    sent = case.trigger
    if not sent or not sent.sender:
        return None
    process = sent.sender.process
    if sent.origin == "namespace_end" or any(map(_RUNTIMES.match, (process.program, process.comm))):
        return "container_stop"
    if process.is_slurm:
        return "scheduler"
    return "service_stop" if process.program == "systemd" else None


def explain_stop(case: Case, origin: Case | None) -> Verdict | None:
    """`origin` is a failure that came just before it."""
    cause = stopped_by(case)
    if not cause or not case.trigger or not case.trigger.sender:
        return None
    explain = {"service_stop": _by_systemd, "scheduler": _by_slurm}.get(cause, _with_its_container)
    verdict = Verdict(cause, "observed", "", ruled_out=[_NOT_THE_JOB])
    if case.trigger.origin != "namespace_end":
        sender = case.name_sender(case.trigger.sender)
        verdict.basis = [f"{sender} sent {signal_name(case.trigger.number)}."]
        verdict.basis += filter(None, [escalation(case)])
    explain(case, verdict)
    if origin and not stopped_by(origin):
        verdict.summary = f"{verdict.summary[:-1]} after {origin.short_name} failed."
        verdict.advice = []
    if origin and cause == "scheduler" and not _slurm_reason(case):
        verdict.cause = "launcher_teardown"
        verdict.summary = f"{case.title} was stopped by Slurm after {origin.short_name} failed."
    return verdict


def explain_restart(case: Case) -> Verdict | None:
    job, member = case.job, case.member
    if job.next_boot is None or not member.exit or member.exit.time is not None:
        return None
    basis = []
    if job.saved_at:
        seconds = (job.next_boot - job.saved_at) / SECOND
        gap = duration(seconds) if seconds >= 1 else "just"  # the clock is set anew at a boot
        held = f", holding {size(member.memory.rss)}" if member.memory else ""
        basis.append(f"It was last seen running {gap} before the node booted again{held}.")
    return Verdict(
        "node_restart",
        "inferred",
        f"{case.title} went down with its node, which has restarted.",
        advice=[
            "journalctl -b -1 -e shows how the last boot ended. If it just breaks off, suspect "
            "the power supply, a kernel panic, or a cloud machine that was taken back."
        ],
        basis=basis,
        ruled_out=["A kill or a crash before it was last seen."],
        missing=["Its last minutes: a running job is saved every two."],
    )


def _by_systemd(case: Case, verdict: Verdict) -> None:
    around = surroundings_of(case.job, case.member)
    unit = printable(around.unit) if around and around.unit else None
    if unit and unit.startswith("session-"):
        verdict.summary = f"{case.title} ended with the login session that started it, {unit}."
        verdict.advice = [
            "Start it outside the session: run loginctl enable-linger once, then "
            "systemd-run --user --scope COMMAND."
        ]
        return
    sender = case.trigger and case.trigger.sender
    option = "--user-unit" if sender and sender.process.key.pid > 1 else "-u"
    verdict.summary = f"{case.title} ended because systemd stopped {unit or 'its unit'}."
    verdict.advice = [
        f"journalctl {option} {unit or 'UNIT'} says why: a stop or restart, a time limit, "
        "a shutdown, or an OOM kill of another process in the unit."
    ]


def _by_slurm(case: Case, verdict: Verdict) -> None:
    number = printable(case.job.slurm_job) if case.job.slurm_job else None
    job = f"job {number}" if number else "its job"
    ask = f"sacct -j {number or 'JOB'} -o state%30"
    if reason := _slurm_reason(case):
        what, advice = reason
    elif case.job.slurm_message:
        what, advice = "was cancelled", f"{ask} says by whom."
    else:
        what, advice = "or its step was ended", f"{ask} says why."
        verdict.missing = ["Slurm's reason, which it gives only on the job's first node."]
    verdict.summary = f"{case.title} was stopped by Slurm: {job} {what}."
    verdict.advice = [advice]


def _slurm_reason(case: Case) -> tuple[str, str] | None:
    message = case.job.slurm_message or ""
    return next(
        (each for name, each in _SLURM_REASONS.items() if f"DUE TO {name}" in message), None
    )


def _with_its_container(case: Case, verdict: Verdict) -> None:
    assert case.trigger and case.trigger.sender
    sender = case.trigger.sender
    around = surroundings_of(case.job, case.member)
    cgroup = around.cgroup.path if around and around.cgroup else "/"
    lineage = [cgroup, os.path.dirname(cgroup), os.path.dirname(os.path.dirname(cgroup))]
    container = " in ".join(filter(None, map(container_of, lineage)))
    if case.trigger.origin == "namespace_end":
        init = printable(sender.process.comm)
        verdict.summary = (
            f"{case.title} was killed when the init process of {container or 'its container'}, "
            f"{init}, ended."
        )
        verdict.basis = ["The kernel kills all of a pid namespace when its first process exits."]
        verdict.advice = [
            f"Either the container was stopped, or {init} finished while the job ran in the "
            "background. Have it exec the job, which then also gets the SIGTERM of a stop."
        ]
        return
    container = container or f"its container ({printable(os.path.basename(cgroup) or '/')})"
    verdict.summary = f"{case.title} ended because {container} was stopped."
    verdict.advice = [
        "kubectl describe pod and kubectl get events say why: an eviction, a failed probe or a "
        "deletion."
        if "kubepods" in cgroup
        else "The runtime's events say who asked for that (docker events, podman events)."
    ]
