"""The charts of a job's step time, and of each rank's waiting."""

from rankwatch.model.messages import msg, sentence
from rankwatch.model.report import Report
from rankwatch.model.text import seconds_of
from rankwatch.render.page.chart import COLOURS, PER_CENT, STEP_TIME, Chart, Series, draw
from rankwatch.render.page.markup import Markup, joined, tag

_WAITING = msg(
    "A rank waits in collectives and for its GPU. The one that waits least is the slowest."
)


def pace_charts(report: Report) -> Markup:
    """Nothing, without a history."""
    pace, slow = report.job.pace, report.job.slow
    if not pace or len(pace.points) < 2:
        return Markup()
    times = [seconds_of(each.time) for each in pace.points]
    origin = min(seconds_of(report.job.started or pace.points[0].time), times[0])
    marks: list[tuple[float, str]] = [(seconds_of(slow.since), msg("slow"))] if slow else []
    marks += [(seconds_of(slow.until), msg("recovered"))] if slow and slow.until else []
    blank = Chart("", [], None, marks, origin, origin, times[-1])
    points = list(zip(times, pace.points, strict=True))
    steps = [(at, round(each.step_seconds * 1e6)) for at, each in points if each.step_seconds]
    name = msg("step time") if pace.unit == "step" else msg("time between collectives")
    culprits = slow.ranks if slow else []
    waiting = [
        Series(
            msg("rank {rank}", rank=rank),
            [(at, round(share * 1e4)) for at, each in points for share in each.waiting[n : n + 1]],
            "culprit" if rank in culprits else f"colour-{n % COLOURS}",
        )
        for n, rank in enumerate(pace.ranks)
    ]
    charts = [
        blank._replace(
            title=sentence(name), series=[Series(name, steps, "total")], quantity=STEP_TIME
        )
    ]
    charts = charts * bool(steps) + [
        blank._replace(title=msg("Each rank's waiting"), series=waiting, quantity=PER_CENT)
    ]
    return joined(*map(draw, charts), tag("p", _WAITING, class_="quiet"))
