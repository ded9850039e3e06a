"""Ends that nothing more specific explains."""

from signal import (
    SIGABRT,
    SIGBUS,
    SIGFPE,
    SIGILL,
    SIGKILL,
    SIGPIPE,
    SIGSEGV,
    SIGUSR1,
    SIGUSR2,
    SIGXCPU,
    SIGXFSZ,
)

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.known_errors import classify
from rankwatch.diagnosis.rules.limits import shared_memory_full
from rankwatch.diagnosis.symptoms import LONG_SHUTDOWN, SHUTDOWN_SIGNALS
from rankwatch.model.causes import Cause
from rankwatch.model.messages import msg, plural
from rankwatch.model.process import SECOND
from rankwatch.model.text import duration, sentence, signal_name

READ_ITS_OUTPUT = msg("Look for an error message in the process's last output, or in its own log.")
NO_KILL_IN_CGROUP = msg("An OOM kill by the kernel: the cgroup's count of OOM kills did not rise.")
_CRASH = msg(
    "Use `rankwatch run --hook` to see the Python line. This signal usually means a crash in "
    "native code."
)
# What a signal most likely means if no sender is known, for a watched job as for a log.
SIGNAL_CAUSES: dict[int, Cause] = {
    SIGSEGV: "segfault",
    SIGILL: "illegal_instruction",
    SIGFPE: "arithmetic_fault",
    SIGBUS: "bus_error",
    SIGABRT: "abort",
    SIGXCPU: "cpu_limit",
}
_USUAL_REASON: dict[int, str] = {
    SIGSEGV: _CRASH,
    SIGILL: _CRASH,
    SIGFPE: _CRASH,
    SIGABRT: msg(
        "Read the process's last output. SIGABRT usually means that native code called abort()."
    ),
    SIGBUS: msg(
        "Check df /dev/shm. SIGBUS usually means a full /dev/shm, or a truncated mapped file."
    ),
    SIGPIPE: msg(
        "Check the program that reads the process's output. SIGPIPE usually means a write to a "
        "closed pipe or socket (broken pipe)."
    ),
    SIGXCPU: msg("Check the CPU time limit (ulimit -t)."),
    SIGXFSZ: msg("Check the file size limit (ulimit -f)."),
}


def explain_plain_end(case: Case) -> Verdict:
    if case.member.alive:
        return Verdict("running", "observed", msg("{process} is running.", process=case.title))
    if case.status_unknown:
        return _unseen_exit(case)
    if case.exit_signal:
        return _unexplained_signal(case, case.exit_signal)
    summary = msg(
        "{process} exited with status {code}.", process=case.title, code=case.exit_code or 0
    )
    if not case.exit_code:
        return Verdict("completed", "observed", summary)
    verdict = Verdict(
        "exit_status",
        "observed",
        summary,
        advice=[READ_ITS_OUTPUT],
        basis=_hang_up(case),
        ruled_out=[msg("An OOM kill or other kill: the process exited by itself.")],
    )
    if case.member.output and case.member.output.is_shared:
        verdict.basis.append(msg("The process's output is mixed with the output of other ranks."))
    elif case.member.output and case.member.output.lines:
        # argparse, the shell and Python's start-up print one line and no traceback.
        known = classify(case.member.output.lines[-1])
        if known and known.advice and known.cause == "python_exception":
            verdict.advice = [known.advice]
    if not case.member.output and case.job.node.sees_signals:
        verdict.missing = [msg("Why the process exited: nothing was seen on its stdout or stderr.")]
    if handled := _last_handled_request(case):
        verdict.basis.append(handled)
        verdict.advice = [
            msg(
                "Read the process's last output. If it exited because of the signal, the signal's "
                "sender is the cause."
            )
        ]
        verdict.ruled_out = [msg("An OOM kill: the process exited by itself.")]
    if peer := case.left_by:
        verdict.confidence = "inferred"
        verdict.basis.append(
            msg(
                "{other} had just closed its connection to the process.",
                other=sentence(peer.short_name),
            )
        )
        verdict.advice = [
            msg(
                "Read the process's last output. If it reports a closed connection, {other} "
                "exited too early: check that all ranks run the same number of steps.",
                other=peer.short_name,
            )
        ]
    if case.member.process.is_wrapper and case.exit_code > 128:
        verdict.advice = [
            msg(
                "Find the command in the script that died of signal {number}: by convention, exit "
                "status {code} means that signal.",
                number=case.exit_code - 128,
                code=case.exit_code,
            )
        ]
        verdict.ruled_out = []
    return verdict


def explain_overtaken_shutdown(case: Case) -> Verdict:
    """It began to shut down first, and was stopped before it could say with which status."""
    advice = msg(
        "Read the output of {process} first: an exception there is the likely cause.",
        process=case.short_name,
    )
    if case.job.node.sees_signals and not (case.member.output and case.member.output.traceback):
        advice = msg(
            "Check that all ranks run the same number of steps, and read the last output of "
            "{process}. It had printed no exception, so it may have finished early.",
            process=case.short_name,
        )
    return Verdict(
        "unknown",
        "unknown",
        msg(
            "{process} began to exit first, and the launcher stopped it before it had finished "
            "exiting.",
            process=case.title,
        ),
        advice=[advice],
        basis=_hang_up(case),
        ruled_out=[msg("An OOM kill or other kill: no signal came before the launcher's.")],
        missing=[msg("The process's own exit status, which the launcher's signal replaced.")],
    )


def _hang_up(case: Case) -> list[str]:
    if not case.hung_up_on:
        return []
    peer = case.hung_up_on.short_name
    return [msg("The process closed its connection to {other} before {other} failed.", other=peer)]


