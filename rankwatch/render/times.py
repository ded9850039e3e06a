"""A report's times, for a person in this time zone."""

from datetime import datetime

from rankwatch.model.messages import msg


def precise(time: str) -> str:
    """With the date, unless that is today's."""
    moment = datetime.fromisoformat(time).astimezone()
    clock = moment.strftime("%H:%M:%S.%f")[:-3]
    if moment.date() == datetime.now().date():
        return clock
    return msg("{clock} on {date}", clock=clock, date=moment.date())


def brief(time: str | None) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%m-%d %H:%M") if time else "?"


def step(number: int, total: int | None) -> str:
    return msg("step {number}", number=f"{number:,}/{total:,}" if total else f"{number:,}")
