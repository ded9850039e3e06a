"""Applies the tables of formats to a text."""

import re
from collections import deque
from collections.abc import Iterator
from signal import Signals

from rankwatch.model.logs import Clue, quotation
from rankwatch.sources.logs.formats import FORMATS, Format
from rankwatch.sources.logs.stamps import read_prefix

_LOOK_BACK = 200
_MOST_OF_A_ROW = 2048
# Their lines always have a prefix, so one on the line above belongs to a line that was wrapped.
_ALWAYS_PREFIXED = ("torchrun", "deepspeed")
_SIGNAL_WORDS = {
    "SIGKILL": ("killed", "已杀死"),
    "SIGTERM": ("terminated",),
    "SIGABRT": ("abort", "已放弃"),
    "SIGHUP": ("hangup",),
    "SIGINT": ("interrupt",),
    "SIGSEGV": ("segmentation", "段错误"),
    "SIGBUS": ("bus", "总线错误"),
    "SIGILL": ("illegal", "非法指令"),
    "SIGFPE": ("floating",),
}
# A shell exits with 128 + the signal, and a launcher that passes -9 to exit() with 247.
_CONVENTIONS = {128 + number: number for number in (1, 2, 4, 6, 7, 8, 9, 11, 15)} | {
    256 - number: number for number in (6, 7, 9, 11, 15)
}
# Scripts kill these as a matter of course, and the shell reports that too.
_HELPERS = re.compile(r"(?:\S*/)?(?:sleep|tail|tee|watch|top|nvidia-smi|tensorboard|ssh|dmesg)\b")

Found = tuple[re.Match[str], dict[str, str]]


def find_clues(text: str, not_after: float, formats: list[Format] = FORMATS) -> list[Clue]:
    """In the order of the text. `not_after` dates the lines that have no year."""
    taken = bytearray(len(text))
    found = []
    for row in formats:
        for match, values in deque(matches(row, text), _MOST_OF_A_ROW):
            start, end = match.span()
            if taken.find(1, start, end) < 0:
                taken[start:end] = b"\1" * (end - start)
                found.append((row, match, values))
    found.sort(key=lambda each: each[1].start())
    # A full date in the log is a better guide to the year than the age of the file.
    dated = [read_prefix(values["time"], 0)[0] for _, _, values in found if "time" in values]
    not_after = max((each.utc for each in dated if each), default=not_after)
    return [_clue(row, match, values, not_after) for row, match, values in found]


def matches(row: Format, text: str) -> Iterator[Found]:
    for match in row.pattern.finditer(text):
        values: dict[str, str] = dict(row.implied)
        if row.before:
            before = row.before.search(text, max(match.start() - _LOOK_BACK, 0), match.start())
            if not before and row.needs_before:
                continue
            values |= _groups(before) if before else {}
        values |= _groups(match)
        if values.get("status") != "0" and not _HELPERS.match(values.get("command", "")):
            yield match, values


def _groups(match: re.Match[str]) -> dict[str, str]:
    return {name: value for name, value in match.groupdict().items() if value is not None}


def _clue(row: Format, match: re.Match[str], values: dict[str, str], not_after: float) -> Clue:
    prefix = match.string[max(match.start() - _LOOK_BACK, 0) : match.start()]
    if row.source not in _ALWAYS_PREFIXED:
        prefix = prefix.rpartition("\n")[2]
    stamp, reporter = read_prefix(values.pop("time", prefix), not_after)

    def number(name: str) -> int | None:
        return int(values.pop(name)) if name in values else None

    code, signal = number("status"), _signal(values.pop("signal", ""))
    if code is not None:
        code, signal = (None, _signal(str(-code))) if code < 0 else (code, _CONVENTIONS.get(code))
    return Clue(
        row.source,
        row.kind,
        *match.span(),
        text=quotation(match[0]),
        survivable=row.survivable,
        stamp=stamp,
        host=values.pop("host", None),
        reporter=reporter if row.source in ("torchrun", "mp.spawn") else None,
        pid=number("pid") or None,  # Open MPI prints 0
        rank=number("rank"),
        local_rank=number("local_rank"),
        code=code,
        signal=signal,
        facts={name: quotation(value) for name, value in values.items()},
    )


def _signal(word: str) -> int | None:
    if word.isdigit():
        return int(word) if 0 < int(word) <= Signals.SIGRTMAX else None
    spoken = (name for name, words in _SIGNAL_WORDS.items() if word.lower().startswith(words))
    known = Signals.__members__.get(next(spoken, word))
    return known.value if known else None
