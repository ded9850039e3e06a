"""Colour, which goes on after the layout and so never changes the text."""

from __future__ import annotations

from rankwatch.render.language import translate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Literal, TypeAlias

    Tone: TypeAlias = Literal["", "strong", "label", "good", "warning", "bad"]
    Paint: TypeAlias = Callable[[str, Tone], str]

# Only the terminal's own palette, which suits its background.
_CODES = {"strong": "1", "label": "36", "good": "32", "warning": "33", "bad": "31"}


def plain(text: str, tone: Tone) -> str:
    return text


def coloured(text: str, tone: Tone) -> str:
    """`text` must be printable already."""
    text = translate(text)
    return f"\x1b[{_CODES[tone]}m{text}\x1b[0m" if tone and text.strip() else text


def paint_start(lines: list[str], label: str, tone: Tone, paint: Paint) -> list[str]:
    """For wrapped lines that begin with `label`."""
    label = translate(label)
    return [paint(label, tone) + lines[0][len(label) :], *lines[1:]]
