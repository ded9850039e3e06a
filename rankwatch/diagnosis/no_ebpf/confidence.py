"""Weakens a root cause that lacks evidence, and explains a job whose watcher was killed with it."""

from signal import SIGHUP, SIGINT, SIGTERM

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.memory.kills import explain_shortage_of_memory
from rankwatch.diagnosis.memory.oom_limit import Shortage
from rankwatch.diagnosis.no_ebpf.order import signal_behind_status, signal_told_by
from rankwatch.diagnosis.no_ebpf.survival import made_steps_after, was_survived
from rankwatch.diagnosis.raised import got_no_answer, is_lost_connection
from rankwatch.diagnosis.symptoms import PROMPTLY, SHUTDOWN_SIGNALS
from rankwatch.model.memory import CgroupReading
from rankwatch.model.process import SECOND
from rankwatch.model.text import (
    duration,
    headline,
    name_cgroup,
    printable,
    rank_list,
    sentence,
    short_place,
    signal_name,
    size,
)

_DOCTOR = "`rankwatch doctor` says what it takes to see that next time."
_NO_SIGKILL = "A SIGKILL or an OOM kill: it exited by itself."
_USUAL_SENDER: dict[int, str] = {
    SIGHUP: "That most often comes from a terminal that closed. Start it in tmux or with setsid; "
    "nohup does not protect torchrun.",
    SIGINT: "That is most often Ctrl-C.",
    SIGTERM: "Something ended it on purpose: a user, a scheduler or a memory watchdog.",
}

# With its limit near, a job is saved twice a second; a full cgroup slows that down.
_SECONDS_UNSEEN = 3
_RECENT_SAMPLES = 10
_NO_ROOM = 0.005
_NEAR = 0.85
_ASK_THE_PLATFORM = (
    "Ask what ran it: `docker inspect` and `kubectl describe pod` say OOMKilled after an OOM "
    "kill, and `sacct` gives Slurm's reason."
)


def doubt_root(root: Case, cases: list[Case]) -> None:
    assert root.verdict
    peers = [
        each
        for each in cases
        if each is not root and each.member.role == "rank" and each.attempt == root.attempt
    ]
    cause = root.verdict.cause
    if cause == "exit_status" and (number := signal_behind_status(root)):
        root.verdict = _probably_signalled(root, number)
    elif (earlier := root.overtaken_by) and not earlier.raised and root.exit_code:
        root.verdict, root.raised = _either(root, earlier), None
    elif cause == "python_exception" and peers and root.raised and is_lost_connection(root.raised):
        if any(each.failed for each in peers):
            root.verdict = _first_to_notice(root, "lost a connection")
    elif cause == "exit_status" and root.member.role == "rank":
        _doubt_exit(root, root.verdict, peers)
    elif cause == "unknown" and root.exit_signal in _USUAL_SENDER and root.member.role == "rank":
        _doubt_signal(root, root.verdict, peers)
    if root.overtaken_by and root.verdict.confidence == "observed" and not root.is_oom_victim:
        root.verdict.confidence = "inferred"
        root.verdict.basis.append(
            f"{sentence(root.overtaken_by.short_name)} failed sooner, but as if it had lost a peer."
        )
    _show_survived_signal(root, root.verdict)


def _show_survived_signal(root: Case, verdict: Verdict) -> None:
    """With no step since, the failure can also have been part of a slow shutdown."""
    job, end = root.job, root.time or 0
    for sent in (each for member in job.members.values() for each in reversed(member.signals)):
        is_near = sent.number in SHUTDOWN_SIGNALS and 0 <= end - sent.time <= PROMPTLY
        if is_near and was_survived(job, sent) and not made_steps_after(job, sent):
            delay = duration((end - sent.time) / SECOND)
            verdict.basis.append(f"The job had outlived a {signal_name(sent.number)} by {delay}.")
            if verdict.confidence == "observed":
                verdict.confidence = "inferred"
            return


