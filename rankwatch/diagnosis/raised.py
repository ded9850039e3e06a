"""Whether a traceback in a process's output is what ended it, and what its text gives away."""

import re
from signal import SIGTERM

from rankwatch.diagnosis.case import Case, sender_key
from rankwatch.diagnosis.known_errors import DISTRIBUTED, LOST_CONNECTION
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


def is_lost_connection(printed: Traceback) -> bool:
    return bool(re.search(LOST_CONNECTION, printed.text))


def is_lost_peer(printed: Traceback) -> bool:
    return is_lost_connection(printed) and is_about_the_group(printed)


def is_about_the_group(printed: Traceback) -> bool:
    where = " ".join(each.file for each in printed.frames[:3])
    return bool(re.search(DISTRIBUTED, f"{printed.text} {where}"))


def blames_a_child(printed: Traceback) -> bool:
    return bool(_CHILD_FAILED.search(printed.text))


def workers_named(printed: Traceback) -> set[int]:
    listed = " ".join(_WORKER_PIDS.findall(printed.text))
    return {int(each[:9]) for each in re.findall(r"\d+", listed)}


def are_alike(one: Traceback, other: Traceback) -> bool:
    return one.type == other.type and one.frames[:1] == other.frames[:1]
