"""What `top` says of a job as a whole, and who comes first."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from rankwatch.model.listings import Limit, RankRow
from rankwatch.model.messages import msg
from rankwatch.model.report import MemoryWarning
from rankwatch.model.text import duration, name_cgroup, seconds_between, size
from rankwatch.render import times
from rankwatch.render.language import translate
from rankwatch.render.layout import clip, series
from rankwatch.render.listings import SHOWN_ID

if TYPE_CHECKING:
    from rankwatch.render.colour import Tone

Line: TypeAlias = "list[tuple[str, Tone]]"

# The most troubled first.
STATE_TONES: dict[str, Tone] = {
    "failed": "bad",
    "stalled": "bad",
    "growing": "warning",
    "slow": "warning",
    "ended": "warning",
    "waiting": "warning",
    "running": "",
    "done": "good",
}
_TROUBLED = ("failed", "stalled", "growing", "slow")
# Growth that goes on is warned of again after 10 minutes.
_WARNING_LASTS = 660
_STALE_SECONDS = 15
_NEARLY_FULL, _FULL = 0.8, 0.95
_LIMITS = 2
_LONGEST_NAME = 28


class JobView:
    def __init__(self, rows: list[RankRow], now: str) -> None:
        self.now = now
        self._any = rows[0]
        states = list(STATE_TONES)
        ranks = (each for each in rows if each.role == "rank")
        self.ranks = sorted(ranks, key=lambda row: states.index(state_of(row, now)))
        self._living = [each for each in self.ranks if not each.exited]

    @property
    def is_troubled(self) -> bool:
        job = self._any
        told = job.failure_summary or job.stall_summary or job.slow_summary
        return bool(told or _warning(job, self.now))

    def heading(self) -> Line:
        job = self._any
        facts: list[str] = [msg("user {user}", user=job.user)]
        if job.started:
            since = duration(seconds_between(job.started, self.now))
            facts.append(msg("started {duration} ago", duration=since))
        if step := next((each.step for each in self.ranks if each.step), None):
            facts.append(times.step(step.number, step.total))
        line: Line = [
            (f"{job.job[:SHOWN_ID]} {clip(job.program or '?', _LONGEST_NAME)}", "strong"),
            (f"  {translate(series(facts))}", ""),
        ]
        sampled = max((each.sampled for each in self._living if each.sampled), default=self.now)
        if (age := seconds_between(sampled, self.now)) > _STALE_SECONDS:
            stale = msg("data is {duration} old", duration=duration(age))
            line.insert(1, (f"  {translate(stale)}", "warning"))
        return line

    def notes(self) -> list[tuple[str, Tone]]:
        job = self._any
        notes: list[tuple[str, Tone]] = []
        if job.failure_summary:
            notes.append((msg("Failed: {summary}", summary=job.failure_summary), "bad"))
        elif job.stall_summary:
            notes.append((msg("Stalled: {summary}", summary=job.stall_summary), "bad"))
        elif job.waiting_summary:
            notes.append((msg("Waiting: {summary}", summary=job.waiting_summary), ""))
        elif job.slow_summary:
            notes.append((job.slow_summary, "warning"))
        if warning := _warning(job, self.now):
            age = duration(seconds_between(warning.time, self.now))
            text = msg("Warning {duration} ago: {summary}", duration=age, summary=warning.summary)
            notes.append((text, "warning"))
        return notes

    def limit_lines(self) -> list[Line]:
        """The fullest, since each rank can have a limit of its own."""
        limits = {each.limit.cgroup: each.limit for each in self._living if each.limit}
        fullest = sorted(limits.values(), key=lambda each: -(each.used or 0) / each.size)
        return [_limit_line(each) for each in fullest[:_LIMITS]]


def jobs_of(rows: list[RankRow], now: str) -> list[JobView]:
    by_job: dict[str, list[RankRow]] = {}
    for row in rows:
        by_job.setdefault(row.job, []).append(row)
    jobs = [JobView(each, now) for each in by_job.values()]
    return sorted(jobs, key=lambda job: not job.is_troubled)


def state_of(row: RankRow, now: str) -> str:
    if row.root_cause:
        return "failed"
    if row.exited:
        return "done" if row.cause == "completed" else "ended"
    if row.stalled:
        return "stalled"
    if (warning := _warning(row, now)) and warning.rank == row.rank:
        return "growing"
    return "waiting" if row.waiting else "slow" if row.slow else "running"


def is_troubled(row: RankRow, now: str) -> bool:
    return state_of(row, now) in _TROUBLED


def fullness_tone(share: float) -> Tone:
    return "bad" if share >= _FULL else "warning" if share >= _NEARLY_FULL else ""


def _warning(row: RankRow, now: str) -> MemoryWarning | None:
    warning = row.warning
    return warning if warning and seconds_between(warning.time, now) < _WARNING_LASTS else None


def _limit_line(limit: Limit) -> Line:
    where = msg("on the host")
    if limit.cgroup:
        where = msg("in {cgroup}", cgroup=clip(name_cgroup(limit.cgroup), _LONGEST_NAME - 4))
    used = "?" if limit.used is None else size(limit.used)
    usage = translate(msg("{used} of {total}", used=used, total=size(limit.size)))
    if limit.used is None:
        return [(f"  {usage} {translate(where)}", "")]
    share = limit.used / limit.size
    cache = "?" if limit.page_cache is None else size(limit.page_cache)
    rest = msg("{place}, page cache {size}", place=where, size=cache)
    return [(f"  {usage} ({share:.0%})", fullness_tone(share)), (f" {translate(rest)}", "")]
