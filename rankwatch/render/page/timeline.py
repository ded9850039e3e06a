"""The order of events."""

from datetime import datetime

from rankwatch.model.folding import some_ranks
from rankwatch.model.messages import msg, plural
from rankwatch.model.report import Finding, Report
from rankwatch.model.text import duration, seconds_between, sentence
from rankwatch.render.language import translate
from rankwatch.render.later_events import how_it_ended
from rankwatch.render.page.markup import Markup, joined, tag

_MOST_ROWS = 40


class _Event:
    def __init__(self, time: str | None, text: str, is_root: bool = False) -> None:
        self.time, self.text, self.is_root = time, text, is_root


def timeline(report: Report) -> Markup:
    events = _of_the_job(report) + _of_findings(report)
    events.sort(key=lambda each: (not each.time, each.time or ""))
    root_at = next((at for at, each in enumerate(events) if each.is_root), 0)
    # After many restarts, the last attempt is the one that matters.
    first = max(min(root_at - _MOST_ROWS // 2, len(events) - _MOST_ROWS), 0)
    shown = events[first : first + _MOST_ROWS]
    origin = report.root_cause.time if report.root_cause else None
    rows, day = [], None
    for event in shown:
        moment = datetime.fromisoformat(event.time).astimezone() if event.time else None
        clock = moment.strftime("%H:%M:%S.%f")[:-3] if moment else msg("not known")
        date = tag("div", str(moment.date())) if moment and moment.date() != day else ""
        day = moment.date() if moment else day
        rows.append(
            tag(
                "tr",
                tag("td", date, clock, class_="time"),
                tag(
                    "td",
                    msg("root cause") if event.is_root else _offset(origin, event.time),
                    class_="time",
                ),
                tag("td", event.text),
                class_="root" if event.is_root else None,
            )
        )
    left_out = len(events) - len(shown)
    more = plural(left_out, "{count} more is in why --json.", "{count} more are in why --json.")
    note = tag("p", more, class_="quiet") if left_out else ""
    return joined(tag("table", tag("tbody", *rows)), note) if rows else Markup()


def _offset(origin: str | None, time: str | None) -> str:
    if not origin or not time or origin == time:
        return ""
    seconds = seconds_between(origin, time)
    return f"{'+' if seconds > 0 else '-'}{translate(duration(abs(seconds)))}"


def _of_the_job(report: Report) -> list[_Event]:
    job, root = report.job, report.root_cause
    start = msg("The job started: {program}.", program=job.program)
    events = [_Event(job.started, start)] if job.started else []
    events += [
        _Event(each.time, msg("Warning: {summary}", summary=each.summary)) for each in job.warnings
    ]
    if (stall := job.stall or job.waiting) and not (root and root.time == stall.since):
        events.append(_Event(stall.since, stall.summary))
    events += [_Event(job.slow.since, job.slow.summary)] if job.slow else []
    errors = {
        (error.time, gpu.pci if gpu.index is None else gpu.index, error.meaning): None
        for finding in report.findings
        for gpu in finding.gpus
        for error in gpu.errors
    }
    return events + [
        _Event(time, msg("{name}: {text}", name=f"GPU {gpu}", text=meaning))
        for time, gpu, meaning in errors
    ]


def _of_findings(report: Report) -> list[_Event]:
    """Those that ended alike share a row, at the time of the first."""
    root = report.root_cause
    groups: dict[object, list[Finding]] = {}
    for each in report.findings:
        if each.cause != "running":
            raised = each.exception and each.exception.type
            kind = (each.role, each.attempt, each.cause, each.signal, raised, each.caused_by)
            groups.setdefault(each.id if root and each.id == root.id else kind, []).append(each)
    events = []
    for first, *others in groups.values():
        is_root = bool(root and first.id == root.id)
        time = first.time or (first.exit.time if first.exit else None)
        events.append(_Event(time, joined(first.summary, _likewise(time, others)), is_root))
        end = first.exit
        if is_root and time and end and end.time and seconds_between(time, end.time) >= 0.1:
            text = msg("{process} {predicate}", process=first.name, predicate=how_it_ended(end))
            events.append(_Event(end.time, sentence(msg("{text}.", text=text))))
    return events


def _likewise(since: str | None, others: list[Finding]) -> str:
    if not others:
        return ""
    role, ranks = others[0].role, [each.rank for each in others if each.rank is not None]
    if role == "rank" and len(ranks) == len(others):
        who = some_ranks(ranks)
    elif role == "worker":
        who = plural(len(others), "{count} more worker", "{count} more workers")
    elif role == "launcher":
        who = plural(len(others), "{count} more launcher", "{count} more launchers")
    else:
        who = plural(len(others), "{count} more rank", "{count} more ranks")
    text = msg("The same for {processes}.", processes=who)
    if since and (last := max((each.time for each in others if each.time), default=None)):
        span = duration(seconds_between(since, last))
        text = msg("The same for {processes}, within {duration}.", processes=who, duration=span)
    return tag("div", text, class_="quiet")
