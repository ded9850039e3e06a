"""Reads the end of a process's stdout and stderr for its last lines and its training step."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.model.last_moments import (
    MAX_ERROR_LINES,
    MAX_STEPS,
    STEPS_TO_SURVIVE,
    Output,
    Progress,
    ScriptState,
    Traceback,
    first_and_latest,
)
from rankwatch.model.masking import mask_across_lines, mask_output
from rankwatch.model.process import SECOND
from rankwatch.model.text import decode
from rankwatch.sources.python.tracebacks import Line, Printed, find_all_tracebacks

_BAR_START = re.compile(r"\d{1,3}%\||━")
_BAR_COUNT = re.compile(r"[|━╸╺] {0,8}(\d{1,12})/(\d{1,12})(?: |$)")
# Bars also count downloads, datasets and whole epochs, under labels that no list could name.
_TRAINING_LABEL = re.compile(
    r"\W{0,8}(rank ?\d{1,6}\W{0,8})?($|train(ing)?\b|steps?\b|iter|epoch\W{0,3}\d|loss\b)", re.I
)
_STATED = re.compile(
    r"(?<![\w/-])(?:global.?)?(?:step|iter|iteration)['\"]?[\s:=#\[]{0,16}"
    r"(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\d%]|\.\d|e[-+]?\d)(?:\s{0,2}/\s{0,12}(\d{1,12}))?",
    re.I,
)
_NOT_THE_STEP = re.compile(
    r"(?<![\w/.])(eval\w{0,8}|valid\w{0,8}|val|test|warm.?up|max|min|next|will|every|per|until"
    r"|sanity)(?![\w.])",
    re.I,
)
# tqdm moves the cursor back up after drawing an inner bar, such as Trainer's for evaluation.
_INNER_BAR = "\x1b[A"
_MAX_LINE = 400
_WORDS_BEFORE = 24

MAX_LINES = 20
MAX_LINE = 500
_MAX_LINES_READ = 800
_MAX_CPP_ERROR_LINES = 80
_CPP_MESSAGE_LINES = 5
_MAX_DRAWINGS = 200
_SOUNDS_LIKE_AN_ERROR = re.compile(
    r"error\b|\b(?:fail(?:ed|ure)|fatal|cannot|abort\w*|nan|inf|non-?finite|not finite|diverg\w+"
    r"|out of memory|timed out|no space|what\(\))(?!\w)",
    re.I,
)
# faulthandler and C++ print the reason first, and then more of these than are kept.
_BACKTRACE = re.compile(
    r'  File ".*", line \S+ in |frame #\d|Extension modules: |  \.\.\.$|  Binary file "'
    r"|(?:Current t|T)hread 0x\w+ |Current thread's C stack"
)
_MAX_DRAWING = 2000
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")
_END_OF_A_PICKLE = b"\x94."
_DRAWING = re.compile(rb"[^\r\n]+")
# Later output than this is no farewell: the script had caught the exception and went on.
_FAREWELL = SECOND // 10
# The same where it is not known whether the script or the interpreter's shutdown wrote.
_SHUTDOWN = 10 * SECOND


def step_in(text: str, time: int) -> Progress | None:
    """Returns the training step in one line, or in one drawing of a progress bar."""
    if _INNER_BAR in text:
        return None
    text = text[:_MAX_LINE]
    stated = _STATED.search(text)
    if (bar := _BAR_START.search(text)) and (count := _BAR_COUNT.search(text, bar.start())):
        label = text[: bar.start()].strip()
        if not _TRAINING_LABEL.match(label) or _NOT_THE_STEP.search(label):
            return None
        if not stated or "epoch" not in label.lower():
            return Progress(time, int(count[1]), int(count[2]))
    if not stated or _NOT_THE_STEP.search(text, stated.start() - _WORDS_BEFORE, stated.start()):
        return None
    return Progress(time, int(stated[1].replace(",", "")), int(stated[2]) if stated[2] else None)


class Mark(NamedTuple):
    position: int
    time: int
    script: ScriptState
    by_interpreter: bool = False  # and not by Python code


class Tail(NamedTuple):
    data: bytes
    marks: list[Mark]  # each holds from its position on; there is at least one
    cut: bool  # earlier output is lost

    def mark_at(self, position: int) -> Mark:
        return self.marks[max(bisect_right(self.marks, position, key=lambda m: m.position) - 1, 0)]


def describe_output(stdout: Tail | None, stderr: Tail | None) -> Output:
    errors = list(lines_of(stderr)) if stderr else []
    others = list(lines_of(stdout)) if stdout else []
    shown = [*worth_showing(others)[-MAX_LINES:], *_with_cpp_message(worth_showing(errors))]
    progress = find_progress(stdout, stderr)
    alarming = [line for lines in (others, errors) for line in error_lines(lines, progress)]
    marks = [mark for tail in (stdout, stderr) if tail for mark in tail.marks]
    printed = find_all_tracebacks(errors)
    on_stdout = [each for each in find_all_tracebacks(others) if each.traceback.frames]
    fatal = _fatal_traceback(printed, marks, progress) or _traceback_ending(others, on_stdout)
    rest = [each.traceback for each in (*printed, *on_stdout) if each.traceback.frames]
    rest = [each for each in rest if not fatal or each.replace(script=fatal.script) != fatal]
    return Output(
        _as_kept(shown, MAX_LINES),
        fatal,
        progress,
        other_tracebacks=first_and_latest(sorted(rest, key=lambda each: each.time)),
        error_lines=_as_kept(alarming, MAX_ERROR_LINES),
        written_at=errors[-1].time if errors else None,
    )


def masked(line: Line) -> str:
    return mask_output(line.text[: 2 * MAX_LINE])[:MAX_LINE]


def worth_showing(lines: list[Line]) -> list[Line]:
    return [line for line in lines if line.text and not _BACKTRACE.match(line.text)]


def _with_cpp_message(lines: list[Line]) -> list[Line]:
    """Returns the last lines, and the message of a C++ exception that its footers push out."""
    earlier = lines[-_MAX_CPP_ERROR_LINES:-MAX_LINES]
    starts = [at for at, line in enumerate(earlier) if line.text.lstrip().startswith("what():")]
    if not starts:
        return lines[-MAX_LINES:]
    message = lines[-_MAX_CPP_ERROR_LINES:][starts[-1] :][:_CPP_MESSAGE_LINES]
    return message + lines[len(message) - MAX_LINES :]


def error_lines(lines: list[Line], progress: Progress | None, steps: int = 0) -> list[Line]:
    """Returns the last lines that sound like an error, unless more `steps` came after them."""
    found: list[Line] = []
    for line in reversed(lines[-_MAX_DRAWINGS:]):
        if progress and progress.steps_after(line.time) >= STEPS_TO_SURVIVE:
            break
        # Quoted source code and frames can have such words, and so can our own notices.
        if line.text.startswith(("    ", "rankwatch: ")) or _BACKTRACE.match(line.text):
            continue
        if _SOUNDS_LIKE_AN_ERROR.search(line.text[:MAX_LINE]):
            found.insert(0, line)
        elif step_in(line.text, line.time) and (steps := steps - 1) < 0:
            break
    return found[-MAX_ERROR_LINES:]


def _as_kept(lines: list[Line], most: int) -> list[str]:
    return [masked(line) for line in sorted(lines, key=lambda each: each.time)[-most:]]


def find_progress(*tails: Tail | None) -> Progress | None:
    latest = [_latest_step(tail) for tail in tails if tail]
    return max(filter(None, latest), key=lambda each: each.time, default=None)


def _latest_step(tail: Tail) -> Progress | None:
    latest = None
    steps: list[tuple[int, Mark]] = []  # the latest first
    drawings = list(_DRAWING.finditer(tail.data))[tail.cut :]
    for drawing in reversed(drawings[-_MAX_DRAWINGS:]):
        text = decode(drawing[0].partition(b"\0")[0][:_MAX_DRAWING])
        # A traceback quotes source code, which may well say `step = 3`.
        if text.startswith("    ") or "]:   " in text[:16]:
            continue
        text = _TERMINAL_CODE.sub(lambda code: code[0] * (code[0] == "\x1b[A"), text)
        mark = tail.mark_at(drawing.start())
        if progress := step_in(text, mark.time):
            if steps and steps[-1][0] == progress.step:  # a bar is also drawn without having moved
                steps.pop()
            elif len(steps) == MAX_STEPS:
                break
            latest = latest or progress
            steps.append((progress.step, mark))
    by_time = {mark.time: step for step, mark in reversed(steps) if mark.script != "over"}
    return latest and latest.replace(times=list(by_time), numbers=list(by_time.values()))


def lines_of(tail: Tail, most: int = _MAX_LINES_READ) -> Iterator[Line]:
    """Yields the lines as a terminal would be left showing them, less secrets that span lines."""
    lines = list(_shown_lines(tail, most))
    for line, text in zip(lines, mask_across_lines([line.text for line in lines]), strict=True):
        yield line if text == line.text else line._replace(text=text)


def _shown_lines(tail: Tail, most: int) -> Iterator[Line]:
    for line in list(_LINE.finditer(tail.data))[-most:]:
        # What follows a cut could be the rest of a secret, without the name that marks it.
        kept, gap, _ = line[0].partition(b"\0")
        shown = kept.rstrip(b"\r\n").rpartition(b"\r")[2]
        is_rest = tail.cut and line.start() == 0 and b"\r" not in kept.rstrip()
        if not is_rest and shown != _END_OF_A_PICKLE:
            mark = tail.mark_at(line.end() - 1)
            text = _TERMINAL_CODE.sub("", decode(shown)).rstrip()
            yield Line(
                f"{text}..." if gap and text else text,
                mark.time,
                mark.script,
                bool(gap),
                mark.by_interpreter,
            )


def _fatal_traceback(
    printed: list[Printed], marks: list[Mark], progress: Progress | None
) -> Traceback | None:
    def survived(each: Printed) -> bool:
        # Where steps show that it works, other output may be that of its clean-up.
        if progress and len(progress.times) > 1 and each.traceback.script != "over":
            return progress.steps_after(each.end) > 0
        # An interpreter that is shutting down writes too, but only after its script has ended.
        leaving = each.traceback.script in ("over", "unknown") or each.traceback.ends_the_process
        return any(
            mark.time - each.end > (_SHUTDOWN if mark.script == "unknown" else _FAREWELL)
            for mark in marks
            if not leaving or mark.script in ("running", "unknown")
        )

    open_ended = [
        block.traceback for block in printed if not block.traceback.thread and not survived(block)
    ]
    # A line that only names an exception counts where there is nothing better.
    open_ended = [traceback for traceback in open_ended if traceback.frames] or open_ended[-1:]
    # What follows an uncaught exception comes from cleaning up.
    uncaught = (
        traceback
        for traceback in open_ended
        if traceback.script == "over" and traceback.from_the_top is not False
    )
    return next(uncaught, open_ended[-1] if open_ended else None)


def _traceback_ending(stdout: list[Line], printed: list[Printed]) -> Traceback | None:
    """Finds a traceback that was sent to stdout. That is buffered, so its time tells nothing."""
    last = printed[-1] if printed else None
    if not last or last.traceback.thread or not stdout[-1].text.startswith(last.traceback.type):
        return None
    return last.traceback.replace(script="unknown")
