"""Finds the tracebacks in one process's stderr."""

import re
from typing import NamedTuple

from rankwatch.model.last_moments import ScriptState, Traceback
from rankwatch.model.masking import mask_output, mask_path
from rankwatch.model.process import SECOND
from rankwatch.model.report import Frame

MAX_MESSAGE = 2000
_MAX_MESSAGE_LINES = 12
_MAX_NAME = 400
_MAX_FIRST_FRAMES = 32
_MAX_WITHOUT_FRAMES = 16
_USUAL_LINES = 200
_BEGINNING = SECOND // 20
_TOPS = ("<module>", "_run_module_as_main")
_PROMPT = ("<python-input", "<console>")
# PyTorch puts the rank before each line, and an exception group a margin.
_PREFIX = re.compile(r"(?:\[rank\d+\]: ?)?(?: {2,}\| )?")
# A progress bar leaves its line open, so the header can follow one.
_HEADER = re.compile(r"Traceback \(most recent call last\)(:$|: \(RANK \d+\)$| ─)")
_FRAME = re.compile(r'  File "(.+)", line (\d+)(?:, in (.+))?$|│ (\S+):(\d+) in (\S+) +│$')
_RAISED = re.compile(r"([A-Za-z_][\w.<>]*(?:\(\w+\))?)(?:: ?(.*))?$")
_SURELY_A_TYPE = re.compile(r"(Error|Exception|Interrupt|\.\w*error)$")
# All that is printed of an exception under `sys.tracebacklimit = 0`.
_WITHOUT_FRAMES = re.compile(
    r"(?:(?:\w+\.)*(?:[A-Z]\w*Error|(?:[A-Z]\w*)?Exception|StopIteration)"
    r"|(?:[a-z_]\w*\.)+[A-Z][a-z]\w*)(?:: |$)"
)
_REPEATED = re.compile(r"  \[Previous line repeated (\d{1,9}) more time")
_MOST_FRAMES_PRINTED = 1000
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
# Python prints these and carries on.
_IGNORED = re.compile(
    r"Exception ignored|--- Logging error|Error in atexit"
    r"|Error processing line|never retrieved|^(future|handle): <"
)
_IN_A_THREAD = re.compile(r"Exception in thread (.{1,80}):$")
_QUOTES_ANOTHER = re.compile(
    r"terminated with the following error:$|^Original Traceback|last\): \(RANK \d+\)$"
)
_IN_A_WORKER = re.compile(r"Caught \w+ (in .*?)\.?$")
_ABOUT_TO_EXIT = re.compile(r"^Error executing job with overrides|^Process \S+:$")
_NOT_THE_MESSAGE = re.compile(
    r"(^|\[)[WEI]\d{3,4} |^\[\d{4}-|Exception ignored|Exception raised from "
)


class Line(NamedTuple):
    text: str
    time: int
    script: ScriptState
    before_a_gap: bool = False
    by_interpreter: bool = False


class Printed(NamedTuple):
    traceback: Traceback
    end: int  # when its last line was written
    size: int  # about how many bytes it took


def find_tracebacks(lines: list[Line]) -> list[Printed]:
    """Returns a traceback for each chain of exceptions, except those that Python ignored."""
    return [printed for printed in find_all_tracebacks(lines) if not printed.traceback.thread]


def find_all_tracebacks(lines: list[Line]) -> list[Printed]:
    """Returns those that ended only a thread too."""
    texts = [_PREFIX.sub("", line.text, 1) for line in lines]
    found: list[Printed] = []
    messages: set[int] = set()
    index, skipping = 0, False
    while index < len(texts):
        if not (_HEADER.search(texts[index]) or _FRAME.match(texts[index])):
            index += 1
            continue
        start, before = index, _line_before(texts, index)
        frames, raised, index = _read_block(lines, texts, start)
        if not raised:
            continue
        messages.add(index - 1)
        printed = _describe(lines, texts, start, index - 1, frames, raised)
        traceback, chained = printed.traceback, before.startswith(_CHAINED)
        is_quoted = _QUOTES_ANOTHER.search(texts[start]) or _QUOTES_ANOTHER.search(before)
        if found and is_quoted and not chained:
            _add_quoted(found[-1].traceback, traceback)
            continue
        skipping = skipping if chained else bool(_IGNORED.search(before))
        if skipping:
            continue
        if chained and found:
            first = found.pop().traceback
            traceback.time, traceback.ends_the_process = first.time, first.ends_the_process
            traceback.thread = first.thread
            traceback.first_frames = (first.first_frames or first.frames)[:_MAX_FIRST_FRAMES]
            if first.type == traceback.type and first.message.endswith(
                '"""'
            ):  # from a pool's worker
                traceback.frames = first.frames + traceback.frames
            traceback.earlier = _chain(first)
        outermost = frames[0] if frames else Frame("", None, "")
        if thread := _IN_A_THREAD.search(before):
            traceback.thread = mask_output(thread[1])
        elif outermost.function == "_bootstrap_inner":  # another thread's line came in between
            traceback.thread = traceback.thread or "?"
        if _HEADER.search(texts[start]) and "─" not in texts[start]:  # rich leaves frames out
            traceback.from_the_top = outermost.function in _TOPS and not outermost.file.startswith(
                _PROMPT
            )
            if not traceback.from_the_top and _was_cut(lines[start], texts[start:index], frames):
                traceback.from_the_top = None
        traceback.ends_the_process |= bool(_ABOUT_TO_EXIT.search(before)) or (
            outermost.function in ("_wrap", "_bootstrap") and "multiprocessing/" in outermost.file
        )
        found.append(printed)
    return sorted([*found, *_without_frames(lines, texts, messages)], key=lambda each: each.end)


