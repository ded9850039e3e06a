"""Weakens a root cause that lacks evidence, and explains a job whose watcher was killed with it."""

from signal import SIGHUP, SIGINT, SIGTERM

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.memory.kills import explain_shortage_of_memory
from rankwatch.diagnosis.memory.oom_limit import Shortage
from rankwatch.diagnosis.no_ebpf.order import signal_behind_status, signal_told_by
from rankwatch.diagnosis.no_ebpf.survival import made_steps_after, was_survived
from rankwatch.diagnosis.raised import got_no_answer, is_lost_connection
from rankwatch.diagnosis.rules.exits import NO_KILL_IN_CGROUP, READ_ITS_OUTPUT, unseen_sender
from rankwatch.diagnosis.symptoms import PROMPTLY, SHUTDOWN_SIGNALS
from rankwatch.model.memory import CgroupReading
from rankwatch.model.messages import join, msg
from rankwatch.model.process import SECOND
from rankwatch.model.text import (
    duration,
    headline,
    name_cgroup,
    name_pid,
    printable,
    rank_list,
    sentence,
    short_place,
    signal_name,
    size,
)

_DOCTOR = msg("Run `rankwatch doctor`: it shows what is needed to see more next time.")
_NO_SIGKILL = msg("A SIGKILL or an OOM kill: the process exited by itself.")
_FIND_THE_SENDER = msg(
    "Check whether a user, a scheduler or a memory watchdog stopped the job on purpose."
)
_USUAL_SENDER: dict[int, str] = {
    SIGHUP: msg(
        "Start the job in tmux or with setsid: SIGHUP usually means that the terminal closed. "
        "nohup does not protect torchrun."
    ),
    SIGINT: msg("Check whether someone pressed Ctrl-C, the usual source of SIGINT."),
    SIGTERM: _FIND_THE_SENDER,
}

# With its limit near, a job is saved twice a second; a full cgroup slows that down.
_SECONDS_UNSEEN = 3
_RECENT_SAMPLES = 10
_NO_ROOM = 0.005
_NEAR = 0.85
_ASK_THE_PLATFORM = msg(
    "Look for OOMKilled in `docker inspect` or `kubectl describe pod`, or for Slurm's reason in "
    "`sacct`."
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
            root.verdict = _first_to_notice(root, msg("lost a connection"))
    elif cause == "exit_status" and root.member.role == "rank":
        _doubt_exit(root, root.verdict, peers)
    elif cause == "unknown" and root.exit_signal in _USUAL_SENDER and root.member.role == "rank":
        _doubt_signal(root, root.verdict, peers)
    if root.overtaken_by and root.verdict.confidence == "observed" and not root.is_oom_victim:
        root.verdict.confidence = "inferred"
        root.verdict.basis.append(
            msg(
                "{other} failed earlier, but apparently because it lost the connection to another "
                "rank.",
                other=sentence(root.overtaken_by.short_name),
            )
        )
    _show_survived_signal(root, root.verdict)


def _show_survived_signal(root: Case, verdict: Verdict) -> None:
    """With no step since, the failure can also have been part of a slow shutdown."""
    job, end = root.job, root.time or 0
    for sent in (each for member in job.members.values() for each in reversed(member.signals)):
        is_near = sent.number in SHUTDOWN_SIGNALS and 0 <= end - sent.time <= PROMPTLY
        if is_near and was_survived(job, sent) and not made_steps_after(job, sent):
            delay = duration((end - sent.time) / SECOND)
            verdict.basis.append(
                msg(
                    "The job got {signal} {duration} earlier, and kept running.",
                    signal=signal_name(sent.number),
                    duration=delay,
                )
            )
            if verdict.confidence == "observed":
                verdict.confidence = "inferred"
            return


def _either(root: Case, earlier: Case) -> Verdict:
    raised = root.raised
    if raised:
        what = msg("raised {error}", error=headline(raised.type, raised.message))
        other = msg("{process} {predicate}", process=root.short_name, predicate=what)
    else:
        other = msg("{process} {predicate}.", process=root.short_name, predicate=root.how_it_ended)
    return Verdict(
        "unknown",
        "unknown",
        msg(
            "{process} {ended}, and at the same moment {other_failure}",
            process=earlier.title,
            ended=earlier.how_it_ended,
            other_failure=other,
        ),
        advice=[
            join(
                [
                    msg(
                        "Read the output of both processes: either one can have made the other "
                        "fail."
                    ),
                    _DOCTOR,
                ]
            )
        ],
        ruled_out=[_NO_SIGKILL],
        missing=[msg("Which process failed first: only eBPF sees that.")],
    )


def _probably_signalled(root: Case, number: int) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        msg(
            "{process} {ended}, which by convention means {signal}.",
            process=root.title,
            ended=root.how_it_ended,
            signal=signal_name(number),
        ),
        advice=[_USUAL_SENDER[number], _DOCTOR],
        ruled_out=[] if root.member.process.is_wrapper else [_NO_SIGKILL],
        missing=[unseen_sender(root.job.node.tier)],
    )


def _doubt_signal(root: Case, verdict: Verdict, peers: list[Case]) -> None:
    number = root.exit_signal or 0
    verdict.advice.insert(0, _USUAL_SENDER[number])
    if peers and all(each.exit_signal == number for each in peers):
        slots = (each.member.seat for each in (root, *peers))
        ranks = sentence(rank_list([each.values.rank for each in slots if each]))
        verdict.summary = msg(
            "{ranks} died of {signal}, which suggests that the whole job or its launcher was "
            "stopped. The first was {process} ({pid}).",
            ranks=ranks,
            signal=signal_name(number),
            process=root.short_name,
            pid=name_pid(root.key.pid),
        )


