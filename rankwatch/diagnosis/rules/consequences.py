"""Ends that follow from another: teardown by the launcher, a lost peer, a lost worker."""

import re
from signal import SIGKILL, SIGTERM

from rankwatch.diagnosis.case import Case, Verdict, sender_key
from rankwatch.diagnosis.known_errors import FROM_THE_GPU
from rankwatch.diagnosis.raised import (
    are_alike,
    has_all_ranks_here,
    is_lost_connection,
    is_lost_peer,
    parting_error,
)
from rankwatch.diagnosis.rules.signals import escalation
from rankwatch.diagnosis.symptoms import (
    INTERPRETER_SHUTDOWN,
    PEER_REACTION,
    SHUTDOWN_SIGNALS,
    ended_by_itself,
)
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.text import duration, headline, name_pid, signal_name


def explain_teardown(case: Case, origin: Case, stoppers: list[Case]) -> Verdict | None:
    """`stoppers` are the launcher and the rank's wrappers; `origin` is the first failure."""
    if case.member.alive or not stoppers or case.time is None:
        return None
    if not case.job.node.sees_signals:
        return _presumed_teardown(case, origin, stoppers[0])
    by_key = {each.key: each for each in stoppers}
    for sent in case.member.signals:
        key = sender_key(sent)
        stops = sent.number in SHUTDOWN_SIGNALS or sent.number == SIGKILL
        if key in by_key and stops and (origin.time or 0) <= sent.time <= case.time:
            stopper = by_key[key]
            case.begin_with(sent)
            signal = signal_name(sent.number)
            name = "Lightning" if stopper.member.role == "rank" else stopper.program
            return Verdict(
                "launcher_teardown",
                "observed",
                msg(
                    "{process} was stopped by {launcher} after {reason}.",
                    process=case.title,
                    launcher=name,
                    reason=_reason_to_stop(origin, stopper, name),
                ),
                basis=[
                    msg("{sender} sent {signal}.", sender=name, signal=signal),
                    *filter(None, [escalation(case)]),
                ],
            )
    return None


def _presumed_teardown(case: Case, origin: Case, stopper: Case) -> Verdict | None:
    passed_on = origin is stopper and origin.trigger and origin.trigger.number
    if case.trigger or not case.exit_signal or case.exit_signal not in (SIGTERM, passed_on):
        return None
    if _gap(origin, case) > INTERPRETER_SHUTDOWN:
        return None
    reason = _reason_to_stop(origin, stopper, stopper.program)
    return Verdict(
        "launcher_teardown",
        "inferred",
        msg(
            "{process} was probably stopped by {launcher} after {reason}.",
            process=case.title,
            launcher=stopper.program,
            reason=reason,
        ),
        basis=[_ended_after(origin, case)],
    )


def _reason_to_stop(origin: Case, stopper: Case, name: str) -> str:
    if origin is stopper:
        return msg("{launcher} got a signal", launcher=name)
    return msg("{process} failed", process=origin.short_name)


def explain_lost_peer(case: Case, origin: Case) -> Verdict | None:
    if not ended_by_itself(case) or case.member.role != "rank":
        return None
    lost = origin
    if origin.member.role == "worker" and origin.member.seat and not origin.is_helper:
        rank = next(each for each in case.job.seated(origin.member.seat) if each.role == "rank")
        lost = Case(case.job, rank)
    disconnected = lost.key in case.member.disconnected_by
    # Ranks run the same code, so they also fail alike without any help from each other.
    alike = lost.exit_code == case.exit_code and lost.exit_signal == case.exit_signal
    if case.raised:
        if not _raised_for_lack_of(case, lost.key, origin):
            return None
    elif not disconnected and (_gap(origin, case) > INTERPRETER_SHUTDOWN or alike):
        return None
    if lost.member.role == "launcher" and lost.member.alive:
        return None
    basis = [_ended_after(origin, case)]
    if disconnected:
        basis.append(
            msg(
                "The connection to {other} had been closed from the other end.",
                other=lost.short_name,
            )
        )
    return Verdict(
        "peer_lost",
        "inferred",
        msg(
            "{process} failed after {other} had failed.", process=case.title, other=lost.short_name
        ),
        basis=basis,
        reason="peer.failed",
    )


