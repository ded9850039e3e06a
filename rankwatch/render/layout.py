"""Fits text to a terminal, where a CJK character is two columns wide."""

from __future__ import annotations

import re
from functools import reduce

from rankwatch.model.messages import msg
from rankwatch.model.text import printable
from rankwatch.render.colour import plain
from rankwatch.render.language import translate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from rankwatch.render.colour import Paint, Tone

WIDTH = 80
# An answer's rows, and the labels to their left.
LABEL_WIDTH = 13
ROW_WIDTH = WIDTH - LABEL_WIDTH
# Of a table's last column.
NARROWEST = 12
# Chinese has no spaces. Its lines break anywhere, except that punctuation stays with its word.
_CJK = "[\u3000-\u9fff\uff00-\uff60]"
_BESIDE_CJK = (
    rf"(?<=[^（「《(\"'`])(?:(?<={_CJK})|(?={_CJK}))(?=[^，。、；：？！）」》,.;:?!)%\"'`])"
    r"(?![\u4e00-\u9fff][，。；：）])"  # most words have two characters
)
# What may be copied stays on one line, if that is short enough.
_COMMAND = r"`[^`]{1,50}`|rankwatch why --job \S+"


class Words(dict[str, str]):
    """The messages that show ids. An id without one, as from a newer release, shows as itself."""

    def __init__(self, *same_as_their_ids: str, **others: str) -> None:
        super().__init__({str.__str__(each): each for each in same_as_their_ids}, **others)

    def __missing__(self, key: str) -> str:
        return key


def series(facts: Iterable[str]) -> str:
    """With commas between them. Chinese has another comma for those than for a list of names."""
    return reduce(lambda start, last: msg("{facts}, {fact}", facts=start, fact=last), facts)


def columns(text: str) -> int:
    """Returns how many columns of a terminal it takes, in the reader's language."""
    text = translate(text)
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # late, since it is slow to import

    return cell_len(text)


def clip(text: str, width: int) -> str:
    text = printable(translate(text))
    return text if columns(text) <= width else _head(text, width - 3) + "..."


def pad(text: str, width: int) -> str:
    """Like `ljust`, but in columns."""
    text = translate(text)
    return text + " " * (width - columns(text))


def wrap(text: str, first: str = "", rest: str | None = None, width: int = WIDTH) -> list[str]:
    """`first` and `rest` are the indents; a word too long for a line is split."""
    first = translate(first)
    rest = " " * columns(first) if rest is None else rest
    width = max(width, columns(first) + 2, columns(rest) + 2)  # room for any character
    lines, indent, line = [], first, None
    for gap, word in _words(printable(translate(text))):
        if line is not None and columns(f"{indent}{line}{gap}{word}") <= width:
            line += gap + word
            continue
        if line is not None:
            lines.append(indent + line)
            indent = rest
        while columns(indent + word) > width:
            head = _head(word, width - columns(indent))
            lines.append(indent + head)
            word, indent = word[len(head) :], rest
        line = word
    return [*lines, (indent + (line or "")).rstrip()]


def _words(text: str) -> Iterator[tuple[str, str]]:
    """Yields the pieces between which a line may break, each after the space before it."""
    if "`" in text or "--job" in text:
        text = re.sub(_COMMAND, lambda found: found[0].replace(" ", "\0"), text)
    for word in (each.replace("\0", " ") for each in text.split(" ")):
        pieces = [word] if word.isascii() else re.split(_BESIDE_CJK, word)
        yield " ", pieces[0]
        yield from (("", piece) for piece in pieces[1:])


def table(
    header: list[str],
    rows: list[list[str]],
    width: int,
    paint: Paint = plain,
    tones: dict[str, list[Tone]] | None = None,
) -> str:
    """Only the last column is clipped. `tones` has one for each row, by a column's name."""
    cells = [[printable(translate(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(columns(row[index]) for row in cells) for index in range(len(header) - 1)]
    room = max(width - sum(widths) - 2 * len(widths), NARROWEST)
    lines = []
    for number, row in enumerate(cells):
        gaps = [" " * (size - columns(cell)) for cell, size in zip(row, widths, strict=False)]
        shown = [*row[:-1], clip(row[-1], room)]
        for index, name in enumerate(header):
            if number and tones and name in tones:
                shown[index] = paint(shown[index], tones[name][number - 1])
        lines.append("  ".join(map(str.__add__, shown, [*gaps, ""])).rstrip())
    return "\n".join([paint(lines[0], "strong"), *lines[1:]])


def _head(text: str, width: int) -> str:
    """Returns as much of its start as fits."""
    if text.isascii():
        return text[:width]
    from rich.cells import set_cell_size

    # It pads with a space where it would cut a wide character in half.
    head = set_cell_size(text, width)
    return head if text.startswith(head) else head[:-1]
