"""Takes back a root cause that only looks like one for want of evidence."""

from signal import SIGHUP, SIGINT, SIGTERM

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.raised import is_lost_connection
from rankwatch.diagnosis.unprobed.order import signal_behind_status, signal_told_by
from rankwatch.model.text import headline, printable, rank_list, sentence, short_place, signal_name

_DOCTOR = "`rankwatch doctor` says what it takes to see that next time."
_NO_SIGKILL = "A SIGKILL or an OOM kill: it exited by itself."
_USUAL_SENDER: dict[int, str] = {
    SIGHUP: "That most often comes from a terminal that closed. Start it in tmux or with setsid; "
    "nohup does not protect torchrun.",
    SIGINT: "That is most often Ctrl-C.",
    SIGTERM: "Something ended it on purpose: a user, a scheduler or a memory watchdog.",
}


def doubt_root(root: Case, cases: list[Case]) -> None:
    assert root.verdict
    peers = [
        each
        for each in cases
        if each is not root and each.member.role == "rank" and each.attempt == root.attempt
    ]
    cause = root.verdict.cause
    if cause == "python_exception" and (number := signal_told_by(root)):
        root.verdict, root.raised = _signalled(root, number), None
    elif cause == "exit_status" and (number := signal_behind_status(root)):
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
        seats = (each.member.seat for each in (root, *peers))
        ranks = sentence(rank_list([each.values.rank for each in seats if each]))
        verdict.summary = (
            f"{ranks} died of {signal_name(number)}, as when the whole job or its launcher is "
            f"stopped. The first to go was {root.short_name} (pid {root.key.pid})."
        )


def _doubt_exit(root: Case, verdict: Verdict, peers: list[Case]) -> None:
    job, unread = root.job, not root.member.output
    if verdict.ruled_out and not root.member.signals:
        verdict.ruled_out = [_NO_SIGKILL]
        verdict.advice = ["Its last output, or its own log, should say why it gave up."]
        verdict.missing.append("Whether a signal asked it to stop: only eBPF sees that.")
    if unread:
        verdict.missing.append(
            "Its output, which is read here only from a file or under `rankwatch run`."
        )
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


def _signalled(root: Case, number: int) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        f"{root.title} got {signal_name(number)}, and stopped its ranks.",
        advice=[_USUAL_SENDER.get(number, "Something ended the job on purpose."), _DOCTOR],
        basis=["It says so in its output."],
        ruled_out=["A failure of a rank, or an OOM kill by the kernel."],
        missing=[f"Who sent it: the {root.job.node.tier} tier cannot see senders."],
    )
