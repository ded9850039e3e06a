"""The time of each process's first symptom, which decides the root cause. Only this sets it.

Where the evidence gives an order but no times, a symptom is put one nanosecond from the other.
"""

from collections.abc import Iterable


class OnTimeline:
    """Something with a first symptom."""

    def __init__(self, time: int | None) -> None:
        self._time = time

    @property
    def time(self) -> int | None:
        """In monotonic nanoseconds. None if there is no symptom, or no time for it."""
        return self._time


def put_at(case: OnTimeline, time: int | None) -> None:
    """Records when the first symptom was seen."""
    case._time = time


def put_no_later_than(case: OnTimeline, time: int) -> None:
    """Moves the first symptom back to `time`, unless it is earlier."""
    case._time = min(time, case._time or time)


def put_before(case: OnTimeline, other: OnTimeline) -> None:
    """Moves the first symptom back to just before that of `other`, unless it is earlier."""
    put_no_later_than(case, (other._time or 0) - 1)


def put_after(case: OnTimeline, other: OnTimeline) -> None:
    """Moves the first symptom on to just after that of `other`, unless it is later."""
    case._time = max(case._time or 0, (other._time or 0) + 1)


def put_ahead_of(first: OnTimeline, causes: Iterable[tuple[OnTimeline, int]]) -> None:
    """Gives each cause its time, but one before what had been the first symptom of all.

    If `first` is itself among the causes, it stays ahead of the others that had to be moved.
    """
    latest = (first._time or 0) - 1
    for case, time in causes:
        case._time = min(time, latest - (case is first))
