"""Writes text in any locale, and says where colour is welcome."""

from __future__ import annotations

import os
import sys

from rankwatch.model.errors import BadRequest, RankwatchError
from rankwatch.model.messages import msg
from rankwatch.model.record import to_plain
from rankwatch.model.text import printable
from rankwatch.render.colour import coloured, plain
from rankwatch.render.language import translate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO

    from rankwatch.render.colour import Paint

# The latest. `run` shares stderr with its job, and tells the engine which lines were its own.
complaints: list[str] = []


def is_screen(stream: TextIO | None) -> bool:
    """Whether it is a terminal that understands escapes."""
    return bool(stream and stream.isatty() and os.environ.get("TERM", "") not in ("", "dumb"))


def paint_for(stream: TextIO | None) -> Paint:
    return coloured if is_screen(stream) and not os.environ.get("NO_COLOR") else plain


def terminal_width() -> int:
    try:
        return os.get_terminal_size().columns or 80
    except OSError:
        return 200


def show(text: str, stream: TextIO | None) -> None:
    if stream:
        text, encoding = translate(text), stream.encoding or "ascii"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
        except OSError as error:
            if stream is not sys.stdout:
                raise
            # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if isinstance(error, BrokenPipeError):
                raise
            raise BadRequest(
                msg("cannot write the output: {reason}", reason=error.strerror)
            ) from None


def tell(text: str) -> None:
    """Prints on stderr, even if its reader has gone."""
    try:  # noqa: SIM105 (contextlib takes a while to import)
        show(text, sys.stderr)
    except OSError:
        pass


def complain(problem: str) -> None:
    try:  # noqa: SIM105 (contextlib takes a while to import)
        problem = translate(problem)
    except Exception:  # `run` has to start its command, even if no catalogue can be opened
        pass
    line = f"rankwatch: {printable(problem)}"
    note_own_line(line[:1000])
    tell(line)


def note_own_line(line: str) -> None:
    complaints[:] = [*complaints[-7:], line]


def describe_error(error: Exception) -> str:
    """Returns the reason for a line on stderr. An unforeseen error is named by its type too."""
    is_foreseen = isinstance(error, RankwatchError | OSError)
    text = at_most(str(error), 500)
    return text if is_foreseen else f"{type(error).__name__}: {text}"


def at_most(text: str, length: int) -> str:
    """Like a slice, but a message that fits stays one."""
    return text if len(text) <= length else text[:length]


def as_json(value: object, indent: int | None = 2) -> str:
    import json

    return json.dumps(to_plain(value), indent=indent)