def _raised_for_lack_of(case: Case, peer: ProcessKey, origin: Case) -> bool:
    assert case.raised
    if is_lost_connection(case.raised):
        return True
    if origin.gpu_incident and re.search(FROM_THE_GPU, case.last_words):
        return True
    closed = case.member.disconnected_by.get(peer)
    same_bug = origin.raised and are_alike(origin.raised, case.raised)
    return bool(closed) and 0 <= case.raised.time - (closed or 0) <= PEER_REACTION and not same_bug


def explain_early_leaver(case: Case) -> Verdict | None:
    if not case.left_by:
        return None
    parting = parting_error(case)
    says_so = is_lost_connection(case.raised) if case.raised else parting and parting[0].in_group
    if not says_so:
        return None
    peer = case.left_by.short_name
    advice = msg("Check that all ranks run the same number of steps, and the same collectives.")
    if (output := case.left_by.member.output) and (printed := output.traceback):
        advice = msg(
            "Fix the exception that {other} printed before it exited with status 0: {error}",
            other=peer,
            error=headline(printed.type, printed.message),
        )
    return Verdict(
        "peer_lost",
        "inferred",
        msg(
            "{process} failed because {other} had already finished and exited.",
            process=case.title,
            other=peer,
        ),
        advice=[advice],
        basis=[
            msg(
                "The process lost a connection that {other} had closed. No failure was seen in "
                "{other}.",
                other=peer,
            )
        ],
        reason="peer.finished",
    )


def explain_peer_lost_elsewhere(case: Case) -> Verdict | None:
    """In a job whose other ranks are out of sight, a connection closed on it just before."""
    slot, closings = case.member.seat, case.member.outside_disconnections
    if not slot or case.member.role != "rank" or not ended_by_itself(case):
        return None
    just_closed = any(0 <= (case.time or 0) - each <= PEER_REACTION for each in closings)
    if case.raised:
        just_closed = is_lost_peer(case.raised) or (just_closed and is_lost_connection(case.raised))
    if has_all_ranks_here(case) or not just_closed:
        return None
    return Verdict(
        "peer_lost",
        "inferred",
        # Older nodes search for "a peer on another node".
        msg(
            "{process} failed after it lost the connection to a peer on another node.",
            process=case.title,
        ),
        advice=[
            msg(
                "Ask all nodes with `rankwatch why --hosts`. The cause is probably on another node."
            )
        ],
        basis=[
            msg(
                "The connection was closed from outside the node, before any local rank had failed."
            )
        ],
        missing=[msg("Which rank closed the connection, and why.")],
        reason="peer.other_node",
    )


def explain_lost_worker(case: Case, worker: Case) -> Verdict:
    who, pid = worker.program if worker.is_helper else msg("its worker"), name_pid(worker.key.pid)
    values = {"process": case.title, "worker": who, "pid": pid}
    return Verdict(
        "worker_lost",
        "inferred",
        msg("{process} failed after {worker} ({pid}) died.", **values)
        if ended_by_itself(case)
        else msg("{process} was stopped after {worker} ({pid}) died.", **values),
        basis=[_ended_after(worker, case)],
    )


def explain_launcher_exit(case: Case, origin: Case) -> Verdict | None:
    if not ended_by_itself(case) or case.exit_signal or case.member.alive:
        return None
    summary = msg(
        "{process} {ended} after {other} failed.",
        process=case.title,
        ended=case.how_it_ended,
        other=origin.short_name,
    )
    return Verdict("exit_status", "observed", summary)


def _gap(earlier: Case, later: Case) -> int:
    return 0 if earlier.time is None or later.time is None else later.time - earlier.time


def _ended_after(earlier: Case, later: Case) -> str:
    values = {"ended": later.how_it_ended, "other": earlier.short_name}
    if not earlier.time:
        return msg("The process {ended} after the first symptom in {other}.", **values)
    delay = duration(_gap(earlier, later) / SECOND)
    return msg(
        "The process {ended}, {duration} after the first symptom in {other}.",
        duration=delay,
        **values,
    )
