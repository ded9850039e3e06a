"""A report as one screen: the answer, then the numbers, then what to change."""

from __future__ import annotations

import time

from rankwatch.model.report import Report
from rankwatch.model.text import duration, printable, seconds_between, timestamp
from rankwatch.render.colour import paint_start, plain
from rankwatch.render.explanation import LABEL_WIDTH, explain
from rankwatch.render.layout import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint

_SCREEN = 24
# How many rows of each section stay, where the answer would not fit on the screen.
_FIRST_TO_GO = [
    ("Slow", 0),
    ("Warned", 0),
    ("Clocks", 0),
    ("Then", 1),
    ("Files", 1),
    ("Not", 1),
    ("Basis", 1),
    ("Sender", 1),
    ("Output", 2),
    ("Then", 0),
    ("Files", 0),
    ("Memory", 3),
    ("Others", 2),
    ("Links", 1),
    ("GPU", 1),
    ("Not", 0),
    ("Also", 0),
]
# The same, where that is not enough, as with many nodes.
_NEXT_TO_GO = [
    ("Again", 0),
    ("Core", 0),
    ("Left", 1),
    ("Others", 0),
    ("Stacks", 4),
    ("Doing", 2),
    ("GPU", 0),
    ("Basis", 0),
    ("Unknown", 1),
    ("Memory", 2),
    ("Nodes", 4),
    ("Output", 1),
    ("Left", 0),
    ("Nodes", 2),
]


def render_answer(report: Report, paint: Paint = plain, postscript: str | None = None) -> str:
    told = explain(report)
    told.postscript += filter(None, [postscript])
    lines = [line for each in told.preface for line in wrap(each)] + [""] * bool(told.preface)
    lines += [paint(line, "strong") for line in wrap(told.summary)]
    last = []
    if told.advice:
        advice = wrap("Try: " + " ".join(told.advice), rest="")
        last = ["", *paint_start(advice, "Try:", "good", paint)]
    last += [line for each in told.postscript for line in wrap(each)]
    sections = told.sections
    if told.when:
        lines += wrap(told.when)
        sections = _fitted(sections, _SCREEN - len(lines) - len(last))
    return "\n".join(lines + _table(sections, paint) + last)


def which_job(report: Report) -> str | None:
    """Says which job the answer is about, how long ago that was, and whether a newer one runs."""
    job, root, newer = report.job, report.root_cause, report.newer_job
    if not job.started:
        return None
    now = timestamp(time.time_ns())
    what, when = ("failed", root.time) if root and root.time else ("started", job.started)
    age = seconds_between(when, now)
    name = f" ({'Slurm ' * (not job.pod)}{printable(job.names[-1])})" if job.names else ""
    text = f"Job {job.id}{name} {what} {duration(age) if age >= 120 else 'under 2 min'} ago."
    if newer:
        text += f" A newer job is running: rankwatch why --job {newer.job}"
    return text


def _fitted(sections: dict[str, list[str]], room: int) -> dict[str, list[str]]:
    sections = dict(sections)
    for label, kept in _FIRST_TO_GO + _NEXT_TO_GO:
        if label in sections and len(_table(sections, plain)) > room:
            sections[label] = sections[label][:kept]
    return sections


def _table(sections: dict[str, list[str]], paint: Paint) -> list[str]:
    lines = [""] if any(sections.values()) else []
    for label, rows in sections.items():
        rest = " " * (LABEL_WIDTH + 2 * (label in ("Memory", "Then", "Nodes")))
        for index, row in enumerate(rows):
            heading = f"  {label}" if index == 0 else ""
            wrapped = wrap(row, heading.ljust(LABEL_WIDTH), rest)
            lines += paint_start(
                wrapped, heading, "warning" if label == "Unknown" else "label", paint
            )
    return lines
