"""Reads a launcher's output, in whatever shape it was saved."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from rankwatch.model.logs import REPEATS, Log
from rankwatch.model.messages import msg
from rankwatch.sources.logs.dump_files import MOST_DUMPS, is_dump, read_dump_file
from rankwatch.sources.logs.files import list_logs
from rankwatch.sources.logs.lines import MOST_OF_A_ROW, find_clues, find_progress
from rankwatch.sources.logs.reader import UnreadableLog, read_excerpt, read_text
from rankwatch.sources.logs.repeats import Skimmer, speakers_in, waits_in
from rankwatch.sources.logs.tracebacks import MOST_TRACEBACKS, find_crash_stacks, find_tracebacks
from rankwatch.sources.logs.waits import find_waits

__all__ = ["read_excerpt", "read_log", "read_logs"]

_ALL_READ = 64
_ENDING = 1 << 17


def read_log(path: str) -> Log:
    """Reads and parses a log; `-` is standard input. Raises BadRequest if it cannot be read."""
    excerpt = read_text(path)
    text, modified = excerpt.text, excerpt.modified
    clues = find_clues(text, modified or time.time())
    tracebacks = find_tracebacks(text)
    explained = [(clue.start, clue.end) for clue in clues]
    explained += [(traceback.start, traceback.end) for traceback in tracebacks]
    waits, mark = find_waits(text), -1
    for stretch in excerpt.waits:
        mark = text.find(REPEATS, mark + 1)
        waits += [(mark, wait) for wait in stretch]
    most = max(Counter((clue.source, clue.kind) for clue in clues).values(), default=0)
    return Log(
        text,
        clues,
        tracebacks,
        find_crash_stacks(text),
        find_progress(text, explained),
        modified,
        waits=waits,
        path=path,
        skipped=excerpt.skipped,
        repeats=excerpt.repeats,
        speakers=list(excerpt.speakers),
        has_too_many=most >= MOST_OF_A_ROW or len(tracebacks) >= MOST_TRACEBACKS,
    )


def read_logs(paths: list[str]) -> Iterator[Log]:
    """Yields a log for each file, and for each in a folder. One that was not read says why."""
    files = list_logs(paths)
    for path in files.passed_over:
        yield _unread(path, msg("not named like a log"))
    chosen, skimmer = [*files.named, *files.found], Skimmer()
    dumps = dict.fromkeys(sorted(filter(is_dump, chosen), key=_modified, reverse=True))
    for index, path in enumerate(dumps):
        yield read_dump_file(path) if index < MOST_DUMPS else _unread(path, msg("too many dumps"))
    chosen = [path for path in chosen if path not in dumps]
    if len(chosen) > _ALL_READ:
        chosen.sort(key=_modified, reverse=True)  # so that an earlier run's are the repeats
    named = set(files.named)
    for path in chosen:
        ending = _ending_of(path) if len(chosen) > _ALL_READ else b""
        if ending and not skimmer.is_news(ending):
            waits = [(0, wait) for wait in waits_in(ending)]
            log = Log("", [], [], [], [], _modified(path), waits, path, repeats=len(ending))
            yield log.replace(speakers=list(speakers_in(ending)))
            continue
        try:
            yield read_log(path)
        except UnreadableLog as error:
            if len(chosen) + len(dumps) == 1 or (path in named and not os.path.exists(path)):
                raise
            yield _unread(path, error.reason)


def _unread(path: str, why: str) -> Log:
    return Log("", [], [], [], [], path=path, unread=why)


def _modified(path: str) -> float:
    with suppress(OSError):
        return os.stat(path).st_mtime
    return 0.0


def _ending_of(path: str) -> bytes:
    """Return the last whole lines of a regular file. Reading it in full tells of any error."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            if file.seek(max(os.fstat(file.fileno()).st_size - _ENDING, 0)):
                file.readline(_ENDING // 2)
            return file.read(_ENDING)
    return b""
