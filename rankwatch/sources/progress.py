"""Reads the training step from a job's output, with patterns that cannot backtrack far."""

import re

from rankwatch.model.remains import Progress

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


def step_in(text: str, time: int) -> Progress | None:
    """`text` is one line, or one drawing of a progress bar."""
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
