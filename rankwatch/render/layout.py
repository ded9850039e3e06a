"""Fits text to a terminal, where a CJK character is two columns wide."""

from __future__ import annotations

from rankwatch.model.text import printable
from rankwatch.render.colour import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint, Tone

WIDTH = 80
# Of a table's last column.
NARROWEST = 12


def columns(text: str) -> int:
    """Returns how many columns of a terminal it takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # late, since it is slow to import

    return cell_len(text)


def clip(text: str, width: int) -> str:
    text = printable(text)
    return text if columns(text) <= width else _head(text, width - 3) + "..."


def wrap(text: str, first: str = "", rest: str | None = None, width: int = WIDTH) -> list[str]:
    """`first` and `rest` are the indents; a word too long for a line is split."""
    rest = " " * len(first) if rest is None else rest
    width = max(width, columns(first) + 2, columns(rest) + 2)  # room for any character
    lines, indent, line = [], first, None
    for word in printable(text).split(" "):
        if line is not None and columns(f"{indent}{line} {word}") <= width:
            line += f" {word}"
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


def table(
    header: list[str],
    rows: list[list[str]],
    width: int,
    paint: Paint = plain,
    tones: dict[str, list[Tone]] | None = None,
) -> str:
    """Only the last column is clipped. `tones` has one for each row, by a column's name."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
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
