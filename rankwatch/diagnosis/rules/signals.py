"""Deaths by a signal from a process, the terminal, systemd, Slurm or a container's end."""

import os
import re
from signal import SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGSEGV

from rankwatch.diagnosis.case import Case, Verdict, sender_key
from rankwatch.diagnosis.memory.patterns import surroundings_of
from rankwatch.diagnosis.raised import is_uncaught, known_errors_in
from rankwatch.diagnosis.rules.pods import stopped_pod
from rankwatch.model.messages import join, msg
from rankwatch.model.process import SECOND, Process, Signal, SignalSender
from rankwatch.model.report import Cause, Confidence
from rankwatch.model.text import container_of, duration, name_cgroup, printable, signal_name, size

_KILLS_BY_PATTERN = ("pkill", "killall")
_NO_KILL = msg("An OOM kill, or a deliberate kill.")

_RUNTIMES = re.compile(r"(runc|crun|conmon|podman|dockerd|crio|containerd|runsc|youki)\b")
# By the words in Slurm's message.
SLURM_REASONS = {
    "TIME LIMIT": "slurm.time_limit",
    "PREEMPTION": "slurm.preempted",
    "NODE FAILURE": "slurm.node_failure",
    "JOB REQUEUE": "slurm.requeued",
    "TASK FAILURE": "slurm.task_failure",
}
# Older nodes search for these predicates.
_SLURM_WORDS = {
    "slurm.time_limit": (
        msg("reached its time limit"),
        msg(
            "Ask for more time with --time, or save a checkpoint before the limit: "
            "--signal=B:USR1@300 warns five minutes ahead."
        ),
    ),
    "slurm.preempted": (
        msg("was preempted"),
        msg("Save checkpoints and submit with --requeue, or use a partition without preemption."),
    ),
    "slurm.node_failure": (
        msg("lost one of its nodes"),
        msg("Run sinfo -R to see which node failed, and why."),
    ),
    "slurm.requeued": (
        msg("was requeued"),
        msg("Make the job resume from a checkpoint: Slurm will start it again."),
    ),
    "slurm.task_failure": (
        msg("had a task fail"),
        msg("Ask all of the job's nodes with `rankwatch why --hosts`."),
    ),
}
_NOT_THE_JOB = msg("An OOM kill by the kernel, or an error in the process itself.")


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
        msg("{process} {predicate}", process=case.title, predicate=known.summary),
        basis=[msg("The process raised {error}.", error=printed.type)],
        reason=known.reason,
    )
    if case.trigger:
        verdict.summary = msg(
            "{process} was interrupted by its own code: it raised {error}.",
            process=case.title,
            error=printed.type,
        )
        verdict.ruled_out = [msg("Ctrl-C, or a signal from another process.")]
    return verdict


