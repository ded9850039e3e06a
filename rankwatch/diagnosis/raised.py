"""Whether a traceback in a process's output is what ended it, and what its text gives away."""

import re
from signal import SIGABRT, SIGTERM

from rankwatch.diagnosis.case import Case, sender_key
from rankwatch.diagnosis.known_errors import KnownError, all_matches, points_to_the_group
from rankwatch.diagnosis.known_errors.workers import is_relayed
from rankwatch.model.causes import cause_info
from rankwatch.model.last_moments import Traceback
from rankwatch.model.process import SECOND

# From printing an exception that it caught to the exit of a script that gives up on it.
_GIVING_UP = 2 * SECOND
_SHUTDOWN = 60 * SECOND
_CHILD_FAILED = re.compile(
    r"CalledProcessError|Process(Raised|Exited)Exception|BrokenProcessPool|DataLoader worker \(pid"
)
_ABOUT_A_WORKER = re.compile(
    r"worker|child|process|pool|pipe|connection|EOF|Empty|timeout|timed out|died|dead|killed|exit",
    re.I,
)
_WHAT = re.compile(r"what\(\): +(.*)")
_WORKER_PIDS = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)")


def fatal_traceback(case: Case) -> Traceback | None:
    printed = case.member.output and case.member.output.traceback
    if not printed or printed.type == "KeyboardInterrupt" or case.exit_code == 0:
        return None
    # mpirun and tee repeat what others wrote.
    if printed.script == "unknown" and not case.member.process.is_interpreter:
        return None
    # A script on stdin looks like the prompt of Python before 3.13.
    typed_in = any(each.file == "<stdin>" for each in printed.frames[-1:])
    if printed.ends_the_process or (is_uncaught(printed) and not typed_in):
        return printed
    end = case.member.exit
    if not end or not end.time:
        return None
    if printed.script in ("running", "other_thread") or (
        printed.script == "unknown" and printed.from_the_top is False
    ):
        return printed if end.code == 1 and end.time - printed.time <= _GIVING_UP else None
    launcher = case.job.launcher_member
    stopped = launcher and sender_key(case.trigger) == launcher.key
    if launcher and not case.job.node.sees_signals:
        ended_well = launcher.exit and launcher.exit.code == 0
        stopped = end.signal == SIGTERM or (end.status is None and not ended_well)
    followed = (end.code == 1 or stopped) and end.time - printed.time <= _SHUTDOWN
    return printed if followed and printed.from_the_top is not False else None


def is_uncaught(printed: Traceback) -> bool:
    """The script is not on the stack of an exit handler or a greenlet either."""
    return printed.script == "over" and bool(printed.from_the_top)


def could_follow_a_workers_death(printed: Traceback) -> bool:
    return bool(_ABOUT_A_WORKER.search(printed.text))


def known_error_of(case: Case) -> KnownError | None:
    """Return the first row for the exception that ended it which the evidence does not overrule."""
    if case.raised:
        rows, text = known_errors_in(case.raised), case.raised.text
    elif text := _uncaught_in_cpp(case):
        rows = all_matches(text)
    else:
        return None
    if is_relayed(text):  # its child lost a peer or a worker; it did not
        rows = [row for row in rows if cause_info(row.cause).family != "consequence"]
    lost_a_peer = rows and rows[0].cause == "peer_lost"
    if lost_a_peer and case.job.launcher and has_all_ranks_here(case):  # that would have been seen
        rows = [row for row in rows if row.cause != "peer_lost"]
    return next(iter(rows), None)


def known_errors_in(printed: Traceback, in_group: bool = False) -> list[KnownError]:
    error = f"{printed.type}: {printed.message}"
    return all_matches(error, printed.earlier, printed.frames, in_group)


def has_all_ranks_here(case: Case) -> bool:
    """Whether every rank of its attempt is on this node."""
    attempt = case.job.attempt if case.attempt is None else case.attempt
    slots = [rank.seat for rank in case.job.with_role("rank") if rank.seat]
    slots = [slot for slot in slots if slot.attempt == attempt]
    return bool(slots) and len(slots) >= (case.member.seat or slots[0]).values.world_size


def _uncaught_in_cpp(case: Case) -> str:
    """Return the message of the C++ exception on which it aborted, if it did."""
    if case.exit_signal != SIGABRT or (case.trigger and not case.sent_by_itself(case.trigger)):
        return ""
    return next(reversed(_WHAT.findall(case.last_words)), "")


def is_lost_connection(printed: Traceback) -> bool:
    """Whether it would be a lost peer, if the connection were one of the process group."""
    return any(row.cause == "peer_lost" for row in known_errors_in(printed, in_group=True))


def is_lost_peer(printed: Traceback) -> bool:
    return any(row.cause == "peer_lost" for row in known_errors_in(printed))


def is_about_the_group(printed: Traceback) -> bool:
    return points_to_the_group(printed.text, printed.frames)


def blames_a_child(printed: Traceback) -> bool:
    return bool(_CHILD_FAILED.search(printed.text))


def workers_named(printed: Traceback) -> set[int]:
    listed = " ".join(_WORKER_PIDS.findall(printed.text))
    return {int(each[:9]) for each in re.findall(r"\d+", listed)}


def are_alike(one: Traceback, other: Traceback) -> bool:
    return one.type == other.type and one.frames[:1] == other.frames[:1]
