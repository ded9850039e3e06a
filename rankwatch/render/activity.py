"""The rows of an answer on the Python stack, a native fault, the last output and what is left."""

import os
from itertools import pairwise

from rankwatch.model.causes import cause_info
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Checkpoint, Finding, Frame, Job
from rankwatch.model.text import (
    duration,
    gist,
    headline,
    is_library,
    name_pid,
    printable,
    short_place,
    size,
)
from rankwatch.render.language import translate
from rankwatch.render.layout import ROW_WIDTH, Words, clip, columns, series

PHASES = Words(
    msg("loading"),
    msg("saving"),
    msg("evaluating"),
    msg("training"),
    msg("fetching data"),
    msg("generating"),
    msg("compiling"),
)
_OWN_FRAMES = 3
_OUTPUT_LINES = 4
_ORPHANS = 4
_TWO_ROWS = 2 * ROW_WIDTH - 10
_DUMPS_CORE = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


def stack_rows(finding: Finding, most: int | None = None, who: str | None = None) -> list[str]:
    """A row for each frame that tells something. Those under `who` are indented."""
    if not finding.stack:
        return []
    indent = "  " if who else ""
    room = ROW_WIDTH - len(indent)
    innermost, *callers = frame_rows(finding.stack, _telling_frames(finding, most), room)
    about = [each for each in (who, finding.phase and PHASES[finding.phase.name]) if each]
    heading = [msg("{heading}:", heading=series(about))] if about else []
    *rows, last = [*_fill([*heading, innermost], room), *callers]
    first, *rest = rows + _fill([last, *_caveats(finding)], room)
    return [first, *(indent + row for row in rest)]


def frame_rows(stack: list[Frame], shown: list[int], room: int) -> list[str]:
    """The innermost frame, then the callers with these indexes."""
    rows = [clip(_frame(stack[0]), room)]
    for previous, index in pairwise(shown):
        frame, between = _frame(stack[index]), index - previous - 1
        row = msg("called from {frame}", frame=frame)
        if between:
            row = plural(
                between,
                "called from {frame} ({count} call in between)",
                "called from {frame} ({count} calls in between)",
                frame=frame,
            )
            if columns(translate(row)) > room:  # the function's name matters more than the count
                row = msg("called indirectly from {frame}", frame=frame)
        rows.append(clip(row, room))
    return rows


def worker_rows(finding: Finding, most: int | None = None) -> list[str]:
    if not (worker := finding.stuck_worker):
        return []
    alone = finding.replace(stack=worker.stack, phase=None, threads=[], stack_age=None)
    return stack_rows(alone, most, who=name_pid(worker.pid))


def fault_rows(finding: Finding) -> list[str]:
    fault, rows = finding.fault, []
    if fault and fault.module and cause_info(finding.cause).shows_fault:
        library = os.path.basename(fault.module)
        place = library if fault.offset is None else f"{library}+{fault.offset:#x}"
        pieces = [fault.symbol, msg("in {library}", library=place)] if fault.symbol else [place]
        pieces += [f"({fault.package} {fault.version})"] if fault.package else []
        rows = _fill(pieces, ROW_WIDTH)
    return rows


def error_rows(finding: Finding) -> list[str]:
    """The exception, where the summary names only its cause, and the one that it wraps."""
    raised, rows = finding.exception, []
    is_wrapped = finding.cause == "cuda_oom" and finding.wrapped_exception
    if raised and (cause_info(finding.cause).shows_exception or is_wrapped):
        rows.append(clip(headline(raised.type, raised.message), _TWO_ROWS))
    first = finding.wrapped_exception
    if raised and first and not (first.message and first.message in raised.message):
        error = headline(first.type, first.message)
        rows.append(clip(msg("first exception: {error}", error=error), _TWO_ROWS))
    return rows


def core_rows(finding: Finding, watched: bool) -> list[str]:
    if finding.core:
        return [finding.core]
    crashed = cause_info(finding.cause).family == "crash"
    if watched and crashed and finding.exit and finding.exit.signal in _DUMPS_CORE:
        return [msg("none was written; see ulimit -c and kernel.core_pattern")]
    return []


