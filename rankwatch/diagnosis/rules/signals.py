"""Deaths by a signal from a process, the terminal, systemd, Slurm or a container's end."""

import os
import re
from signal import SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGSEGV

from rankwatch.diagnosis.case import Case, Verdict, sender_key
from rankwatch.diagnosis.memory.patterns import surroundings_of
from rankwatch.diagnosis.raised import is_uncaught, known_errors_in
from rankwatch.diagnosis.rules.pods import stopped_pod
from rankwatch.model.process import SECOND, Process, Signal, SignalSender
from rankwatch.model.report import Cause, Confidence
from rankwatch.model.text import container_of, duration, name_cgroup, printable, signal_name, size

_KILLS_BY_PATTERN = ("pkill", "killall")
_NO_KILL = "An OOM kill, or a kill that someone meant."

_RUNTIMES = re.compile(r"(runc|crun|conmon|podman|dockerd|crio|containerd|runsc|youki)\b")
# By the words in Slurm's message.
SLURM_REASONS = {
    "TIME LIMIT": "slurm.time_limit",
    "PREEMPTION": "slurm.preempted",
    "NODE FAILURE": "slurm.node_failure",
    "JOB REQUEUE": "slurm.requeued",
    "TASK FAILURE": "slurm.task_failure",
}
_SLURM_WORDS = {
    "slurm.time_limit": (
        "reached its time limit",
        "Ask for more with --time, or save in time: --signal=B:USR1@300 warns five minutes ahead.",
    ),
    "slurm.preempted": (
        "was preempted",
        "Save checkpoints and submit with --requeue, or use a partition without preemption.",
    ),
    "slurm.node_failure": ("lost one of its nodes", "sinfo -R says which node failed, and why."),
    "slurm.requeued": ("was requeued", "It will start again; have it resume from a checkpoint."),
    "slurm.task_failure": ("had a task fail", "Ask all of its nodes with `rankwatch why --hosts`."),
}
_NOT_THE_JOB = "An OOM kill by the kernel, or a fault of its own."


def explain_keyboard_interrupt(case: Case) -> Verdict | None:
    """Explain one behind which no signal was seen. To exit, Python mostly sends itself SIGINT."""
    printed = case.member.output and case.member.output.traceback
    if not printed or not (case.exit_signal == SIGINT or (case.exit_code and is_uncaught(printed))):
        return None
    known = next(iter(known_errors_in(printed)), None)
    was_sent = case.trigger and not case.sent_by_itself(case.trigger)
    if was_sent or not known or known.cause != "interrupted":
        return None
    verdict = Verdict(
        "interrupted",
        "inferred",
        f"{case.title} {known.summary}",
        basis=[f"It raised {printed.type}."],
        reason=known.reason,
    )
    if case.trigger:
        verdict.summary = f"{case.title} was interrupted by its own code: it raised {printed.type}."
        verdict.ruled_out = ["Ctrl-C, or a signal from another process."]
    return verdict


def explain_sent_signal(case: Case) -> Verdict | None:
    sent = case.trigger
    if not sent:
        return None
    if sent.origin == "kernel" and sent.number == SIGINT:
        return Verdict(
            "interrupted", "observed", f"{case.title} was interrupted with Ctrl-C.",
            basis=["The terminal sent it SIGINT."], ruled_out=["A fault of its own."],
        )  # fmt: skip
    if sent.origin == "kernel" and sent.number == SIGHUP:
        return Verdict(
            "terminal_hangup",
            _confidence(case, sent),
            f"{case.title} was stopped by SIGHUP when its terminal closed.",
            advice=[
                "Start it in tmux or with setsid. nohup does not protect torchrun, "
                "which installs its own SIGHUP handler."
            ],
            basis=_basis(case, sent, "The kernel"),
            ruled_out=[_NO_KILL],
        )
    if not sent.sender:
        return None
    if sent.origin == "parent_death":
        return _parent_death(case, sent, sent.sender)
    return _killed_by_process(case, sent, sent.sender)


def escalation(case: Case) -> str | None:
    first, fatal = case.trigger, case.fatal
    if not first or not fatal or fatal is first or fatal.number != SIGKILL:
        return None
    if sender_key(first) != sender_key(fatal):
        return None
    delay = duration((fatal.time - first.time) / SECOND)
    return f"It had not exited {delay} after {signal_name(first.number)}, so SIGKILL followed."


