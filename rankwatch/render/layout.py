"""Fits text to a terminal, where a CJK character is two columns wide."""

from rankwatch.model.text import printable

WIDTH = 80
# Of a table's last column.
NARROWEST = 12


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 1 + (east_asian_width(char) in "WF") for char in text)


def clip(text: str, width: int) -> str:
    text = printable(text)
    return text if columns(text) <= width else _head(text, width - 3) + "..."


def wrap(text: str, first: str = "", rest: str | None = None) -> list[str]:
    """`first` and `rest` are the indents; a word too long for a line is split."""
    rest = " " * len(first) if rest is None else rest
    lines, indent, line = [], first, None
    for word in printable(text).split(" "):
        if line is not None and columns(f"{indent}{line} {word}") <= WIDTH:
            line += f" {word}"
            continue
        if line is not None:
            lines.append(indent + line)
            indent = rest
        while columns(indent + word) > WIDTH:
            head = _head(word, WIDTH - columns(indent))
            lines.append(indent + head)
            word, indent = word[len(head) :], rest
        line = word
    return [*lines, (indent + (line or "")).rstrip()]


def table(header: list[str], rows: list[list[str]], width: int) -> str:
    """Only the last column is clipped."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(columns(row[index]) for row in cells) for index in range(len(header) - 1)]
    room = max(width - sum(widths) - 2 * len(widths), NARROWEST)
    lines = []
    for row in cells:
        padded = [
            cell + " " * (size - columns(cell)) for cell, size in zip(row, widths, strict=False)
        ]
        lines.append("  ".join([*padded, clip(row[-1], room)]).rstrip())
    return "\n".join(lines)


def _head(text: str, width: int) -> str:
    text = text[:width]
    while columns(text) > width:
        text = text[:-1]
    return text
