"""The shape of a memory history: a spike after a level stretch, or steady growth."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from rankwatch.model.process import SECOND
from rankwatch.model.report import Growth

# Shares of the final size.
_LEVEL = 0.02
_NOTABLE = 0.06
_SHORTEST_PLATEAU = 1.5 * SECOND
# Growth after a plateau is a spike if it is this much steeper than the plateau can have been,
# and if the plateau was no mere pause in it.
_STEEPER = 4
_PLATEAU_TO_RISE = 0.3
_LONGEST_SPIKE = 1800 * SECOND
_LONGEST_STALL = 600 * SECOND


class Point(NamedTuple):
    time: int
    size: int


class _Plateau(NamedTuple):
    start: Point
    end: Point

    @property
    def length(self) -> int:
        return self.end.time - self.start.time


def find_growth(history: Sequence[Point], full_since: int | None = None) -> Growth | None:
    """`flat_seconds` is set for a spike. None when the size had settled."""
    growing = _before_the_stall(history, full_since)
    if growth := _shape(growing):
        growth.stalled_seconds = round((history[-1].time - growing[-1].time) / SECOND, 1)
    return growth


def _before_the_stall(history: Sequence[Point], full_since: int | None) -> Sequence[Point]:
    """Once memory is full, a node can thrash for minutes before the kill, and nothing grows."""
    before = [each for each in history if full_since and each.time <= full_since]
    if len(before) < 2 or not 0 < history[-1].time - before[-1].time <= _LONGEST_STALL:
        return history
    stalled = (
        _rate(before[-1], history[-1])
        < _rate(before[max(len(before) - 10, 0)], before[-1]) / _STEEPER
    )
    return before if stalled else history


def _rate(earlier: Point, later: Point) -> float:
    return (later.size - earlier.size) / (later.time - earlier.time)


def _shape(history: Sequence[Point]) -> Growth | None:
    if len(history) < 2:
        return None
    # What was never given back: this removes noise, and earlier spikes that passed.
    floor = list(accumulate((each.size for each in reversed(history)), min))[::-1]
    points = [Point(each.time, size) for each, size in zip(history, floor, strict=True)]
    last = points[-1]
    tolerance = _LEVEL * last.size
    plateaus = _longest_plateaus(points, tolerance)
    since, flat = points[0], None
    if plateaus:
        first, latest = plateaus[0], plateaus[-1]
        rise, rise_time = last.size - latest.end.size, max(last.time - latest.end.time, 1)
        if (
            rise > latest.end.size - first.start.size
            and rise / rise_time >= _STEEPER * tolerance / latest.length
            and rise_time <= min(latest.length / _PLATEAU_TO_RISE, _LONGEST_SPIKE)
        ):
            since, flat = latest.end, round(latest.length / SECOND, 1)
        else:
            since = first.end if len(plateaus) == 1 else first.start
    if last.size - since.size < _NOTABLE * last.size:
        return None
    return Growth(last.size - since.size, round((last.time - since.time) / SECOND, 3), flat)


def _longest_plateaus(points: list[Point], tolerance: float) -> list[_Plateau]:
    """The longest, and those at least half as long. A leak is a long row of equal ones."""
    found = []
    start = 0
    for index in range(1, len(points) + 1):
        if index == len(points) or points[index].size - points[start].size > tolerance:
            found.append(_Plateau(points[start], points[index - 1]))
            start = index
    needed = max(_SHORTEST_PLATEAU, max(each.length for each in found) / 2)
    return [each for each in found if each.length >= needed]
