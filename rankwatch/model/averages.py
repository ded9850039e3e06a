"""The mean and the median. Importing `statistics` would add 0.8 MB to the daemon."""

from collections.abc import Iterable


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed)


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1])
