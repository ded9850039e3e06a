"""Whether a traceback in a process's output is what ended it, and what its text gives away."""

import re
from signal import SIGABRT, SIGTERM

from rankwatch.diagnosis.case import Case, sender_key
from rankwatch.diagnosis.known_errors import KnownError, all_matches, points_to_the_group
from rankwatch.diagnosis.known_errors.workers import is_relayed
from rankwatch.model.causes import cause_info
from rankwatch.model.last_moments import MAX_STEPS, STEPS_TO_SURVIVE, Traceback
from rankwatch.model.process import SECOND

# From the last words of a script that gives up to its exit. A framework takes long to unload.
_GIVING_UP = SECOND * 2 // 5
UNLOADING = 2 * SECOND
_SHUTDOWN = 60 * SECOND
_CHILD_FAILED = re.compile(
    r"CalledProcessError|Process(Raised|Exited)Exception|BrokenProcessPool|DataLoader worker \(pid"
)
_ABOUT_A_WORKER = re.compile(
    r"worker|child|process|pool|pipe|connection|EOF|Empty|timeout|timed out|died|dead|killed|exit",
    re.I,
)
_NO_ANSWER = re.compile(r"connect|pipe|EOF|timeout|timed out|server|URLError|died|dead", re.I)
# NCCL's own reason comes some lines further down.
_SCRIPT = ("<module>", "_run_module_as_main")
_SUMMARY_AT_EXIT = re.compile(r"wandb:|COMET |\[neptune\]")
_WHAT = re.compile(r"what\(\): +(.*(?:(?:\n.*){0,3}\nLast error:\n.*)?)")
_WORKER_PIDS = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)")


def fatal_traceback(case: Case) -> Traceback | None:
    """Return the exception that ended it, whether or not it was caught on the way."""
    if case.exit_code == 0:
        return None
    hooked = [each for each in case.member.recorded if not each.thread]
    printed = case.member.output.traceback if case.member.output else None
    if hooked:  # where the script has replaced the hook, that learns of it only at the exit
        seen = printed.time if printed and printed.type == hooked[-1].type else hooked[-1].time
        printed = hooked[-1].replace(time=min(seen, hooked[-1].time))
    if not printed or printed.type == "KeyboardInterrupt":
        return None
    # mpirun and tee repeat what others wrote.
    is_python = case.member.process.is_interpreter or _ran_python_unseen(case, printed)
    if printed.script == "unknown" and not is_python:
        return None
    # A script on stdin looks like the prompt of Python before 3.13.
    typed_in = any(each.file == "<stdin>" for each in printed.frames[-1:])
    if printed.ends_the_process or (is_uncaught(printed) and not typed_in):
        return printed
    end = case.member.exit
    if not end or not end.time:
        return None
    if not printed.frames and not _ended_without_frames(case, printed):
        return None
    if printed.script in ("running", "other_thread") or (
        printed.script == "unknown" and printed.from_the_top is False
    ):
        return printed if end.code and _gave_up_on(case, printed) else None
    launcher = case.job.launcher_member
    stopped = launcher and sender_key(case.trigger) == launcher.key
    if launcher and not case.job.node.sees_signals:
        ended_well = launcher.exit and launcher.exit.code == 0
        stopped = end.signal == SIGTERM or (end.status is None and not ended_well)
    if printed.from_the_top is False or end.time - printed.time > _SHUTDOWN:
        return None
    # Uncaught, it gives status 1. One that was caught at the top level looks the same.
    is_slow = case.job.frameworks or case.job.launcher or _was_seen_exiting(case, printed)
    may_linger = end.code == 1 and is_slow
    follows = stopped or (end.code and _gave_up_on(case, printed, patient=bool(may_linger)))
    return printed if follows else None


def _ended_without_frames(case: Case, printed: Traceback) -> bool:
    """Whether a line that only names an exception is Python's own, and not one that was logged."""
    if printed.script == "over":
        return case.exit_code in (1, None)
    errors = case.member.output.error_lines[-1:] if case.member.output else []
    is_last = all(printed.type in line for line in errors)
    return case.exit_code == 1 and is_last and _gave_up_on(case, printed)


def _was_seen_exiting(case: Case, printed: Traceback) -> bool:
    """Whether an exit handler ran afterwards, by a logger's summary or by a later stack."""
    if any(_SUMMARY_AT_EXIT.match(line) for line in case.last_words.split("\n")[-1:]):
        return True
    stacks = [each for each in case.member.sampled_stacks if each.is_main and each.frames]
    return any(
        each.time > printed.time and each.frames[-1].function not in _SCRIPT for each in stacks
    )


def _ran_python_unseen(case: Case, printed: Traceback) -> bool:
    """Whether it is a shell whose Python began and raised between two polls."""
    if case.job.node.sees_signals or not case.member.process.is_shell or case.exit_code != 1:
        return False
    pythons = (each for each in case.job.members.values() if each.process.is_interpreter)
    return all(each.exit_time + SECOND < printed.time for each in pythons)


def _gave_up_on(case: Case, printed: Traceback, patient: bool = False) -> bool:
    """Whether it left over an exception that it printed: with no more work, and no other reason."""
    output = case.member.output
    assert output
    steps = case.job.steps_after(printed.time) - case.job.steps_after(case.exit_time)
    if steps >= STEPS_TO_SURVIVE:
        return False
    later = [line for line in output.error_lines[-1:] if printed.message[:40] not in line]
    reasons = [row for line in later for row in _own_causes(line) if not _is_effect(row)]
    if reasons and not _own_causes(printed.text):
        return False
    quiet = case.exit_time - max(printed.time, output.written_at or 0)
    allowed = _GIVING_UP + UNLOADING * bool(case.job.frameworks)
    return case.exit_time - printed.time <= _SHUTDOWN and (patient or quiet <= allowed)