def _killed_by_process(case: Case, sent: Signal, sender: SignalSender) -> Verdict:
    name, signal = case.name_sender(sender), signal_name(sent.number)
    verb = "stopped" if sent.handled and not case.exit_signal else "killed"
    relative = case.job.members.get(sender.process.key)
    below_the_job = any(
        each.key in case.job.members and not each.is_shell for each in sender.ancestors
    )
    if case.sent_by_itself(sent) and sent.origin == "process":
        reason, summary = "kill.self", f"{case.title} killed itself with {signal}."
        advice = "Look in its code and libraries for os.kill, os.killpg or signal.raise_signal."
    elif relative and relative.role == "launcher" and not sender.process.is_shell:
        reason, summary = "kill.launcher", f"{case.title} was {verb} by its own launcher, {name}."
        advice = (
            "No rank on this node had failed. Read the launcher's log: it also stops its ranks "
            "when another node fails or joins, or when it fails itself."
        )
    else:
        how = " through cgroup.kill" if sent.origin == "cgroup_kill" else ""
        # A shell may be the user's own, unless the job has started it.
        own = bool(below_the_job or (relative and not sender.process.is_shell))
        reason = "kill.own_job" if own else "kill.outside"
        summary = f"{case.title} was {verb} by {name}{how}{', a part of the job itself' * own}."
        advice = _advice_about(case, sender, own)

    ruled_out = [f"An OOM kill by the kernel: a process sent the {signal}."]
    if sent.number in (SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT):
        ruled_out = [f"A crash: this {signal} was sent, not raised by a fault."]
    return Verdict(
        "killed_by_process",
        _confidence(case, sent),
        summary,
        advice=[advice],
        basis=_basis(case, sent, name),
        ruled_out=ruled_out,
        reason="kill.timeout" if sender.process.comm == "timeout" else reason,
    )


def _advice_about(case: Case, sender: SignalSender, own: bool) -> str:
    process = sender.process
    program = printable(process.comm) or "the sender"
    if process.program == "timeout":
        return "Its time limit ran out: give timeout a longer one."
    if own:
        return f"Find the code in the job that sends it: pid {process.key.pid} ran as {program}."
    if process.uid != case.job.uid:
        user = printable(case.job.user_name(process.uid))
        return (
            f"Ask {user} why {program} sent it. An administrator sees its command and ancestry "
            f"with: sudo rankwatch why {case.key.pid}"
        )
    if process.comm in _KILLS_BY_PATTERN:
        return f"{program} kills whatever matches a pattern. If it meant another job, narrow that."
    return "A command ended it, not a fault of its own. Find out why that command was run."


def _parent_death(case: Case, sent: Signal, sender: SignalSender) -> Verdict:
    return Verdict(
        "parent_death",
        _confidence(case, sent),
        f"{case.title} got {signal_name(sent.number)} because the thread that started it, "
        f"in {case.name_sender(sender)}, ended.",
        advice=[
            "A parent-death signal fires when the starting thread ends, even if its process "
            "lives on. Start the process from a thread that outlives it."
        ],
        basis=_basis(case, sent, "The kernel"),
        ruled_out=[_NO_KILL],
    )


def _confidence(case: Case, sent: Signal) -> Confidence:
    """A handled signal is tied to the end only by timing, unless the end repeats it."""
    repeated = case.exit_signal == sent.number or case.exit_code == 128 + sent.number
    passed_on = not repeated and any(
        sender_key(each) == case.key and 0 <= each.time - sent.time <= SECOND
        for member in case.job.with_role("rank", "wrapper")
        for each in member.signals
    )
    return "observed" if repeated or passed_on or escalation(case) else "inferred"


