"""Regular expressions that are compiled at their first use, since most are never needed."""

import re
from collections.abc import Iterator
from functools import cache

Spans = Iterator[tuple[int, int]]

# A repr spells a line break as a letter, a URL a separator as digits, and a colour ends in m.
AFTER_AN_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=[\d\[]m)"


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def lowered(text: str) -> str:
    """Return it in lower case, with every character at the same offset."""
    return text.replace("İ", "i").lower()