def _line_before(texts: list[str], index: int) -> str:
    return next(filter(None, texts[max(index - 3, 0) : index][::-1]), "")


def _without_frames(lines: list[Line], texts: list[str], messages: set[int]) -> list[Printed]:
    """Finds the lines that only name an exception. Those of tracebacks begin at `messages`."""
    named: list[tuple[int, re.Match[str]]] = []
    message_time = None
    for index, (line, text) in enumerate(zip(lines, texts, strict=True)):
        if index in messages:
            message_time = line.time
        if line.time == message_time or line.script not in ("over", "unknown"):
            continue
        if _WITHOUT_FRAMES.match(text[:_MAX_NAME]) and (raised := _RAISED.match(text)):
            named.append((index, raised))
    found: list[Printed] = []
    for index, raised in named[-_MAX_WITHOUT_FRAMES:]:
        before = _line_before(texts, index)
        if before.startswith('  File "') or _IGNORED.search(before) or _IN_A_THREAD.search(before):
            continue
        printed = _describe(lines, texts, index, index, [], raised)
        if found and before.startswith(_CHAINED):
            printed.traceback.earlier = _chain(found.pop().traceback)
        found.append(printed)
    return found


def _chain(first: Traceback) -> list[str]:
    chain = [*first.earlier, f"{first.type}: {first.message}"]
    return chain[:1] + chain[1:][-3:]


def _was_cut(header: Line, texts: list[str], frames: list[Frame]) -> bool:
    """Whether Python left out the outer frames, so that the first is not where it was caught."""
    repeats = sum(int(each[1]) for each in map(_REPEATED.match, texts) if each)
    return (
        len(frames) + repeats >= _MOST_FRAMES_PRINTED
        # Had that line been in a `try`, the inner call of it would have caught the exception.
        or any(frame == frames[0] for frame in frames[1:])
        # PyTorch labels only an exception that nothing has caught.
        or header.text.startswith("[rank")
        or header.by_interpreter
    )


def _read_block(
    lines: list[Line], texts: list[str], start: int
) -> tuple[list[Frame], re.Match[str] | None, int]:
    """The frames, the line that names the exception, and the index after that."""
    has_header = bool(_HEADER.search(texts[start]))
    frames: list[Frame] = []
    for index in range(start + has_header, len(texts)):
        text = texts[index]
        if lines[index].before_a_gap and (not text or text.startswith(" ")):
            return frames, None, index + 1  # its inner frames are read as one without a start
        if frame := _FRAME.match(text):
            file, line, function = frame.groups()[:3] if frame[1] else frame.groups()[3:]
            frames.append(
                Frame(
                    mask_path(file[-2 * _MAX_NAME :])[-_MAX_NAME:],
                    int(line[:9]),
                    mask_path((function or "<module>")[:_MAX_NAME]),
                )
            )
        elif _HEADER.search(text):
            return frames, None, index
        elif text and not text.startswith((" ", "│", "╰")):
            raised = _RAISED.match(text)
            plausible = raised and (has_header or _SURELY_A_TYPE.search(raised[1]))
            return frames, raised if plausible else None, index + 1
    return frames, None, len(texts)


def _describe(
    lines: list[Line],
    texts: list[str],
    start: int,
    last: int,
    frames: list[Frame],
    raised: re.Match[str],
) -> Printed:
    message = [raised[2] or ""]
    # A message is written at once, which tells its further lines from later output.
    for index in range(last + 1, min(last + _MAX_MESSAGE_LINES, len(lines))):
        line, text = lines[index], texts[index]
        ends = _NOT_THE_MESSAGE.search(text) or _HEADER.search(text) or text.startswith(_CHAINED)
        if (
            line.time != lines[last].time
            or lines[index - 1].before_a_gap
            or ends
            or text.lstrip().startswith("+-")
        ):
            break
        message.append(text)
    text = mask_output("\n".join(message).strip()[: 2 * MAX_MESSAGE])[:MAX_MESSAGE]
    kind = mask_path(raised[1][:_MAX_NAME])
    traceback = Traceback(lines[start].time, kind, text, frames[::-1], lines[last].script)
    # A long one takes a while to print, and its author is sought by who wrote as it began.
    soon = lines[start].time + _BEGINNING
    own = lines[start : last + 1]
    counted = own[:_USUAL_LINES] + [line for line in own[_USUAL_LINES:] if line.time <= soon]
    size = sum(len(line.text.encode(errors="replace")) + 1 for line in counted)
    return Printed(traceback, lines[last].time, size)


def _add_quoted(outer: Traceback, quoted: Traceback) -> None:
    """An exception from another process, which PyTorch repeats in the message of its own."""
    if where := _IN_A_WORKER.match(outer.message):
        outer.message = f"{quoted.message} ({where[1]})"
        outer.frames = quoted.frames + outer.frames
    elif quoted.type not in outer.message:  # each rank's is quoted, and one is enough
        outer.message = f"{outer.message} {quoted.type}: {quoted.message}"[:MAX_MESSAGE]
        outer.earlier = [f"{quoted.type}: {quoted.message}"]
        outer.first_frames = quoted.frames[:_MAX_FIRST_FRAMES]