def _basis(case: Case, sent: Signal, sender: str) -> list[str]:
    basis = [f"{sender} sent {signal_name(sent.number)}."]
    end = case.member.exit
    if later := escalation(case):
        basis.append(later)
    elif sent.handled and end and end.time:
        delay = duration((end.time - sent.time) / SECOND)
        basis.append(f"It handled the signal, and {delay} later {case.how_it_ended}.")
    return basis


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
    verdict = Verdict(cause, "observed", "", ruled_out=[_NOT_THE_JOB])
    if case.trigger.origin != "namespace_end":
        sender = case.name_sender(case.trigger.sender)
        verdict.basis = [f"{sender} sent {signal_name(case.trigger.number)}."]
        verdict.basis += filter(None, [escalation(case)])
    # Each of these adds its advice to the verdict, and returns what happened to the process.
    if cause == "scheduler":
        what = _by_slurm(case, verdict)
    else:
        what = (_by_systemd if cause == "service_stop" else _with_its_container)(case, verdict)
    if origin and not stopped_by(origin):
        what, verdict.advice = f"{what} after {origin.short_name} failed", []
    if origin and cause == "scheduler" and not _slurm_reason(case):
        verdict.cause, verdict.reason = "launcher_teardown", None
        what = f"was stopped by Slurm after {origin.short_name} failed"
    verdict.summary = f"{case.title} {what}."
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


def _by_systemd(case: Case, verdict: Verdict) -> str:
    around = surroundings_of(case.job, case.member)
    unit = printable(around.unit) if around and around.unit else None
    if unit and unit.startswith("session-"):
        verdict.advice = [
            "Start it outside the session: run loginctl enable-linger once, then "
            "systemd-run --user --scope COMMAND."
        ]
        return f"ended with the login session that started it, {unit}"
    sender = case.trigger and case.trigger.sender
    option = "--user-unit" if sender and sender.process.key.pid > 1 else "-u"
    verdict.advice = [
        f"journalctl {option} {unit or 'UNIT'} says why: a stop or restart, a time limit, "
        "a shutdown, or an OOM kill of another process in the unit."
    ]
    return f"ended because systemd stopped {unit or 'its unit'}"


def _by_slurm(case: Case, verdict: Verdict) -> str:
    number = printable(case.job.slurm_job) if case.job.slurm_job else None
    job = f"job {number}" if number else "its job"
    ask = f"sacct -j {number or 'JOB'} -o state%30"
    if reason := _slurm_reason(case):
        what, advice = _SLURM_WORDS[reason]
    elif case.job.slurm_message:
        reason, what, advice = "slurm.cancelled", "was cancelled", f"{ask} says by whom."
    else:
        reason, what, advice = "slurm.unstated", "or its step was ended", f"{ask} says why."
        verdict.missing = ["Slurm's reason, which it gives only on the job's first node."]
    verdict.reason, verdict.advice = reason, [advice]
    return f"was stopped by Slurm: {job} {what}"


def _slurm_reason(case: Case) -> str | None:
    message = case.job.slurm_message or ""
    stated = (reason for words, reason in SLURM_REASONS.items() if f"DUE TO {words}" in message)
    return next(stated, None)


def _with_its_container(case: Case, verdict: Verdict) -> str:
    assert case.trigger and case.trigger.sender
    sender = case.trigger.sender
    around = surroundings_of(case.job, case.member)
    cgroup = around.cgroup.path if around and around.cgroup else "/"
    lineage = [cgroup, os.path.dirname(cgroup), os.path.dirname(os.path.dirname(cgroup))]
    container = " in ".join(filter(None, map(container_of, lineage)))
    container = name_cgroup(cgroup, case.job.pod) if case.job.pod else container
    is_namespace_end = case.trigger.origin == "namespace_end"
    if case.job.pod and (case.job.pod_ending or not is_namespace_end):
        return stopped_pod(case.job.pod, case.job.pod_ending, verdict)
    if is_namespace_end:
        init = printable(sender.process.comm)
        verdict.basis = ["The kernel kills all of a pid namespace when its first process exits."]
        verdict.advice = [
            f"Either the container was stopped, or {init} finished while the job ran in the "
            "background. Have it exec the job, which then also gets the SIGTERM of a stop."
        ]
        return f"was killed when the init process of {container or 'its container'}, {init}, ended"
    container = container or f"its container ({printable(os.path.basename(cgroup) or '/')})"
    verdict.advice = [
        "kubectl describe pod and kubectl get events say why: an eviction, a failed probe or a "
        "deletion."
        if "kubepods" in cgroup
        else "The runtime's events say who asked for that (docker events, podman events)."
    ]
    return f"ended because {container} was stopped"
