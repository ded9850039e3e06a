"""Reads a launcher's output, in whatever shape it was saved."""

import time

from rankwatch.model.logs import Log
from rankwatch.sources.logs.lines import find_clues, find_progress
from rankwatch.sources.logs.reader import read_excerpt
from rankwatch.sources.logs.tracebacks import find_crash_stacks, find_tracebacks

__all__ = ["read_log"]


def read_log(path: str) -> Log:
    """Reads and parses a log; `-` is standard input. Raises BadRequest if it cannot be read."""
    text, modified = read_excerpt(path)
    clues = find_clues(text, modified or time.time())
    tracebacks = find_tracebacks(text)
    explained = [(clue.start, clue.end) for clue in clues]
    explained += [(traceback.start, traceback.end) for traceback in tracebacks]
    progress = find_progress(text, explained)
    return Log(text, clues, tracebacks, find_crash_stacks(text), progress, modified)
