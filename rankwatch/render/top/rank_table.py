"""The columns of `top`. A value that is not known is `?`, and one that does not apply `-`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rankwatch.model.listings import RankRow
from rankwatch.model.messages import msg
from rankwatch.model.text import duration, printable, seconds_between, size
from rankwatch.render.layout import Words, columns
from rankwatch.render.listings import STATES
from rankwatch.render.memory import bars
from rankwatch.render.top.jobs import STATE_TONES, Line, fullness_tone, state_of

if TYPE_CHECKING:
    from rankwatch.render.colour import Tone

_HEADINGS = Words(
    msg("STATE"),
    msg("MEM"),
    msg("LIMIT"),
    msg("TREND"),
    msg("1MIN"),
    msg("CACHE"),
    msg("BUSY"),
    msg("BEAT"),
    msg("COLLECTIVE"),
)
_TO_THE_RIGHT = ("RANK", "PID", "MEM", "LIMIT", "1MIN", "CACHE", "BUSY", "BEAT")
# Left out while no rank has a value.
_OPTIONAL = ("CACHE", "GPU", "BUSY", "BEAT", "COLLECTIVE")
_FIRST_TO_GO = ("COLLECTIVE", "BUSY", "PID", "CACHE", "TREND", "GPU", "BEAT", "1MIN", "LIMIT")
_NOISE = 1 << 20


class RankTable:
    def __init__(self, rows: list[RankRow], now: str, width: int, unicode: bool) -> None:
        self._now = now
        self._columns: dict[str, Callable[[RankRow], str]] = {
            "RANK": lambda row: _known(row.rank),
            "PID": lambda row: _known(row.pid),
            "STATE": lambda row: STATES[state_of(row, now)],
            "MEM": _held,
            "LIMIT": lambda row: "?" if (share := _share(row)) is None else _percent(share),
            "TREND": lambda row: bars(row.trend) or "?",
            "1MIN": _last_minute,
            "CACHE": _page_cache,
            "GPU": _gpu,
            "BUSY": lambda row: f"{_known(row.gpu_utilization)}%" if row.gpus else "-",
            "BEAT": self._heartbeat_age,
            "COLLECTIVE": _collective,
        }
        cells = {name: [self._cell(name, row) for row in rows] for name in self._columns}
        self._widths = {
            name: max(map(columns, [_HEADINGS[name], *each]))
            for name, each in cells.items()
            if (name not in _OPTIONAL or set(each) - {"-", "?"}) and (unicode or name != "TREND")
        }
        for name in _FIRST_TO_GO:
            if self._needed(gap=1) > width:
                self._widths.pop(name, None)
        self._gap = 2 if self._needed(gap=2) <= width else 1

    @property
    def header(self) -> Line:
        return self._aligned({name: (_HEADINGS[name], "label") for name in self._widths})

    def line(self, row: RankRow) -> Line:
        tones: dict[str, Tone] = {"STATE": STATE_TONES[state_of(row, self._now)]}
        if not row.exited:
            tones["LIMIT"] = fullness_tone(_share(row) or 0)
        return self._aligned(
            {name: (self._cell(name, row), tones.get(name, "")) for name in self._widths}
        )

    def _cell(self, name: str, row: RankRow) -> str:
        """What a dead rank had is no longer so."""
        is_past = row.exited and name not in ("RANK", "PID", "STATE", "TREND", "BEAT", "COLLECTIVE")
        return "-" if is_past else printable(self._columns[name](row))

    def _aligned(self, cells: dict[str, tuple[str, Tone]]) -> Line:
        line: Line = []
        after = 0
        for name, (text, tone) in cells.items():
            spare = self._widths[name] - columns(text)
            before = spare if name in _TO_THE_RIGHT else 0
            line += [(" " * (after + before), ""), (text, tone)]
            after = spare - before + self._gap
        return line

    def _needed(self, gap: int) -> int:
        return sum(self._widths.values()) + gap * (len(self._widths) - 1)

    def _heartbeat_age(self, row: RankRow) -> str:
        if not row.collective:
            return "?"
        age = seconds_between(row.collective.time, self._now)
        return "<1s" if age < 1 else duration(age).replace(" days", "d").replace(" ", "")


def _known(number: int | None) -> str:
    return "?" if number is None else str(number)


def _brief(count: int) -> str:
    """19.4G for 19.4 GiB."""
    number, unit = size(count).split()
    return number + unit[0]


def _held(row: RankRow) -> str:
    if row.held is None:
        return "?"
    return _brief(row.held) + "+" * bool(row.workers and row.workers_held is None)


def _share(row: RankRow) -> float | None:
    return row.held / row.limit.size if row.held is not None and row.limit else None


def _percent(share: float) -> str:
    return "<1%" if share < 0.01 else f"{share:.0%}"


def _last_minute(row: RankRow) -> str:
    if (change := row.last_minute) is None:
        return "?"
    if abs(change) < _NOISE:
        return msg("flat")
    return f"{'+' if change > 0 else '-'}{_brief(abs(change))}"


def _page_cache(row: RankRow) -> str:
    return "?" if row.page_cache is None else _brief(row.page_cache)


def _gpu(row: RankRow) -> str:
    if not row.gpus:
        return "-"
    which = ",".join(map(str, row.gpus)) if len(row.gpus) <= 2 else f"{len(row.gpus)}x"
    used = "?" if row.gpu_memory is None else _brief(row.gpu_memory)
    return f"{which}:{used}" + (f"/{row.gpu_total / (1 << 30):.0f}G" if row.gpu_total else "")


def _collective(row: RankRow) -> str:
    last = row.collective
    return f"#{last.count}{'' if last.exact else '+'} {last.op}" if last else "?"
