"""Ranks that gave up waiting for the others."""

import re
from signal import SIGABRT

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.known_errors import all_matches
from rankwatch.diagnosis.raised import (
    has_all_ranks_here,
    known_error_of,
    known_errors_in,
    parting_error,
    uncaught_in_cpp,
)
from rankwatch.model.messages import msg
from rankwatch.model.text import duration

STUCK_AT_EXIT = "group.stuck_at_exit"
_WATCHDOG_THREADS = ("pt_nccl_watchdg", "pt_nccl_heartbt")
_LIMIT = re.compile(r"Timeout\(ms\)=(\d{1,12})|(?:waiting|after|in) (\d{1,12}) ?ms")


def timed_out(case: Case) -> bool:
    if case.raised:
        return any(row.cause == "collective_timeout" for row in known_errors_in(case.raised)[:1])
    if parting := parting_error(case):
        return parting[0].cause == "collective_timeout"
    sent = case.trigger
    if case.exit_signal != SIGABRT or (sent and not case.sent_by_itself(sent)):
        return False
    # PyTorch logs "due to a collective timeout" whatever its watchdog has met.
    message = uncaught_in_cpp(case)
    rows = all_matches(message or case.last_words, in_group=True)
    if any(row.cause == "collective_timeout" for row in rows):
        return True
    # The watchdog aborts on other errors too, so this holds only where its reason is lost.
    silence = case.job.silences.get(case.attempt or 0)
    says_why = message or "CUDA error" in case.last_words
    after_silence = silence and silence.is_overdue and not says_why
    return bool(sent and sent.thread_name in _WATCHDOG_THREADS and after_silence)


def waited_to_meet(case: Case) -> bool:
    """Whether it gave up in the rendezvous, where the rank that never came may be in sight."""
    known = known_error_of(case)
    return bool(known and known.cause == "rendezvous_failed" and known.lacked_a_peer)


def waited_in_vain(case: Case) -> bool:
    """PyTorch's monitor also aborts a rank that has only heard of another's timeout."""
    by_monitor = case.trigger and case.trigger.thread_name == _WATCHDOG_THREADS[1]
    only_heard = "dump signal" in case.last_words and "Watchdog caught" not in case.last_words
    return (timed_out(case) and not by_monitor and not only_heard) or waited_to_meet(case)


def explain_timeout(case: Case) -> Verdict | None:
    if not timed_out(case):
        return None
    others = [rank for rank in case.job.current_ranks if rank.key != case.key]
    is_last = others and all(rank.exit and rank.exit.code == 0 for rank in others)
    if is_last and case.exit_signal and has_all_ranks_here(case):
        return _stuck_at_exit(case)
    limit = _LIMIT.search(case.last_words)
    summary = msg("{process} timed out waiting for other ranks.", process=case.title)
    if limit:
        summary = msg(
            "{process} timed out after {duration} waiting for other ranks.",
            process=case.title,
            duration=duration(int(limit[1] or limit[2]) / 1000),
        )
    known, aborted = known_error_of(case), case.exit_signal and not case.raised
    return Verdict(
        "collective_timeout",
        "inferred",
        summary,
        advice=[
            msg(
                "Look for a rank that logged no timeout: a rank that times out is usually not the "
                "cause."
            )
        ],
        basis=[
            msg("NCCL's watchdog aborted the process.")
            if aborted
            else msg("Its error is a timeout.")
        ],
        ruled_out=[msg("An out-of-memory (OOM) kill or other kill of a rank on this node.")],
        missing=[msg("Which rank never arrived, and why.")],
        reason=known.reason if known and known.cause == "collective_timeout" else None,
    )


def _stuck_at_exit(case: Case) -> Verdict:
    stacks = [*case.member.stacks, *case.member.sampled_stacks]
    case.stood_at = [each for each in stacks if each.is_main and each.frames][:1]
    return Verdict(
        "collective_timeout",
        "inferred",
        msg(
            "{process} was stuck at its exit (teardown), after the other ranks had finished.",
            process=case.title,
        ),
        advice=[
            msg(
                "Call barrier() and then destroy_process_group() on every rank before it exits, "
                "and check that all ranks run the same collectives."
            )
        ],
        basis=[
            msg(
                "NCCL's watchdog aborted the process, and every other rank had exited with status "
                "0."
            )
        ],
        reason=STUCK_AT_EXIT,
    )