def other_tracebacks(case: Case) -> list[Traceback]:
    """Return all that it printed or the hook recorded, oldest first."""
    output = case.member.output
    printed = [*output.other_tracebacks, output.traceback] if output else []
    recorded = {each.text for each in case.member.recorded}
    rest = [each for each in printed if each and each.frames and each.text not in recorded]
    return sorted([*case.member.recorded, *rest], key=lambda each: each.time)


def thread_behind(case: Case, raised: Traceback | None) -> Traceback | None:
    """Return the exception of a thread for whose results it then waited in vain."""
    if not raised or not re.search("Empty|Timeout", raised.type):
        return None
    # A queue holds some batches ready.
    steps = MAX_STEPS if raised.type.endswith("Empty") else STEPS_TO_SURVIVE
    dead = [
        each
        for each in (*case.job.other_tracebacks, *other_tracebacks(case))
        if each.thread and each.time <= raised.time and case.job.steps_after(each.time) < steps
    ]
    return max(dead, key=lambda each: each.time, default=None)


def first_in_chain(printed: Traceback) -> Traceback | None:
    """Return the exception that was being handled, or relayed, when this one was raised."""
    if not printed.earlier:
        return None
    kind, _, message = printed.earlier[0].partition(": ")
    return Traceback(printed.time, kind, message, printed.first_frames, "unknown")


def parting_error(case: Case) -> tuple[KnownError, str] | None:
    """Return the known error that it named in a line before it gave up, and that line."""
    output = case.member.output
    if case.raised or case.trigger or not case.exit_code or not output:
        return None
    lines = output.error_lines
    named = [(rows[0], line) for line in reversed(lines) if (rows := _own_causes(line))]
    return min(named, key=lambda each: _is_effect(each[0]), default=None)


def _is_effect(row: KnownError) -> bool:
    return row.lacked_a_peer or cause_info(row.cause).family == "consequence"


def _own_causes(text: str) -> list[KnownError]:
    if re.search(r"skipp|retry|ignor", text, re.I):
        return []
    rows = all_matches(text)
    return [
        row
        for row in rows
        if row.cause != "python_exception" and cause_info(row.cause).family != "stop"
    ]


def says_nothing(case: Case) -> bool:
    """Whether it exited with a failure and gave no reason that is understood."""
    return bool(case.exit_code) and not (case.raised or case.trigger or parting_error(case))


def lacks_a_file(case: Case) -> bool:
    return bool(case.raised and re.search("FileNotFound|No such file", case.raised.text))


def got_no_answer(case: Case) -> bool:
    """Whether its error is what a client gets whose server has gone."""
    output = case.member.output
    words = case.raised.text if case.raised else "\n".join(output.error_lines if output else [])
    return bool(_NO_ANSWER.search(words))


def is_uncaught(printed: Traceback) -> bool:
    """The script is not on the stack of an exit handler or a greenlet either."""
    return printed.script == "over" and bool(printed.from_the_top)


def could_follow_a_workers_death(printed: Traceback) -> bool:
    return bool(_ABOUT_A_WORKER.search(printed.text))


def known_error_of(case: Case) -> KnownError | None:
    """Return the first row for the exception that ended it which the evidence does not overrule."""
    if case.raised:
        rows, text = known_errors_in(case.raised), case.raised.text
    elif text := uncaught_in_cpp(case):
        rows = all_matches(text)
    elif parting := parting_error(case):
        rows, text = [parting[0]], parting[1]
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


def uncaught_in_cpp(case: Case) -> str:
    """Return the message of the C++ exception on which it aborted, if it did."""
    if case.exit_signal != SIGABRT or (case.trigger and not case.sent_by_itself(case.trigger)):
        return ""
    return next(reversed(_WHAT.findall(case.last_words)), "")


def is_lost_connection(printed: Traceback) -> bool:
    """Whether it would be a lost peer, if the connection were one of the process group."""
    return any(row.cause == "peer_lost" for row in known_errors_in(printed, in_group=True))


def is_lost_peer(printed: Traceback) -> bool:
    """NCCL and torchrun add their words for a lost peer to errors that tell more."""
    rows = known_errors_in(printed)
    return any(row.cause == "peer_lost" for row in rows) and not is_of_the_network(rows[0])


def is_of_the_network(row: KnownError) -> bool:
    return cause_info(row.cause).family == "network"


def could_not_reach_a_peer(case: Case) -> bool:
    """Whether it ended over the rendezvous or the network, as it would if a peer had died."""
    known = known_error_of(case)
    return bool(known and is_of_the_network(known) and known.lacked_a_peer)


def is_its_own(printed: Traceback) -> bool:
    """Whether it tells of more than a peer that is gone or late, or than Ctrl-C."""
    is_effect = any(row.lacked_a_peer for row in known_errors_in(printed))
    return not is_effect and printed.type != "KeyboardInterrupt"


def is_about_the_group(printed: Traceback) -> bool:
    return points_to_the_group(printed.text, printed.frames)


def blames_a_child(printed: Traceback) -> bool:
    return bool(_CHILD_FAILED.search(printed.text))


def workers_named(printed: Traceback) -> set[int]:
    listed = " ".join(_WORKER_PIDS.findall(printed.text))
    return {int(each[:9]) for each in re.findall(r"\d+", listed)}


def are_alike(one: Traceback, other: Traceback) -> bool:
    return one.type == other.type and one.frames[:1] == other.frames[:1]
