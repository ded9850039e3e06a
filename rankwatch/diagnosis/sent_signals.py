"""Deaths by a signal that a process or the terminal sent."""

from signal import SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGSEGV

from rankwatch.diagnosis.case import Case, Verdict, sender_key
from rankwatch.model.process import SECOND, Signal, SignalSender
from rankwatch.model.report import Confidence
from rankwatch.model.text import duration, printable, signal_name

_KILLS_BY_PATTERN = ("pkill", "killall")
_NO_KILL = "An OOM kill, or a kill that someone meant."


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
    from_the_job = relative or any(
        each.key in case.job.members and not each.is_shell for each in sender.ancestors
    )
    if case.sent_by_itself(sent) and sent.origin == "process":
        summary = f"{case.title} killed itself with {signal}."
        advice = "Look in its code and libraries for os.kill, os.killpg or signal.raise_signal."
    elif relative and relative.role == "launcher" and not sender.process.is_shell:
        summary = f"{case.title} was {verb} by its own launcher, {name}."
        advice = (
            "No rank on this node had failed. Read the launcher's log: it also stops its ranks "
            "when another node fails or joins, or when it fails itself."
        )
    else:
        how = " through cgroup.kill" if sent.origin == "cgroup_kill" else ""
        where = ", a part of the job itself" if from_the_job and not sender.process.is_shell else ""
        summary = f"{case.title} was {verb} by {name}{how}{where}."
        advice = _advice_about(case, sender, own=bool(where))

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