def _either(root: Case, earlier: Case) -> Verdict:
    raised = root.raised
    what = f"raised {headline(raised.type, raised.message)}" if raised else f"{root.how_it_ended}."
    return Verdict(
        "unknown",
        "unknown",
        f"{earlier.title} {earlier.how_it_ended}, and at the same moment {root.short_name} {what}",
        advice=[f"Either can have brought down the other: read the output of both. {_DOCTOR}"],
        ruled_out=[_NO_SIGKILL],
        missing=["Which came first: only eBPF sees that."],
    )


def _probably_signalled(root: Case, number: int) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        f"{root.title} {root.how_it_ended}, which by convention means {signal_name(number)}.",
        advice=[_USUAL_SENDER[number], _DOCTOR],
        ruled_out=[] if root.member.process.is_wrapper else [_NO_SIGKILL],
        missing=[f"Who sent it: the {root.job.node.tier} tier cannot see senders."],
    )


def _doubt_signal(root: Case, verdict: Verdict, peers: list[Case]) -> None:
    number = root.exit_signal or 0
    verdict.advice.insert(0, _USUAL_SENDER[number])
    if peers and all(each.exit_signal == number for each in peers):
        slots = (each.member.seat for each in (root, *peers))
        ranks = sentence(rank_list([each.values.rank for each in slots if each]))
        verdict.summary = (
            f"{ranks} died of {signal_name(number)}, as when the whole job or its launcher is "
            f"stopped. The first to go was {root.short_name} (pid {root.key.pid})."
        )


def _doubt_exit(root: Case, verdict: Verdict, peers: list[Case]) -> None:
    job, unread = root.job, not root.member.output
    if job.node.tier is None:  # `run` has only its command's status
        verdict.ruled_out = []
        verdict.missing = ["Whether a process that it started failed or was killed first."]
        verdict.advice = ["Save its output, and ask `rankwatch why --log FILE`."]
        return
    if verdict.ruled_out and not root.member.signals:
        verdict.ruled_out = [_NO_SIGKILL]
        verdict.advice = ["Its last output, or its own log, should say why it gave up."]
        verdict.missing.append("Whether a signal asked it to stop: only eBPF sees that.")
    if unread:
        verdict.missing.append(
            "Its output, which is read here only from a file or under `rankwatch run`."
        )
    if peers:  # its reason may be among lines that could not be told from theirs
        verdict.confidence = "inferred"
    if root.exit_code != 1 or not peers:
        return
    stray = [each for each in job.stray_tracebacks if not is_lost_connection(each)]
    if stray:
        raised = stray[0]
        where = [printable(short_place(each.file, each.line)) for each in raised.frames[:1]]
        root.verdict = Verdict(
            "unknown",
            "unknown",
            f"One of the ranks raised {headline(raised.type, raised.message)}",
            advice=[f"Fix the exception{' at '.join(['', *where])}. The output has the traceback."],
            basis=[f"{root.title} was the first to exit, but may only have lost its peer."],
            ruled_out=verdict.ruled_out,
            missing=["Which rank printed it: they share one stream, and it has no label."],
        )
    elif not (unread or got_no_answer(root)) and all(each.exit_code != 1 for each in peers):
        verdict.basis.append("It was the first to exit, and no rank told of a lost connection.")
    elif any(each.failed and not each.raised for each in peers):
        root.verdict = _first_to_notice(root, "exited with status 1")
        root.verdict.missing += verdict.missing


def _first_to_notice(root: Case, what: str) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        f"{root.title} {what} first, but may only have lost a peer that was already leaving.",
        advice=[f"Read every rank's output. {_DOCTOR}"],
        ruled_out=["A kill or an OOM kill of this rank: it left by itself."],
        missing=["Which rank closed its connections first: only eBPF sees that."],
    )


