"""Writes text in any locale."""

from __future__ import annotations

import sys

from rankwatch.model.record import to_plain
from rankwatch.model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO


def show(text: str, stream: TextIO | None) -> None:
    if stream:
        encoding = stream.encoding or "ascii"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


def tell(text: str) -> None:
    """On stderr, whose reader may have gone."""
    try:  # noqa: SIM105 (contextlib takes a while to import)
        show(text, sys.stderr)
    except OSError:
        pass


def complain(problem: str) -> None:
    tell(f"rankwatch: {printable(problem)}")


def as_json(value: object) -> str:
    import json

    return json.dumps(to_plain(value), indent=2)
