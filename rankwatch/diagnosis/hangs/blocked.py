"""Says what a blocked rank waits for, and what to do about it."""

import shlex
from signal import SIGSTOP

from rankwatch.diagnosis.hangs.positions import Position
from rankwatch.model.heartbeats import Wait
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.text import is_library, printable, short_place, signal_name

LONGER_TIMEOUT = msg(
    "If the work has to take so long, pass a longer timeout to init_process_group (Trainer: "
    "ddp_timeout)."
)
FIND_THE_LINE = msg("Run `py-spy dump --pid PID` on that rank during the hang, to see its line.")
_DATA_LOADER = msg(
    "Check what the DataLoader's workers read: they deliver no batch. Set DataLoader(timeout=...) "
    "to get an error instead of a hang. num_workers=0 shows whether forking is the cause."
)
_STORAGE = msg("Check the file system and the disk or server behind it (dmesg, mount, nfsstat).")
_PLAIN = {
    "lock": msg("blocked waiting for a lock, a queue or another thread"),
    "sleep": msg("sleeping"),
    "input": msg("blocked waiting for input"),
    "child": msg("blocked waiting for a child process"),
    "other": msg("blocked waiting for something unknown"),
}
# The targets that the evidence names in words.
_STREAMS = {
    "its stdin": msg("its stdin"),
    "its stdout": msg("its stdout"),
    "its stderr": msg("its stderr"),
}


def describe_blockage(position: Position, count: int = 1) -> tuple[str, str]:
    """Return what follows 'is', or 'are' if `count` ranks are blocked alike, and the advice."""
    wait, line = position.wait or Wait("other"), own_line(position)
    target = _STREAMS.get(wait.target) or printable(wait.target) if wait.target else None
    match wait.kind:
        case "stopped":
            return _stopped(position, target)
        case "full_pipe":
            return (
                msg(
                    "blocked writing to {pipe}, which is full because nothing reads it",
                    pipe=target or msg("a pipe"),
                ),
                msg(
                    "Make sure that the program which reads this output (a pager, tee, a log "
                    "collector, a parent process) keeps reading, or send the output to a file."
                ),
            )
        case "lock_file":
            return _lock_file(target)
        case "file_lock":
            file = target or msg("a file")
            return (
                msg(
                    "blocked waiting for a lock on {file}, which pid {pid} holds",
                    file=file,
                    pid=wait.holder,
                )
                if wait.holder
                else msg("blocked waiting for a lock on {file}", file=file),
                msg(
                    "End the process that holds the lock, to release it. If that is another rank, "
                    "do not enter a collective while holding the lock."
                ),
            )
        case "file":
            return msg("blocked waiting for I/O on {file}", file=target or msg("a file")), _STORAGE
        case "kernel":
            return (
                msg("blocked waiting in the kernel ({function})", function=target)
                if target
                else msg("blocked waiting in the kernel"),
                join([msg("A driver or a file system hangs."), _STORAGE]),
            )
        case "socket":
            return (
                msg("blocked waiting on a connection to {address}", address=target)
                if target
                else msg("blocked waiting on a connection"),
                msg("Check the server, and give the call at {line} a timeout.", line=line)
                if line
                else msg("Check the server, and give the network call a timeout."),
            )
        case "gpu":
            find = (
                msg(
                    "Set CUDA_LAUNCH_BLOCKING=1 to find the GPU kernel, queued before {line}, "
                    "that hangs or is slow.",
                    line=line,
                )
                if line
                else msg("Set CUDA_LAUNCH_BLOCKING=1 to find the GPU kernel that hangs or is slow.")
            )
            return (
                plural(
                    count, "blocked waiting for its own GPU", "blocked waiting for their own GPUs"
                ),
                join([find, LONGER_TIMEOUT]),
            )
        case "pipe":
            state = msg("blocked waiting for data on {pipe}", pipe=target or msg("a pipe"))
        case _:
            state = (
                msg("blocked waiting for input on {stream}", stream=target)
                if target
                else _PLAIN[wait.kind]
            )
    if for_workers := _waiting_for_workers(position, count):
        return for_workers, _DATA_LOADER
    if (polled := position.view.polled_file) and wait.kind == "sleep":
        state = msg("blocked waiting for the file {path}", path=printable(polled))
    return state, msg(
        "Check what the code at {line} waits for.", line=line
    ) if line else FIND_THE_LINE


def own_line(position: Position) -> str | None:
    """Return the innermost place on its stack that is in the user's own code."""
    frame = next((each for each in position.stack if not is_library(each.file)), None)
    return printable(short_place(frame.file, frame.line)) if frame else None


def _lock_file(path: str | None) -> tuple[str, str]:
    why = msg("A run that was killed while building or downloading leaves its lock file behind.")
    if not path:
        return (
            msg("blocked waiting for the lock file of a build or a cache"),
            join([why, msg("If no other job is using the lock file, delete it.")]),
        )
    delete = msg(
        "If no other job is using the lock file, delete it: rm {path}", path=shlex.quote(path)
    )
    return msg("blocked waiting for the lock file {path}", path=path), join([why, delete])


def _waiting_for_workers(position: Position, count: int) -> str | None:
    state = plural(
        count,
        "blocked waiting for its DataLoader's workers",
        "blocked waiting for their DataLoader's workers",
    )
    if worker := position.view.stuck_worker:
        frame = next((each for each in worker.stack if not is_library(each.file)), worker.stack[0])
        return msg(
            "{waiting_for_workers}, one of them in {function} ({line})",
            waiting_for_workers=state,
            function=printable(frame.function),
            line=printable(short_place(frame.file, frame.line)),
        )
    return state if any(each.function == "_try_get_data" for each in position.stack) else None


def _stopped(position: Position, by: str | None) -> tuple[str, str]:
    if by == "a debugger":
        return msg("stopped by a debugger"), msg(
            "Continue the process in the debugger, or detach the debugger."
        )
    case = position.case
    stops = (each for each in reversed(case.member.signals) if each.number == SIGSTOP)
    if not by and (sent := next(stops, None)):
        by = signal_name(sent.number)
        if sent.sender:
            by = msg("{signal} from {sender}", signal=by, sender=case.name_sender(sent.sender))
    return (
        msg("stopped by {stop_signal}", stop_signal=by) if by else msg("stopped (suspended)"),
        msg("Run kill -CONT {pid} to resume the process.", pid=case.key.pid),
    )