def _doubt_exit(root: Case, verdict: Verdict, peers: list[Case]) -> None:
    job, unread = root.job, not root.member.output
    if job.node.tier is None:  # `run` has only its command's status
        verdict.ruled_out = []
        verdict.missing = [msg("Whether a child process failed or was killed first.")]
        verdict.advice = [
            msg("Save the job's output to a file, and run `rankwatch why --log FILE`.")
        ]
        return
    if verdict.ruled_out and not root.member.signals:
        verdict.ruled_out = [_NO_SIGKILL]
        verdict.advice = [READ_ITS_OUTPUT]
        verdict.missing.append(
            msg("Whether a signal asked the process to stop: only eBPF sees that.")
        )
    if unread:
        verdict.missing.append(
            msg(
                "The process's output: without eBPF, it is read only from a file or under "
                "`rankwatch run`."
            )
        )
    if peers:  # its reason may be among lines that could not be told from theirs
        verdict.confidence = "inferred"
    if root.exit_code != 1 or not peers:
        return
    stray = [each for each in job.stray_tracebacks if not is_lost_connection(each)]
    if stray:
        raised = stray[0]
        advice = msg("Fix the exception. The job's output has the whole traceback.")
        if raised.frames:
            place = printable(short_place(raised.frames[0].file, raised.frames[0].line))
            advice = msg(
                "Fix the exception, starting at {place}. The job's output has the whole traceback.",
                place=place,
            )
        root.verdict = Verdict(
            "unknown",
            "unknown",
            msg("One of the ranks raised {error}", error=headline(raised.type, raised.message)),
            advice=[advice],
            basis=[
                msg(
                    "{process} exited first, but maybe only because another rank had failed.",
                    process=root.title,
                )
            ],
            ruled_out=verdict.ruled_out,
            missing=[
                msg(
                    "Which rank printed the exception: the ranks share one output, without rank "
                    "labels."
                )
            ],
        )
    elif not (unread or got_no_answer(root)) and all(each.exit_code != 1 for each in peers):
        verdict.basis.append(msg("This rank exited first, and no rank reported a lost connection."))
    elif any(each.failed and not each.raised for each in peers):
        root.verdict = _first_to_notice(root, root.how_it_ended)
        root.verdict.missing += verdict.missing


def _first_to_notice(root: Case, what: str) -> Verdict:
    return Verdict(
        "unknown",
        "unknown",
        msg(
            "{process} {predicate} first, but maybe only because another rank was already exiting.",
            process=root.title,
            predicate=what,
        ),
        advice=[join([msg("Read every rank's output."), _DOCTOR])],
        ruled_out=[msg("An OOM kill or other kill: the process exited by itself.")],
        missing=[msg("Which rank closed its connections first: only eBPF sees that.")],
        reason="order.unknown",
    )


def explain_signal_told(root: Case) -> Verdict | None:
    """Explain a launcher whose exception says that it got a signal."""
    if root.job.node.sees_signals or not (number := signal_told_by(root)):
        return None
    root.raised = None
    return Verdict(
        "unknown",
        "unknown",
        msg(
            "{process} got {signal}, and stopped its ranks.",
            process=root.title,
            signal=signal_name(number),
        ),
        advice=[_USUAL_SENDER.get(number, _FIND_THE_SENDER), _DOCTOR],
        basis=[msg("The launcher reported this signal.")],
        ruled_out=[msg("A failure of a rank, or an OOM kill by the kernel.")],
        missing=[unseen_sender(root.job.node.tier)],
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
    summary = msg(
        "{process} was ended together with {other}.", process=case.title, other=lead.short_name
    )
    return Verdict(verdict.cause, verdict.confidence, summary)


def _of_the_lead(case: Case) -> Verdict:
    around, loss = case.member.surroundings, case.job.watcher_killed
    limit = around.tightest if around else None
    kills = loss.oom_kills if loss else None
    verdict = Verdict(
        "unknown",
        "unknown",
        msg(
            "{process} has ended, but rankwatch was killed before it could see how.",
            process=case.title,
        ),
        advice=[_ASK_THE_PLATFORM],
        basis=[
            msg("This is the last saved state of the process. It may have kept running after that.")
        ],
        missing=[msg("The exit status.")],
    )
    if kills == 0:
        verdict.ruled_out = [NO_KILL_IN_CGROUP]
    if not around or not limit or not limit.limit or kills == 0:
        return verdict
    held = msg(
        "When last seen, {cgroup} was using {used} of {limit}.",
        cgroup=name_cgroup(limit.path),
        used=size(limit.held),
        limit=size(limit.limit),
    )
    is_near = limit.held >= _NEAR * limit.limit
    if (kills and is_near) or (around.dies_together and _was_about_to_fill(case, limit)):
        proof = (
            msg("Its count of OOM kills has risen.")
            if kills
            else msg("Its memory use was growing, and memory.oom.group is set on it.")
        )
        basis = join([held, proof])
        shortage = Shortage("cgroup", False, basis, limit.limit, limit.path, limit.usage)
        verdict = explain_shortage_of_memory(
            case, shortage, msg("{process} was killed together with rankwatch", process=case.title)
        )
        verdict.missing = [msg("The kill itself, and which process the kernel chose first.")]
    elif kills:
        verdict.basis.append(join([held, msg("It has had an OOM kill since then.")]))
    elif is_near:
        verdict.basis.append(join([held, msg("So an out-of-memory (OOM) kill is likely.")]))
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
