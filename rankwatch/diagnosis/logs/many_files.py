"""Joins the last failures of several files that are of one run, such as those of its nodes."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from rankwatch.diagnosis.logs.errors import with_chains
from rankwatch.diagnosis.logs.last_failure import Episode
from rankwatch.diagnosis.logs.with_dumps import with_dumps
from rankwatch.model.dumps import Dump
from rankwatch.model.logs import Clue, Log, LogTraceback, Stamp, quotation
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.text import size

Spanned = TypeVar("Spanned", Clue, LogTraceback)

_ONE_RUN = 3600
_STEPS_KEPT = 16
_MARGIN = 1 << 14
_TAIL = 1 << 10
_IN_A_TRACEBACK = re.compile(r'(?:Traceback \(most|File "\S+", line \d)(?:.*\n){0,3}.*\Z')
_NAN = re.compile(r"(?:loss|grad.norm)['\"]?[:= ]{1,3}['\"]?nan\b", re.IGNORECASE)
_RUN_IN_A_NAME = re.compile(r"slurm[-_.](\d+)|/attempt_(\d+)/")
_LOCAL_RANK_IN_A_NAME = re.compile(r"attempt_\d+/(\d{1,4})/std\w+\.log$")


class Reading(NamedTuple):
    """What came of the files."""

    episode: Episode | None  # None if there is no failure
    gaps: list[str]  # sentences on what was not read
    last_error: LogTraceback | None  # that was survived
    is_empty: bool
    is_cut: bool = False  # it ends within a traceback
    ends_in_nan: bool = False


class _Part(NamedTuple):
    """One file's last failure, without the rest of its text."""

    log: Log
    endings: list[Clue]
    stamp: Stamp | None
    last_line: str = ""  # of a file with no failure


def read_last_failure(logs: Iterable[Log]) -> Reading:
    dumps: list[Dump] = []

    def texts() -> Iterator[Log]:
        for log in logs:
            if log.dump:
                dumps.append(log.dump)
            else:
                yield log

    reading = _read_texts(texts())
    if not dumps:
        return reading
    episode, gaps = with_dumps(reading.episode, dumps)
    return reading._replace(episode=episode, gaps=reading.gaps + gaps)


def _read_texts(logs: Iterable[Log]) -> Reading:
    parts: list[_Part] = []
    files: list[Log] = []  # without their text
    only: Episode | None = None
    last_error, is_empty = None, True
    for log in logs:
        if only:
            parts, only = [_part_of(only)], None
        files.append(log.replace(text="", clues=[], tracebacks=[], progress=[], waits=[]))
        if log.unread:
            continue
        episode = Episode(with_chains(_with_rank_of_its_path(log)))
        last_error = next(reversed(episode.log.tracebacks), last_error)
        is_empty = is_empty and not log.text.strip()
        if parts:
            parts.append(_part_of(episode))
        else:
            only = episode
    if only:
        text = only.log.text
        is_whole = last_error and last_error.end > len(text) - _TAIL and text.endswith("\n")
        is_cut = not is_whole and bool(_IN_A_TRACEBACK.search(text[-_TAIL:].rstrip()))
        has_nan = len(_NAN.findall(text[-2 * _TAIL :])) > 1
        episode_or_none = only if only.endings else None
        return Reading(episode_or_none, _gaps(files, []), last_error, is_empty, is_cut, has_nan)
    failed = [each for each in parts if each.endings]
    if not failed:
        return Reading(None, _gaps(files, []), last_error, is_empty)
    run, others = _last_run(parts, max(failed, key=_recency))
    return Reading(_joined(run), _gaps(files, others), last_error, is_empty)


def _with_rank_of_its_path(log: Log) -> Log:
    """torchrun's --redirects gives each local rank a folder."""
    if not (found := _LOCAL_RANK_IN_A_NAME.search(log.path)):
        return log
    return log.replace(
        tracebacks=[each.replace(local_rank=int(found[1])) for each in log.tracebacks]
    )


def _part_of(episode: Episode) -> _Part:
    log, endings = episode.log, episode.endings
    if not endings:
        sizes = [each.replace(start=0, end=0) for each in log.clues if each.kind == "size"]
        waits = [] if log.text else log.waits
        return _Part(
            log.replace(text="", clues=sizes[-1:], tracebacks=[], progress=[], waits=waits),
            [],
            None,
            quotation(log.text[-_TAIL:].strip().rpartition("\n")[2], 120),
        )
    steps = [each.start for each in log.progress if each.start < endings[0].start][-_STEPS_KEPT:]
    begin = max(episode.start, steps[0] - _MARGIN if len(steps) == _STEPS_KEPT else 0)
    cut = log.replace(
        text=log.text[begin : episode.end],
        clues=[each for each in episode.clues if each.start >= begin or each.kind == "size"],
        tracebacks=[each for each in episode.tracebacks if each.start >= begin],
        crash_stacks=[each for each in log.crash_stacks if begin <= each.start < episode.end],
        progress=[each for each in log.progress if begin <= each.start < episode.end],
        waits=[(begin, each) for each in episode.waits],
    )
    stamp = next((each.stamp for each in endings if each.stamp), None)
    return _Part(_shifted(cut, -begin), [_moved(each, -begin) for each in endings], stamp)


