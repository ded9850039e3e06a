"""Reads the time, and the launcher's pid, from the prefix of a line."""

import re
from datetime import datetime, timezone

from rankwatch.model.logs import Stamp

_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d(?:[.,]\d{1,9})?)"
_DATED = re.compile(
    rf"(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T_\s]{_CLOCK}"
    r"(?P<zone>Z|[+-]\d\d:?\d\d)?"
)
# glog and vLLM leave out the year. A number too long for a pid is a thread's id.
_YEARLESS = re.compile(
    rf"(?:[IWEF]|(?:ERROR|WARNING|INFO)\s)(?P<month>\d\d?)-?(?P<day>\d\d)\s+{_CLOCK}"
    r"(?:\s+(?P<pid>\d{1,7})\s)?"
)
_DAY = 86400


def read_prefix(prefix: str, not_after: float) -> tuple[Stamp | None, int | None]:
    """From the last time in it, since a platform's prefix comes before the writer's."""
    found = [*_DATED.finditer(prefix), *_YEARLESS.finditer(prefix)]
    if not found:
        return None, None
    parts = max(found, key=lambda match: match.start()).groupdict()
    return _stamp(parts, not_after), int(parts["pid"]) if parts.get("pid") else None


def _stamp(parts: dict[str, str], not_after: float) -> Stamp | None:
    latest = datetime.fromtimestamp(not_after + _DAY, timezone.utc).year
    years = [int(parts["year"])] if "year" in parts else range(latest, latest - 5, -1)
    month, day, hour, minute = (int(parts[name]) for name in ("month", "day", "hour", "minute"))
    for year in years:
        try:
            seconds = datetime(year, month, day, hour, minute, tzinfo=timezone.utc).timestamp()
        except ValueError:
            continue
        if "year" in parts or seconds <= not_after + _DAY:
            zone = parts.get("zone")
            seconds += float(parts["second"].replace(",", ".")) - _offset(zone)
            wall_clock = datetime.fromtimestamp(seconds, timezone.utc).replace(tzinfo=None)
            return Stamp(seconds, seconds if zone else wall_clock.timestamp(), zoned=bool(zone))
    return None


def _offset(zone: str | None) -> int:
    if not zone or zone == "Z":
        return 0
    return (-1 if zone[0] == "-" else 1) * (3600 * int(zone[1:3]) + 60 * int(zone[-2:]))
