"""What a blocked rank is blocked on, in words, and what to do about it."""

import shlex
from signal import SIGSTOP

from rankwatch.diagnosis.hangs.positions import Position
from rankwatch.model.heartbeats import Wait
from rankwatch.model.text import is_library, printable, short_place, signal_name

_PLAIN = {
    "lock": "waiting for a lock, a queue or another thread",
    "sleep": "sleeping",
    "input": "waiting for input",
    "child": "waiting for a child process",
    "other": "asleep",
}
_DATA_LOADER = (
    "Its DataLoader's workers deliver nothing. Look at what they read, and set "
    "DataLoader(timeout=...) so that this raises. num_workers=0 shows whether forking is to blame."
)
_STORAGE = "Check the file system and the disk or server behind it (dmesg, mount, nfsstat)."


def describe_blockage(position: Position) -> tuple[str, str]:
    """What follows 'is' or 'is blocked', and the advice."""
    wait = position.wait or Wait("other")
    target = printable(wait.target) if wait.target else None
    match wait.kind:
        case "stopped":
            return _stopped(position, target)
        case "full_pipe":
            return (
                f"writing to {target or 'a pipe'}, which is full because nothing reads it",
                "Make whatever reads that output keep reading (a pager, tee, a log collector, a "
                "parent process), or send it to a file.",
            )
        case "lock_file":
            remove = f"delete it: rm {shlex.quote(target)}" if target else "delete the lock file"
            return (
                f"waiting for the lock file {target or 'of a build or a cache'}",
                "A run that was killed while building or downloading leaves such a lock behind. "
                f"Unless another job is at work there, {remove}",
            )
        case "file_lock":
            holder = f", which pid {wait.holder} holds" if wait.holder else ""
            return (
                f"waiting for a lock on {target or 'a file'}{holder}",
                "The lock is released when its holder ends. If that is another rank, do not enter "
                "a collective while holding it.",
            )
        case "file":
            return f"waiting for I/O on {target or 'a file'}", _STORAGE
        case "kernel":
            where = f" ({target})" if target else ""
            return f"waiting in the kernel{where}", f"A driver or a file system hangs. {_STORAGE}"
        case "socket":
            return (
                f"waiting on a connection{f' to {target}' if target else ''}",
                f"Check that server, and give the call{own_line(position, ' at ')} a timeout.",
            )
        case "pipe":
            what = f"waiting for data on {target or 'a pipe'}"
        case _:
            what = f"waiting for input on {target}" if target else _PLAIN[wait.kind]
    if any(each.function == "_try_get_data" for each in position.stack):
        return "waiting for its DataLoader's workers", _DATA_LOADER
    if position.view.polled_file and wait.kind == "sleep":
        what = f"waiting for the file {printable(position.view.polled_file)}"
    return what, f"Look at why it does not get past{own_line(position, ' ') or ' that'}."


def own_line(position: Position, before: str) -> str:
    frame = next((each for each in position.stack if not is_library(each.file)), None)
    return f"{before}{printable(short_place(frame.file, frame.line))}" if frame else ""


def _stopped(position: Position, by: str | None) -> tuple[str, str]:
    case = position.case
    stops = (each for each in reversed(case.member.signals) if each.number == SIGSTOP)
    if not by and (sent := next(stops, None)):
        by = signal_name(sent.number) + (
            f" from {case.name_sender(sent.sender)}" if sent.sender else ""
        )
    if by == "a debugger":
        return "stopped by a debugger", "Let it continue, or detach the debugger."
    return f"stopped{f' by {by}' if by else ''}", f"kill -CONT {case.key.pid} lets it go on."