def explain_signal_told(root: Case) -> Verdict | None:
    """Explain a launcher whose exception says that it got a signal."""
    if root.job.node.sees_signals or not (number := signal_told_by(root)):
        return None
    root.raised = None
    return Verdict(
        "unknown",
        "unknown",
        f"{root.title} got {signal_name(number)}, and stopped its ranks.",
        advice=[_USUAL_SENDER.get(number, "Something ended the job on purpose."), _DOCTOR],
        basis=["It says so in its output."],
        ruled_out=["A failure of a rank, or an OOM kill by the kernel."],
        missing=[f"Who sent it: the {root.job.node.tier} tier cannot see senders."],
    )


def explain_vanishing(case: Case, cases: list[Case]) -> Verdict | None:
    """The largest rank stands for all, unless one had been seen to fail."""
    if not case.job.watcher_killed or not _has_vanished(case):
        return None
    gone = [each for each in cases if _has_vanished(each)]
    seen = (each for each in cases if not _has_vanished(each))
    if any(each.failed for each in seen if each.attempt == case.job.attempt):
        return None
    lead = max(gone, key=lambda each: (each.member.role == "rank", each.last_rss))
    if lead.member.role != "rank":
        return None
    timeline.put_at(lead, lead.member.memory.time if lead.member.memory else None)
    verdict = _of_the_lead(lead)
    if case is lead:
        return verdict
    case.follows = lead
    return Verdict(verdict.cause, verdict.confidence, f"{case.title} went with {lead.short_name}.")


def _of_the_lead(case: Case) -> Verdict:
    around, loss = case.member.surroundings, case.job.watcher_killed
    limit = around.tightest if around else None
    kills = loss.oom_kills if loss else None
    verdict = Verdict(
        "unknown",
        "unknown",
        f"{case.title} is gone, and rankwatch was killed before it could see how.",
        advice=[_ASK_THE_PLATFORM],
        basis=["This is the last that was saved of it. It may have run on after that."],
        missing=["Its exit status."],
    )
    if kills == 0:
        verdict.ruled_out = ["An OOM kill by the kernel: its cgroup's count of them did not rise."]
    if not around or not limit or not limit.limit or kills == 0:
        return verdict
    held = f"{name_cgroup(limit.path)} held {size(limit.held)} of {size(limit.limit)}"
    is_near = limit.held >= _NEAR * limit.limit
    if (kills and is_near) or (around.dies_together and _was_about_to_fill(case, limit)):
        proof = (
            "; its count of OOM kills has risen"
            if kills
            else " and was growing, and memory.oom.group is set on it"
        )
        basis = f"When last seen, {held}{proof}."
        shortage = Shortage("cgroup", False, basis, limit.limit, limit.path, limit.usage)
        verdict = explain_shortage_of_memory(
            case, shortage, f"{case.title} was killed, and rankwatch with it"
        )
        verdict.missing = ["The kill itself, and which process the kernel chose first."]
    elif kills:
        verdict.basis.append(f"By then {held}, and it has had an OOM kill since.")
    elif is_near:
        verdict.basis.append(f"By then {held}, so an OOM kill is a likely reason.")
    return verdict


def _was_about_to_fill(case: Case, limit: CgroupReading) -> bool:
    """A start-up is as steep, and levels off. So the growth has to have earned a warning."""
    history = case.job.cgroup_histories.get(limit.path, [])[-_RECENT_SAMPLES:]
    if len(history) < 2 or not limit.limit or not case.job.warnings:
        return False
    first, last = history[0], history[-1]
    rate = (last.held - first.held) / max(last.time - first.time, 1) * SECOND
    return (
        limit.held >= _NEAR * limit.limit
        and rate > 0
        and (limit.room <= max(rate * _SECONDS_UNSEEN, _NO_ROOM * limit.limit))
    )


def _has_vanished(case: Case) -> bool:
    return bool(case.member.exit and case.member.exit.time is None)
