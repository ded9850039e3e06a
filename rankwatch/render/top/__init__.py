"""One frame of `rankwatch top`, as lines of text with tones."""

from datetime import datetime

from rankwatch.model.listings import RankRow
from rankwatch.model.messages import msg, plural
from rankwatch.model.record import Record
from rankwatch.render.language import translate
from rankwatch.render.layout import clip, columns, series, wrap
from rankwatch.render.top.jobs import JobView, Line, is_troubled, jobs_of
from rankwatch.render.top.rank_table import RankTable

# What stays longest on a short screen comes first.
_TROUBLE, _WORST_RANK, _DETAIL, _HEALTHY_JOB, _HEALTHY_DETAIL, _TROUBLED_RANK, _HEALTHY_RANK = (
    range(7)
)
_WORST_RANKS = 3


class Reading(Record):
    rows: list[RankRow]
    time: str
    from_store: bool = False
    problem: str | None = None  # why there is no newer one


class _Entry:
    """A line of a job. On a short screen, those of the lowest `order` stay."""

    def __init__(self, order: int, line: Line, rank: RankRow | None = None) -> None:
        self.order, self.line, self.rank = order, line, rank


def render_frame(reading: Reading, width: int, height: int | None, unicode: bool) -> list[Line]:
    """With no `height` it has every rank, and is not live."""
    jobs = jobs_of(reading.rows, reading.time)
    top = [_title(reading, jobs, is_live=height is not None)]
    if reading.problem:
        problem = wrap(msg("Not up to date: {problem}", problem=reading.problem), width=width)
        top += [[(line, "bad")] for line in problem[:2]]
    if jobs:
        table = RankTable([row for job in jobs for row in job.ranks], reading.time, width, unicode)
        top.append(table.header)
        blocks = [_entries(job, table, width) for job in jobs]
        lines = top + _fitted(blocks, None if height is None else height - len(top))
    else:
        idle = msg("No jobs are running.")
        if reading.from_store:
            idle = msg("No jobs are running under `rankwatch run`.")
        lines = [*top, [], [(idle, "")]]
    return [_cropped(line, width) for line in lines[:height]]


def _title(reading: Reading, jobs: list[JobView], is_live: bool) -> Line:
    clock = datetime.fromisoformat(reading.time).astimezone().strftime("%H:%M:%S")
    ranks = sum(len(job.ranks) for job in jobs)
    facts = [clock, series([_jobs(len(jobs)), _ranks(ranks)])]
    facts += [msg("no daemon: from your store")] * reading.from_store + [msg("q quits")] * is_live
    return [("rankwatch", "strong"), ("".join(f"  {translate(each)}" for each in facts), "")]


def _entries(job: JobView, table: RankTable, width: int) -> list[_Entry]:
    first, detail = (_TROUBLE, _DETAIL) if job.is_troubled else (_HEALTHY_JOB, _HEALTHY_DETAIL)
    entries = [_Entry(first, []), _Entry(first, job.heading())]
    for note, tone in job.notes():
        entries += [_Entry(first, [(line, tone)]) for line in wrap(note, "  ", width=width)]
    entries += [_Entry(detail, line) for line in job.limit_lines()]
    for index, row in enumerate(job.ranks):
        order = _HEALTHY_RANK + index  # so that jobs share what room is left
        if is_troubled(row, job.now):
            order = _WORST_RANK if index < _WORST_RANKS else _TROUBLED_RANK
        entries.append(_Entry(order, table.line(row), row))
    return entries


def _fitted(blocks: list[list[_Entry]], room: int | None) -> list[Line]:
    entries = [each for block in blocks for each in block][1:]
    if room is None or len(entries) <= room:
        return [each.line for each in entries]
    entries = [each for each in entries if each.line]
    if len(entries) <= room:
        return [each.line for each in entries]
    kept = set(sorted(entries, key=lambda each: each.order)[: max(room - 1, 0)])
    ranks = [each for each in entries if each.rank and each not in kept]
    jobs = sum(kept.isdisjoint(block) for block in blocks)
    troubled = sum(each.order < _HEALTHY_RANK for each in ranks)
    lines = plural(len(entries) - len(kept), "{count} line", "{count} lines")
    hidden = _ranks(len(ranks)) if ranks else lines
    if troubled:
        hidden = msg("{ranks} ({number} in trouble)", ranks=hidden, number=f"{troubled:,}")
    if jobs:
        hidden = msg("{ranks} and {jobs}", ranks=hidden, jobs=_jobs(jobs))
    text = msg("{things} hidden; --once prints all", things=hidden)
    footer: Line = [(text, "warning" if troubled else "label")]
    return [*(each.line for each in entries if each in kept), footer]


def _cropped(line: Line, width: int) -> Line:
    """Also spells out whatever in a job's text is not printable."""
    cropped: Line = []
    for text, tone in line:
        shown = clip(text, max(width, 3))
        if columns(shown) > width:
            break
        cropped.append((shown, tone))
        width -= columns(shown)
    return cropped


def _jobs(count: int) -> str:
    return plural(count, "{count} job", "{count} jobs")


def _ranks(count: int) -> str:
    return plural(count, "{count} rank", "{count} ranks")