def output_rows(finding: Finding) -> list[str]:
    lines = finding.output if cause_info(finding.cause).output_says_why else None
    if not lines:
        return []
    # C++ and faulthandler print the reason first, and a long backtrace after it.
    reasons = [each for each in lines if not each.lstrip().startswith(("frame #", 'File "'))]
    return [clip(gist(each, 500), ROW_WIDTH) for each in (reasons or lines)[-_OUTPUT_LINES:]]


def leftover_rows(job: Job) -> list[str]:
    rows = [_checkpoint(job.unfinished_checkpoint)] if job.unfinished_checkpoint else []
    if job.leftovers and (orphans := job.leftovers.processes):
        pids = " ".join(str(each.pid) for each in orphans[:_ORPHANS])
        pids += " ..." * (len(orphans) > _ORPHANS)
        rows.append(
            plural(
                len(orphans),
                "{count} worker was still running: pid {pids}",
                "{count} workers were still running: pid {pids}",
                pids=pids,
            )
        )
    rows += gpu_leftover_rows(job)
    if job.leftovers and (files := job.leftovers.files):
        names = clip(files[0].path, 32)
        if len(files) > 1:
            names = msg("{path} and {number} more", path=names, number=len(files) - 1)
        total = size(sum(each.size for each in files))
        rows.append(msg("{files} ({size}), created while the job ran", files=names, size=total))
    return rows


def gpu_leftover_rows(job: Job) -> list[str]:
    holders = (
        [each for each in job.leftovers.processes if each.gpu is not None] if job.leftovers else []
    )
    return [
        msg(
            "{name} (pid {pid}) still held {size} on GPU {gpu}",
            name=clip(each.name, 16),
            pid=each.pid,
            size=size(each.gpu_memory),
            gpu=each.gpu,
        )
        if each.gpu_memory
        else msg(
            "{name} (pid {pid}) still held memory on GPU {gpu}",
            name=clip(each.name, 16),
            pid=each.pid,
            gpu=each.gpu,
        )
        for each in holders[:_ORPHANS]
    ]


def _fill(pieces: list[str], room: int) -> list[str]:
    """As many whole pieces on each row as fit."""
    rows: list[str] = []
    for piece in (clip(each, room) for each in pieces):
        if rows and columns(longer := join([rows[-1], piece])) <= room:
            rows[-1] = translate(longer)
        else:
            rows.append(piece)
    return rows


def _telling_frames(finding: Finding, most: int | None) -> list[int]:
    """The innermost, the user's own and the one that shows the phase, in that order of need."""
    stack = finding.stack
    own = [index for index, frame in enumerate(stack) if not is_library(frame.file)]
    own = [index for index in own if index - 1 not in own or stack[index - 1] != stack[index]]
    wanted = [0, *own[:_OWN_FRAMES], *own[-1:], finding.phase.frame if finding.phase else 0]
    return sorted(list(dict.fromkeys(wanted))[:most])


def _frame(frame: Frame) -> str:
    place = short_place(frame.file, frame.line)
    if frame.function == "<module>":
        return place
    return msg("{place} in {function}", place=place, function=frame.function)


def _caveats(finding: Finding) -> list[str]:
    notes: list[str] = []
    thread = finding.threads[0] if finding.threads else None
    if thread and not thread.complete:
        notes.append(msg("(the rest could not be read)"))
    if thread and not thread.main:
        notes.append(msg("(in thread {name})", name=clip(thread.name, 20)))
    if finding.stack_age:
        notes.append(msg("(sampled {duration} earlier)", duration=duration(finding.stack_age)))
    return notes


def _checkpoint(checkpoint: Checkpoint) -> str:
    if checkpoint.path:
        return msg(
            "a half-written {path} ({size}): do not resume from it",
            path=printable(checkpoint.path),
            size=size(checkpoint.size or 0),
        )
    if checkpoint.rank is None:
        return msg("perhaps a half-written checkpoint, since the job was saving one")
    return msg(
        "perhaps a half-written checkpoint, since rank {rank} was saving one", rank=checkpoint.rank
    )