def _recency(part: _Part) -> tuple[int, float, float]:
    runs = _runs_of(part)
    return runs[1] or 0, part.stamp.utc if part.stamp else 0, part.log.modified or 0


def _runs_of(part: _Part) -> list[int | None]:
    """Return the Slurm job and torchrun's attempt, as far as its path names them."""
    found = _RUN_IN_A_NAME.findall(part.log.path)
    return [next((int(each[kind]) for each in found if each[kind]), None) for kind in (0, 1)]


def _last_run(parts: list[_Part], latest: _Part) -> tuple[list[_Part], list[Log]]:
    """Return the parts of the same run as the latest, and the files of other runs."""
    run: list[_Part] = []
    others: list[Log] = []
    blamed: set[tuple[str | None, int | None]] = set()
    for part in sorted(parts, key=lambda each: (each is latest, _recency(each)), reverse=True):
        # A launcher blames once in a run.
        verdicts = {(each.host, each.rank) for each in part.endings if each.kind == "blamed"}
        hosts = {(host, None) for host, _ in verdicts if host and "localhost" not in host}
        again = blamed & (verdicts | hosts) and part.stamp != latest.stamp
        if again or _are_of_different_runs(part, latest):
            others += [part.log] * bool(part.endings)
        else:
            run.append(part)
            blamed |= verdicts | hosts
    run.sort(key=lambda each: (each.stamp.utc if each.stamp else 0, each.log.modified or 0))
    return run, others


def _are_of_different_runs(one: _Part, other: _Part) -> bool:
    pairs = zip(_runs_of(one), _runs_of(other), strict=True)
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return True
    if one.stamp and other.stamp and one.stamp.zoned == other.stamp.zoned:
        return abs(one.stamp.utc - other.stamp.utc) > _ONE_RUN
    return abs((one.log.modified or 0) - (other.log.modified or 0)) > _ONE_RUN and None not in (
        one.log.modified,
        other.log.modified,
    )


def _joined(run: list[_Part]) -> Episode:
    whole = Log("", [], [], [], [])
    endings: list[Clue] = []
    files: list[tuple[int, str]] = []
    texts, offset = [], 0
    for part in run:
        log = _shifted(part.log, offset)
        endings += [_moved(each, offset) for each in part.endings]
        for name in ("clues", "tracebacks", "crash_stacks", "progress", "waits", "speakers"):
            getattr(whole, name).extend(getattr(log, name))
        whole.repeats += log.repeats
        whole.has_too_many |= log.has_too_many
        whole.modified = max(filter(None, (whole.modified, log.modified)), default=None)
        if log.text:
            files.append((offset, log.path))
            texts.append(f"{log.text}\n")
            offset += len(texts[-1])
    episode = Episode(whole.replace(text="".join(texts)), endings, files)
    episode.quiet_files = [(each.log.path, each.last_line) for each in run if each.last_line]
    return episode


def _shifted(log: Log, by: int) -> Log:
    return log.replace(
        clues=[_moved(each, by) for each in log.clues],
        tracebacks=[_moved(each, by) for each in log.tracebacks],
        crash_stacks=[each.replace(start=each.start + by) for each in log.crash_stacks],
        progress=[each.replace(start=each.start + by) for each in log.progress],
        waits=[(start + by, wait) for start, wait in log.waits],
    )


def _moved(span: Spanned, by: int) -> Spanned:
    return span.replace(start=max(span.start + by, 0), end=max(span.end + by, 0))


def _gaps(files: list[Log], other_runs: list[Log]) -> list[str]:
    told: list[str] = []
    if skipped := sum(each.skipped for each in files):
        told.append(msg("{size} far from the last failure and from the end", size=size(skipped)))
    if repeats := sum(each.repeats for each in files):
        told.append(msg("{size} of repeated lines that differ only in numbers", size=size(repeats)))
    if any(each.has_too_many for each in files):
        told.append(msg("the errors in the middle, since there are over a thousand"))
    for why in dict.fromkeys(each.unread for each in files if each.unread):
        told.append(
            msg(
                "{name} ({details})",
                name=_named([each for each in files if each.unread == why]),
                details=why,
            )
        )
    gaps: list[str] = [msg("Not read: {parts}.", parts=join(told, msg("; ")))] if told else []
    return (
        [*gaps, msg("Ignored logs of other runs: {files}.", files=_named(other_runs))]
        if other_runs
        else gaps
    )


def _named(files: list[Log]) -> str:
    first = quotation(os.path.basename(files[0].path), 40)
    return (
        first
        if len(files) == 1
        else plural(
            len(files) - 1,
            "{file} and {count} more file",
            "{file} and {count} more files",
            file=first,
        )
    )
