"""Draws a quantity over time as SVG."""

import math
from typing import NamedTuple

from rankwatch.model.listings import level_at
from rankwatch.model.messages import msg
from rankwatch.render.layout import clip, columns
from rankwatch.render.page.markup import Markup, tag

Curve = list[tuple[float, int]]

COLOURS = 8  # in the style sheet
_WIDTH, _HEIGHT = 800, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 764, 24, 252
# Under a limit that is more times higher than this, every curve would lie flat.
_LIMIT_IN_REACH = 4
_TIME_UNITS = [("days", 86400), ("h", 3600), ("min", 60), ("s", 1)]
_SIZE_UNITS = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)]


class Quantity(NamedTuple):
    name: str
    units: list[tuple[str, int]]  # the largest first


BYTES = Quantity(msg("Memory"), _SIZE_UNITS)
STEP_TIME = Quantity(msg("Pace"), [("s", 1_000_000), ("ms", 1000)])  # in microseconds
PER_CENT = Quantity(msg("Waiting"), [("%", 100)])  # in hundredths of one


class Series(NamedTuple):
    label: str
    curve: Curve
    style: str
    floor: Curve | None = None  # makes it a band


class Chart(NamedTuple):
    title: str
    series: list[Series]
    limit: tuple[int, str] | None
    marks: list[tuple[float, str]]
    origin: float  # the time that is labelled 0
    start: float
    end: float
    quantity: Quantity = BYTES


class _Scale:
    def __init__(self, start: float, end: float, highest: float) -> None:
        self.start, self.span, self.top = start, max(end - start, 0.001), max(highest * 1.08, 1024)

    def x(self, time: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (time - self.start) / self.span, 1)

    def y(self, level: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * max(level, 0) / self.top, 1)


def draw(chart: Chart) -> Markup:
    series = [
        each._replace(curve=curve, floor=each.floor and _since(each.floor, chart.start))
        for each in chart.series
        if (curve := _since(each.curve, chart.start))
    ]
    highest = max((level for each in series for _, level in each.curve), default=0)
    limit = chart.limit if chart.limit and chart.limit[0] <= _LIMIT_IN_REACH * highest else None
    scale = _Scale(chart.start, chart.end, max(highest, limit[0] if limit else 0))
    shapes = [*_level_axis(scale, chart.quantity), *_time_axis(scale, chart.origin)]
    # The culprit last, so that nothing covers it.
    shapes += [
        _shape(each, scale) for each in sorted(series, key=lambda each: each.style == "culprit")
    ]
    shapes += _marks([each for each in chart.marks if chart.start <= each[0] <= chart.end], scale)
    if limit:
        y = scale.y(limit[0])
        shapes.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="limit"))
        shapes.append(tag("text", clip(limit[1], 80), x=_LEFT + 6, y=y - 6, class_="limit-name"))
    legend = [tag("li", each.label, class_=each.style) for each in series]
    if chart.limit and not limit:
        legend.append(
            tag("li", msg("{limit}, above this chart", limit=chart.limit[1]), class_="beyond")
        )
    description = msg(
        "{quantity} over time. {title}", quantity=chart.quantity.name, title=chart.title
    )
    return tag(
        "figure",
        tag("h3", chart.title) if chart.title else "",
        tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=description),
        tag("ul", *legend, class_="legend"),
    )


def _since(curve: Curve, start: float) -> Curve:
    later = [point for point in curve if point[0] >= start]
    return [(start, level_at(curve, start)), *later] if later and curve[0][0] < start else later


def _shape(series: Series, scale: _Scale) -> Markup:
    # A line needs two points, and with round ends two that are the same make a dot.
    outline = series.curve + (series.floor[::-1] if series.floor else series.curve[-1:])
    points = " ".join(f"{scale.x(time)},{scale.y(level)}" for time, level in outline)
    name = "polygon" if series.floor else "polyline"
    return tag(name, tag("title", series.label), points=points, class_=series.style)


def _marks(marks: list[tuple[float, str]], scale: _Scale) -> list[Markup]:
    shapes, free_until = [], float(_WIDTH)
    for time, label in sorted(marks, reverse=True):
        x = scale.x(time)
        shapes.append(tag("line", x1=x, x2=x, y1=_TOP - 6, y2=_BOTTOM, class_="mark"))
        right = min(x, free_until)
        shapes.append(tag("text", label, x=right, y=_TOP - 10, text_anchor="end"))
        free_until = right - 10 * columns(label) - 6
    return shapes


def _level_axis(scale: _Scale, quantity: Quantity) -> list[Markup]:
    shapes = []
    for level, label in _ticks(0, scale.top, quantity.units):
        y = scale.y(level)
        shapes.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid"))
        shapes.append(tag("text", label, x=_LEFT - 6, y=y + 4, text_anchor="end"))
    return shapes


def _time_axis(scale: _Scale, origin: float) -> list[Markup]:
    shapes, first = [], scale.start - origin
    for seconds, label in _ticks(first, first + scale.span, _TIME_UNITS):
        x = scale.x(origin + seconds)
        text = label if seconds else msg("start") if first >= 0 else msg("end")
        shapes.append(tag("line", x1=x, x2=x, y1=_BOTTOM, y2=_BOTTOM + 5, class_="grid"))
        shapes.append(tag("text", text, x=x, y=_BOTTOM + 19, text_anchor="middle"))
    return shapes


def _ticks(low: float, high: float, units: list[tuple[str, int]]) -> list[tuple[float, str]]:
    """At most seven round values."""
    name, unit = next((each for each in units if high - low >= 2 * each[1]), units[-1])
    least = (high - low) / unit / 6.01
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= least)
    counts = range(math.ceil(low / unit / step), math.floor(high / unit / step) + 1)
    return [
        (each * step * unit, _amount(f"{each * step:g}", name) if each else "0") for each in counts
    ]


def _amount(number: str, unit: str) -> str:
    return {
        "days": msg("{number} days", number=number),
        "h": msg("{number} h", number=number),
        "min": msg("{number} min", number=number),
        "s": msg("{number} s", number=number),
        "ms": msg("{number} ms", number=number),
    }.get(unit) or f"{number} {unit}"