def _last_handled_request(case: Case) -> str | None:
    end = case.member.exit.time if case.member.exit else None
    for sent in reversed(case.member.signals):
        asks_to_stop = sent.number in (*SHUTDOWN_SIGNALS, SIGUSR1, SIGUSR2)
        if (
            asks_to_stop
            and end
            and 0 <= end - sent.time <= LONG_SHUTDOWN
            and not case.sent_by_itself(sent)
        ):
            values = {
                "signal": signal_name(sent.number),
                "duration": duration((end - sent.time) / SECOND),
            }
            if not sent.sender:
                return msg("The process had handled {signal} {duration} earlier.", **values)
            return msg(
                "The process had handled {signal} from {sender} {duration} earlier.",
                sender=case.name_sender(sent.sender),
                **values,
            )
    return None


def _unseen_exit(case: Case) -> Verdict:
    if case.job.events_lost_at:
        missing = msg("The exit status: events came faster than rankwatch could read them.")
    elif case.member.exit and case.member.exit.time is None:
        missing = msg("The exit status: rankwatch was not running when the process ended.")
    elif case.job.node.sees_signals:
        missing = msg("The exit status: the process ended before the probes began to watch it.")
    else:
        missing = msg(
            "The exit status: the parent process collected it first (see `rankwatch doctor`)."
        )
    return Verdict(
        "unknown",
        "unknown",
        msg("{process} has ended, but its exit status is unknown.", process=case.title),
        advice=[msg("Look for the exit status in the launcher's output.")],
        missing=[missing],
    )


def _unexplained_signal(case: Case, number: int) -> Verdict:
    signal, node = signal_name(number), case.job.node
    summary = msg("{process} died of {signal}.", process=case.title, signal=signal)
    verdict = Verdict("unknown", "unknown", summary)
    if reason := _USUAL_REASON.get(number):
        if reason is _CRASH and case.member.stacks:
            reason = msg(
                "Check the native function that the last Python line calls, and its arguments."
            )
        verdict.advice.append(reason)
    if case.fatal and case.fatal.origin == "kernel":
        verdict.summary = msg(
            "{process} died of {signal} from the kernel.", process=case.title, signal=signal
        )
        verdict.ruled_out.append(msg("A signal from another process."))
        verdict.missing.append(msg("Why the kernel sent the signal."))
        if number == SIGKILL:
            verdict.ruled_out.append(
                msg("An OOM kill: the OOM killer did not choose this process.")
            )
            verdict.advice.append(
                msg(
                    "Look for a memory error or a driver error at that time in the kernel log "
                    "(dmesg)."
                )
            )
    elif node.sees_signals:
        verdict.missing.append(msg("The signal's sender: the probes recorded none."))
    else:
        verdict.missing.append(unseen_sender(node.tier or "procfs", node.tier_reason))
        if case.member.exit and case.member.exit.is_hearsay:
            verdict.basis.append(msg("The launcher reported this signal."))
        if number == SIGKILL:
            _weigh_oom_counter(case, verdict)
        verdict.advice.append(
            msg("Run `rankwatch doctor`: it shows what is needed to see the sender next time.")
        )
    return verdict if case.fatal else _infer_from_signal(case, number, verdict)


def unseen_sender(tier: str | None, why: str | None = None) -> str:
    if not why:
        return msg(
            "Who sent the signal: the {tier} tier cannot see senders, only eBPF can.", tier=tier
        )
    return msg(
        "Who sent the signal: the {tier} tier cannot see senders, only eBPF can ({reason}).",
        tier=tier,
        reason=why,
    )


def _infer_from_signal(case: Case, number: int, verdict: Verdict) -> Verdict:
    if number not in SIGNAL_CAUSES:
        return verdict
    verdict.basis.append(
        msg("{signal} is rarely sent by another process.", signal=signal_name(number))
    )
    if number == SIGBUS and case.job.shared_memory_was_full:
        basis = [msg("The process died of SIGBUS, and /dev/shm was full."), *verdict.basis]
        full = shared_memory_full(case, None)
        return full.replace(confidence="inferred", basis=basis, missing=verdict.missing)
    return verdict.replace(cause=SIGNAL_CAUSES[number], confidence="inferred")


def _weigh_oom_counter(case: Case, verdict: Verdict) -> None:
    end = case.member.exit
    kills = end.node_oom_kills if end else None
    if end and 0 in (kills, end.cgroup_oom_kills):
        verdict.summary = msg(
            "{process} died of SIGKILL, but not from the kernel's OOM killer.", process=case.title
        )
        verdict.ruled_out.append(
            msg("An OOM kill by the kernel: the node's count of OOM kills did not rise.")
            if kills == 0
            else NO_KILL_IN_CGROUP
        )
        verdict.advice.append(
            msg(
                "Check the usual senders: a user, a scheduler, a container runtime, or a memory "
                "watchdog such as earlyoom. Also check for a hard CPU time limit (ulimit -Ht)."
            )
        )
    elif end and end.cgroup_oom_kills:
        verdict.basis.append(
            plural(
                end.cgroup_oom_kills,
                "The cgroup had {count} OOM kill while the process ran, but no evidence links it "
                "to this process.",
                "The cgroup had {count} OOM kills while the process ran, but no evidence links "
                "them to this process.",
            )
        )
    elif kills:
        verdict.basis.append(
            msg("The node's count of OOM kills rose by {count} while the process ran.", count=kills)
        )
        verdict.advice.append(
            msg(
                "Look for 'Killed process' in dmesg, and compare the process's memory with its "
                "limit: this may have been an out-of-memory (OOM) kill."
            )
        )
