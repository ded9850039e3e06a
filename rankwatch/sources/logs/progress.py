"""Finds the signs that a job went on, which tell a failure from an error that was survived."""

import re

from rankwatch.model.logs import Progress

# Stands for what was left out of a long log.
GAP = "[output that rankwatch skipped]"
_WEIGHT_OF_A_GAP = 100
_SIGN = re.compile(
    r"(?P<bar>\d \[\d+:\d\d)"
    r"|(?<![a-z-])(?:(?P<step>step|iter(?:ation)?|batch)|(?P<epoch>epoch)|(?P<loss>loss))"
    r"""['"]?[\s:=#\[(]{1,4}\d"""
    r"|(?P<end>(?:training|run|job) (?:is )?(?:completed?|finished|done)|exits successfully"
    r"|^(?:all )?(?:done|finished)\b|successfully finished"
    r"|\b(?:retrying|continuing|skipping|saved)\b)",
    re.IGNORECASE | re.MULTILINE,
)
# Summaries that are printed at exit, after the error.
_AT_EXIT = re.compile(r"wandb:|COMET |\[neptune\]")
_WORTH_READING = 1 << 12
_PLENTY = 16
_LINE = 200


def find_progress(text: str, explained: list[tuple[int, int]]) -> list[Progress]:
    """Between the `explained` spans, and after each only until it is plain that the job went on."""
    found: list[Progress] = []
    spans = sorted(explained)
    position = 0
    for (_, end), (stop, _) in zip(spans, [*spans[1:], (len(text), 0)], strict=False):
        position = max(position, end)
        while position < stop:
            signs = _signs(text, position, min(position + _WORTH_READING, stop))
            found += signs
            position = stop if len(signs) > _PLENTY else min(position + _WORTH_READING, stop)
    if (gap := text.find(GAP)) >= 0:
        found.append(Progress(gap, _WEIGHT_OF_A_GAP))
    return sorted(found, key=lambda each: each.start)


def _signs(text: str, start: int, end: int) -> list[Progress]:
    """One for each line. Where line breaks were lost, a kind of sign that recurs begins one."""
    lines: list[tuple[int, set[str | None]]] = []
    for sign in _SIGN.finditer(text, start, end):
        at = sign.start()
        if _AT_EXIT.search(text[max(at - _LINE, 0) : at].rpartition("\n")[2]):
            continue
        if not lines or sign.lastgroup in lines[-1][1] or "\n" in text[lines[-1][0] : at]:
            lines.append((at, set()))
        lines[-1][1].add(sign.lastgroup)
    return [Progress(at, 1 if "bar" in kinds else 2) for at, kinds in lines]