def explain_sent_signal(case: Case) -> Verdict | None:
    sent = case.trigger
    if not sent:
        return None
    if sent.origin == "kernel" and sent.number == SIGINT:
        return Verdict(
            "interrupted",
            "observed",
            msg("{process} was interrupted with Ctrl-C.", process=case.title),
            basis=[msg("The terminal sent SIGINT.")],
            ruled_out=[msg("An error in the process itself.")],
        )
    if sent.origin == "kernel" and sent.number == SIGHUP:
        return Verdict(
            "terminal_hangup",
            _confidence(case, sent),
            msg("{process} was stopped by SIGHUP when its terminal closed.", process=case.title),
            advice=[
                msg(
                    "Start the job in tmux or with setsid. nohup does not protect torchrun, which "
                    "installs its own SIGHUP handler."
                )
            ],
            basis=_basis(case, sent, msg("The kernel")),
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
    return msg(
        "The process was still running {duration} after {signal}, so SIGKILL followed.",
        duration=delay,
        signal=signal_name(first.number),
    )


def _killed_by_process(case: Case, sent: Signal, sender: SignalSender) -> Verdict:
    name, signal = case.name_sender(sender), signal_name(sent.number)
    was_handled = sent.handled and not case.exit_signal
    relative = case.job.members.get(sender.process.key)
    below_the_job = any(
        each.key in case.job.members and not each.is_shell for each in sender.ancestors
    )
    summary: str
    advice: str
    if case.sent_by_itself(sent) and sent.origin == "process":
        reason = "kill.self"
        summary = msg("{process} killed itself with {signal}.", process=case.title, signal=signal)
        advice = msg(
            "Search the job's code and libraries for os.kill, os.killpg or signal.raise_signal."
        )
    elif relative and relative.role == "launcher" and not sender.process.is_shell:
        reason = "kill.launcher"
        summary = _ended_by(case, msg("its own launcher, {sender}", sender=name), was_handled)
        advice = msg(
            "Read the launcher's log. No rank on this node had failed, but a launcher also stops "
            "its ranks when another node fails or joins, or when it fails itself."
        )
    else:
        # A shell may be the user's own, unless the job has started it.
        own = bool(below_the_job or (relative and not sender.process.is_shell))
        reason = "kill.own_job" if own else "kill.outside"
        by = (
            msg("{sender} through cgroup.kill", sender=name)
            if sent.origin == "cgroup_kill"
            else name
        )
        if own:  # older nodes search for these words at the summary's end
            by = msg("{sender}, a part of the job itself", sender=by)
        summary = _ended_by(case, by, was_handled)
        advice = _advice_about(case, sender, own)

    ruled_out: list[str] = [
        msg("An OOM kill by the kernel: a process sent the {signal}.", signal=signal)
    ]
    if sent.number in (SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT):
        ruled_out = [
            msg("A crash: a process sent this {signal}, and no fault caused it.", signal=signal)
        ]
    return Verdict(
        "killed_by_process",
        _confidence(case, sent),
        summary,
        advice=[advice],
        basis=_basis(case, sent, name),
        ruled_out=ruled_out,
        reason="kill.timeout" if sender.process.comm == "timeout" else reason,
    )


def _ended_by(case: Case, sender: str, was_handled: bool) -> str:
    if was_handled:
        return msg("{process} was stopped by {sender}.", process=case.title, sender=sender)
    return msg("{process} was killed by {sender}.", process=case.title, sender=sender)


def _advice_about(case: Case, sender: SignalSender, own: bool) -> str:
    process = sender.process
    program = printable(process.comm) or msg("the sender")
    if process.program == "timeout":
        return msg("Give the timeout command a longer duration: the job reached its time limit.")
    if own:
        return msg(
            "Find the code in the job that sends the signal: pid {pid} ran as {program}.",
            pid=process.key.pid,
            program=program,
        )
    if process.uid != case.job.uid:
        user = printable(case.job.user_name(process.uid))
        return msg(
            "Ask {user} why {program} sent the signal. An administrator can see its command and "
            "parent processes with: sudo rankwatch why {pid}",
            user=user,
            program=program,
            pid=case.key.pid,
        )
    if process.comm in _KILLS_BY_PATTERN:
        return msg(
            "If {program} was meant for another job, use a narrower pattern: it kills every "
            "process that matches.",
            program=program,
        )
    return msg(
        "Find out who or what ran {program}, and why. The process did not fail by itself.",
        program=program,
    )


def _parent_death(case: Case, sent: Signal, sender: SignalSender) -> Verdict:
    return Verdict(
        "parent_death",
        _confidence(case, sent),
        msg(
            "{process} got {signal} because the thread that started it, in {parent}, ended.",
            process=case.title,
            signal=signal_name(sent.number),
            parent=case.name_sender(sender),
        ),
        advice=[
            msg(
                "Start the process from a thread that runs as long as the process does. A "
                "parent-death signal is sent when the starting thread ends, even if the parent "
                "process still runs."
            )
        ],
        basis=_basis(case, sent, msg("The kernel")),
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
    basis: list[str] = [
        msg("{sender} sent {signal}.", sender=sender, signal=signal_name(sent.number))
    ]
    end = case.member.exit
    if later := escalation(case):
        basis.append(later)
    elif sent.handled and end and end.time:
        delay = duration((end.time - sent.time) / SECOND)
        basis.append(
            msg(
                "The process handled the signal, and {duration} later {ended}.",
                duration=delay,
                ended=case.how_it_ended,
            )
        )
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
        verdict.basis = [
            msg("{sender} sent {signal}.", sender=sender, signal=signal_name(case.trigger.number))
        ]
        verdict.basis += filter(None, [escalation(case)])
    # Each of these adds its advice to the verdict, and returns what happened to the process.
    if cause == "scheduler":
        what = _by_slurm(case, verdict)
    else:
        what = (_by_systemd if cause == "service_stop" else _with_its_container)(case, verdict)
    if origin and not stopped_by(origin):
        what = msg("{predicate} after {other} failed", predicate=what, other=origin.short_name)
        verdict.advice = []
    if origin and cause == "scheduler" and not _slurm_reason(case):
        verdict.cause, verdict.reason = "launcher_teardown", None
        what = msg("was stopped by Slurm after {other} failed", other=origin.short_name)
    verdict.summary = msg("{process} {predicate}.", process=case.title, predicate=what)
    return verdict


def explain_restart(case: Case) -> Verdict | None:
    job, member = case.job, case.member
    if job.next_boot is None or not member.exit or member.exit.time is not None:
        return None
    basis: list[str] = []
    if job.saved_at:
        seconds = (job.next_boot - job.saved_at) / SECOND
        basis.append(
            msg(
                "The process was last seen running {duration} before the node rebooted.",
                duration=duration(seconds),
            )
            if seconds >= 1  # the clock is set anew at a boot
            else msg("The process was last seen running just before the node rebooted.")
        )
        if member.memory:
            basis = [
                join([*basis, msg("It was using {size} of memory.", size=size(member.memory.rss))])
            ]
    return Verdict(
        "node_restart",
        "inferred",
        msg("{process} ended when its node went down. The node has rebooted.", process=case.title),
        advice=[
            msg(
                "Read the end of the previous boot's log: journalctl -b -1 -e. If it stops "
                "suddenly, check for a power failure, a kernel panic, or a preempted cloud "
                "machine."
            )
        ],
        basis=basis,
        ruled_out=[msg("A kill or a crash before the process was last seen.")],
        missing=[msg("The job's last minutes: rankwatch saves a running job every two minutes.")],
    )


def _by_systemd(case: Case, verdict: Verdict) -> str:
    around = surroundings_of(case.job, case.member)
    unit = printable(around.unit) if around and around.unit else None
    if unit and unit.startswith("session-"):
        verdict.advice = [
            msg(
                "Start the job outside the login session: run loginctl enable-linger once, then "
                "systemd-run --user --scope COMMAND."
            )
        ]
        return msg("ended with the login session that started it, {unit}", unit=unit)
    sender = case.trigger and case.trigger.sender
    option = "--user-unit" if sender and sender.process.key.pid > 1 else "-u"
    verdict.advice = [
        msg(
            "Look for the reason in journalctl {option} {unit}: a stop or restart, a time limit, "
            "a shutdown, or an OOM kill of another process in the unit.",
            option=option,
            unit=unit or "UNIT",
        )
    ]
    return msg("ended because systemd stopped {unit}", unit=unit or msg("its unit"))


def _by_slurm(case: Case, verdict: Verdict) -> str:
    number = printable(case.job.slurm_job) if case.job.slurm_job else None
    job = msg("job {id}", id=number) if number else msg("its job")
    ask = f"sacct -j {number or 'JOB'} -o state%30"
    if reason := _slurm_reason(case):
        what, advice = _SLURM_WORDS[reason]
    elif case.job.slurm_message:
        reason, what = "slurm.cancelled", msg("was cancelled")
        advice = msg("Run {command} to see who cancelled the job.", command=ask)
    else:
        reason, job, what = "slurm.unstated", msg("{job} or its step", job=job), msg("was ended")
        advice = msg("Run {command} to see the reason.", command=ask)
        verdict.missing = [msg("Slurm's reason, which it gives only on the job's first node.")]
    verdict.reason, verdict.advice = reason, [advice]
    return msg("was stopped by Slurm: {job} {event}", job=job, event=what)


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
    container = ""
    for outer in filter(None, map(container_of, lineage)):
        container = (
            msg("{container} in {pod}", container=container, pod=outer) if container else outer
        )
    container = name_cgroup(cgroup, case.job.pod) if case.job.pod else container
    is_namespace_end = case.trigger.origin == "namespace_end"
    if case.job.pod and (case.job.pod_ending or not is_namespace_end):
        return stopped_pod(case.job.pod, case.job.pod_ending, verdict)
    if is_namespace_end:
        init = printable(sender.process.comm)
        verdict.basis = [
            msg("The kernel kills every process in a pid namespace when the first one exits.")
        ]
        verdict.advice = [
            msg(
                "Make {init} exec the job, so that the job also gets SIGTERM when the container "
                "stops. Either the container was stopped, or {init} finished while the job ran in "
                "the background.",
                init=init,
            )
        ]
        return msg(
            "was killed when the init process of {container}, {init}, ended",
            container=container or msg("its container"),
            init=init,
        )
    container = container or msg(
        "{name} ({details})",
        name=msg("its container"),
        details=printable(os.path.basename(cgroup) or "/"),
    )
    verdict.advice = [
        msg(
            "Look for the reason in kubectl describe pod and kubectl get events: an eviction, a "
            "failed probe or a deletion."
        )
        if "kubepods" in cgroup
        else msg("Check docker events or podman events to see who stopped the container.")
    ]
    return msg("ended because {container} was stopped", container=container)
