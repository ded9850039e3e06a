"""A report as one screen: the answer, then the numbers, then what to change."""

from __future__ import annotations

import time

from rankwatch.model.messages import join, msg
from rankwatch.model.report import Report
from rankwatch.model.text import duration, printable, seconds_between, timestamp
from rankwatch.render.colour import paint_start, plain
from rankwatch.render.explanation import LABELS, Explanation, explain, is_uneventful
from rankwatch.render.language import translate
from rankwatch.render.layout import LABEL_WIDTH, pad, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint

_SCREEN = 24
_BRIEF = -1  # the section's shorter form
# How many rows of each section stay, where the answer would not fit on the screen.
_FIRST_TO_GO = [
    ("Slowdown", 0),
    ("Warning", 0),
    ("Clocks", 0),
    ("Sender", 3),
    ("Meanwhile", _BRIEF),
    ("Stacks", _BRIEF),
    ("Worker", _BRIEF),
    ("Later", 1),
    ("Files", 1),
    ("Stack", _BRIEF),
    ("Ruled out", 1),
    ("Evidence", 1),
    ("Sender", 1),
    ("Output", 2),
    ("Later", 0),
    ("Files", 0),
    ("Memory", 3),
    ("Meanwhile", 2),
    ("Network", 1),
    ("GPU", 1),
    ("Ruled out", 0),
    ("Also", 0),
]
# The same, where that is not enough, as with many nodes.
_NEXT_TO_GO = [
    ("History", 0),
    ("Core dump", 0),
    ("Leftovers", 1),
    ("Meanwhile", 0),
    ("Stacks", 4),
    ("GPU", 0),
    ("Evidence", 0),
    ("Unknown", 1),
    ("Memory", 2),
    ("Nodes", 4),
    ("Output", 1),
    ("Leftovers", 0),
    ("Nodes", 2),
]


def render_answer(report: Report, paint: Paint = plain, postscript: str | None = None) -> str:
    told = explain(report)
    told.postscript += filter(None, [postscript])
    lines = [line for each in told.preface for line in wrap(each)] + [""] * bool(told.preface)
    lines += [paint(line, "strong") for line in wrap(told.summary)]
    last = []
    if told.advice:
        label = msg("Try:")
        advice = wrap(join([label, *map(translate, told.advice)]), rest="")
        last = ["", *paint_start(advice, label, "good", paint)]
    last += [line for each in told.postscript for line in wrap(each)]
    sections = told.sections
    if told.when:
        lines += wrap(told.when)
        sections = _fitted(told, _SCREEN - len(lines) - len(last))
    return "\n".join(lines + _table(sections, paint) + last)


def which_job(report: Report) -> str | None:
    """Says which job the answer is about, how long ago that was, and whether a newer one runs."""
    job, root, newer = report.job, report.root_cause, report.newer_job
    if not job.started:
        return None
    # The summary of an uneventful job has its id already.
    name: str = msg("The job") if is_uneventful(report) else msg("Job {id}", id=job.id)
    if job.names:
        alias = f"{'Slurm ' * (not job.pod)}{printable(job.names[-1])}"
        name = msg("{name} ({details})", name=name, details=alias)
    failed = root.time if root else None
    seconds = seconds_between(failed or job.started, timestamp(time.time_ns()))
    age = duration(seconds) if seconds >= 120 else msg("under 2 min")
    if failed:
        text = msg("{job} failed {duration} ago.", job=name, duration=age)
    else:
        text = msg("{job} started {duration} ago.", job=name, duration=age)
    if not newer:
        return text
    return join([text, msg("A newer job is running: rankwatch why --job {id}", id=newer.job)])


def _fitted(told: Explanation, room: int) -> dict[str, list[str]]:
    sections = dict(told.sections)
    for label, kept in _FIRST_TO_GO + _NEXT_TO_GO:
        if label in sections:
            if len(_table(sections, plain)) <= room:
                break
            sections[label] = told.brief[label] if kept == _BRIEF else _cut(sections[label], kept)
    return sections


def _cut(rows: list[str], kept: int) -> list[str]:
    """An indented row goes with the one above it, so that no stack loses the user's own line."""
    while 0 < kept < len(rows) and rows[kept].startswith(" "):
        kept += 1
    return rows[:kept]


def _table(sections: dict[str, list[str]], paint: Paint) -> list[str]:
    lines = [""] if any(sections.values()) else []
    for label, rows in sections.items():
        rest = " " * (LABEL_WIDTH + 2 * (label in ("Memory", "Later", "Nodes")))
        for index, row in enumerate(rows):
            heading = f"  {translate(LABELS[label])}" if index == 0 else ""
            wrapped = wrap(row, pad(heading, LABEL_WIDTH), rest)
            lines += paint_start(
                wrapped, heading, "warning" if label == "Unknown" else "label", paint
            )
    return lines
