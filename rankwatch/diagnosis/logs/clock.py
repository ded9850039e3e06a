"""Compares a log's times and host names with this machine's."""

from rankwatch.model.logs import Stamp

_ZONE_HOURS = [*range(-12, 15), -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5]
# What getfqdn() gives on many machines.
_ANY_HOST = ("localhost", "ip6-localhost")
# Between this machine's clock and a file server's.
CLOCK_SKEW = 120


def falls_within(stamp: Stamp, earliest: float, latest: float, *, any_zone: bool) -> bool:
    readings = [stamp.local, stamp.utc]
    if any_zone and not stamp.zoned:
        readings += [stamp.utc - 3600 * hours for hours in _ZONE_HOURS]
    return any(earliest <= each <= latest for each in readings)


def seconds_apart(one: Stamp | None, other: Stamp | None) -> float | None:
    """None where they may be in different zones."""
    return abs(one.utc - other.utc) if one and other and one.zoned == other.zoned else None


def same_host(one: str | None, other: str | None) -> bool | None:
    """None where a name is missing or says nothing."""
    names = [_short(each) for each in (one, other) if each]
    if len(names) < 2 or any(each in _ANY_HOST for each in names):
        return None
    return names[0] == names[1]


def _short(host: str) -> str:
    return host if host.replace(".", "").isdigit() else host.lower().partition(".")[0]
