"""Reads the training step from a job's output."""

import re

from rankwatch.model.remains import Progress

_BAR = re.compile(r"(?P<label>.{0,80}?)(?:\d+%\|[^|]*\||━+[╸╺]?━*) *(\d{1,12})/(\d{1,12}) ")
_STATED = re.compile(
    r"(?<![\w/-])(?<!per )(?:global.?)?(?:step|iter|iteration)['\"]?\s*[:=#]?\s*\[?\s*"
    r"(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\d.]*[\d%]|\.\d)(?:\s*/\s*(\d{1,12}))?",
    re.I,
)
_OTHER_WORK = re.compile(
    r"load|fetch|map\b|filter|token|generat|writ|sav|shard|materializ|eval|valid|test|predict"
    r"|sanity|resolv|extract|warm",
    re.I,
)
# tqdm moves the cursor back up after drawing an inner bar, such as Trainer's for evaluation.
_INNER_BAR = "\x1b[A"
_MAX_LINE = 400


def step_in(text: str, time: int) -> Progress | None:
    """`text` is one line, or one drawing of a progress bar."""
    if _INNER_BAR in text:
        return None
    text = text[:_MAX_LINE]
    if "/" in text and (bar := _BAR.match(text)):
        if _OTHER_WORK.search(bar["label"]):
            return None
        if "epoch" not in bar["label"].lower() or not _STATED.search(text, bar.end()):
            return Progress(time, int(bar[2]), int(bar[3]))
    stated = _STATED.search(text)
    if not stated or _OTHER_WORK.search(text, 0, stated.start()):
        return None
    return Progress(time, int(stated[1].replace(",", "")), int(stated[2]) if stated[2] else None)
