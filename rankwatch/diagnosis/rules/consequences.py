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
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.text import duration, headline, signal_name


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
            reason = "it got a signal" if origin is stopper else f"{origin.short_name} failed"
            signal = signal_name(sent.number)
            name = "Lightning" if stopper.member.role == "rank" else stopper.program
            return Verdict(
                "launcher_teardown",
                "observed",
                f"{case.title} was stopped by {name} after {reason}.",
                basis=[f"{name} sent {signal}.", *filter(None, [escalation(case)])],
            )
    return None


def _presumed_teardown(case: Case, origin: Case, stopper: Case) -> Verdict | None:
    passed_on = origin is stopper and origin.trigger and origin.trigger.number
    if case.trigger or not case.exit_signal or case.exit_signal not in (SIGTERM, passed_on):
        return None
    if _gap(origin, case) > INTERPRETER_SHUTDOWN:
        return None
    reason = "it got a signal" if origin is stopper else f"{origin.short_name} failed"
    return Verdict(
        "launcher_teardown",
        "inferred",
        f"{case.title} was most likely stopped by {stopper.program} after {reason}.",
        basis=[f"It {case.how_it_ended} {_after(origin, case)}."],
    )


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
    basis = [f"It {case.how_it_ended} {_after(origin, case)}."]
    if disconnected:
        basis.append(f"Its connection to {lost.short_name} had been closed from the other end.")
    return Verdict(
        "peer_lost",
        "inferred",
        f"{case.title} failed after {lost.short_name} went away.",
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
    advice = "Check that all ranks run the same number of steps, and the same collectives."
    if (output := case.left_by.member.output) and (printed := output.traceback):
        advice = (
            f"Before it exited with 0, {peer} printed {headline(printed.type, printed.message)}"
        )
    return Verdict(
        "peer_lost",
        "inferred",
        f"{case.title} failed because {peer} had finished and left.",
        advice=[advice],
        basis=[f"It lost a connection that {peer} had closed without failing."],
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
        f"{case.title} failed after a peer on another node went away.",
        advice=["The cause is most likely not here: ask all nodes with `rankwatch why --hosts`."],
        basis=["No rank here had failed when a connection to it was closed from outside."],
        missing=["Which rank that was, and why it ended."],
        reason="peer.other_node",
    )


def explain_lost_worker(case: Case, worker: Case) -> Verdict:
    who = worker.program if worker.is_helper else "its worker"
    what = "failed" if ended_by_itself(case) else "was stopped"
    return Verdict(
        "worker_lost",
        "inferred",
        f"{case.title} {what} after {who} (pid {worker.key.pid}) died.",
        basis=[f"It {case.how_it_ended} {_after(worker, case)}."],
    )


def explain_launcher_exit(case: Case, origin: Case) -> Verdict | None:
    if not ended_by_itself(case) or case.exit_signal or case.member.alive:
        return None
    summary = f"{case.title} {case.how_it_ended} after {origin.short_name} failed."
    return Verdict("exit_status", "observed", summary)


def _gap(earlier: Case, later: Case) -> int:
    return 0 if earlier.time is None or later.time is None else later.time - earlier.time


def _after(earlier: Case, later: Case) -> str:
    delay = f"{duration(_gap(earlier, later) / SECOND)} " if earlier.time else ""
    return f"{delay}after the first symptom in {earlier.short_name}"
