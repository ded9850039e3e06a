"""Which curves show a job's memory against its limit."""

from statistics import median

from rankwatch.model.causes import cause_info, is_failure
from rankwatch.model.folding import some_ranks
from rankwatch.model.listings import Limit, held_over_time, level_at, nearest_limit
from rankwatch.model.memory import is_within
from rankwatch.model.messages import join, msg
from rankwatch.model.report import Finding, Report
from rankwatch.model.text import name_cgroup, seconds_of, size
from rankwatch.render.page.chart import COLOURS, Chart, Curve, Series, draw
from rankwatch.render.page.markup import Markup, joined, tag

_MOMENTS = 120
_LARGEST_SHOWN = 2
# More ranks would be flat lines under it.
_WITH_THEIR_SUM = 4
# A spike at the end of a longer run would be a few pixels wide.
_LONG_RUN, _CLOSE_UP = 300, 60
_COUNTED = msg(
    "Each number is the peak of its curve. A rank's memory includes its workers, but not page "
    "cache. Shared memory counts in each rank that uses it."
)


def _lead(report: Report, finding: Finding | None) -> Finding | None:
    """The rank that the page is about or, failing that, one with a history."""
    ranks = [each for each in report.findings if each.role == "rank" and each.memory.history[1:]]
    slot = finding and (finding.host, finding.rank, finding.attempt)
    own = (each for each in ranks if (each.host, each.rank, each.attempt) == slot)
    return next(own, None) or max(ranks, key=lambda each: each.attempt or 0, default=None)


def memory_charts(report: Report, about: Finding | None) -> Markup:
    """Nothing, without a history."""
    lead = _lead(report, about)
    if not lead:
        return Markup()
    ranks = [
        each
        for each in report.findings
        if (each.role, each.host, each.attempt) == ("rank", lead.host, lead.attempt)
        and each.memory.history
    ]
    ranks.sort(key=lambda each: each.rank or 0)
    is_about_lead = bool(about and (about.host, about.rank) == (lead.host, lead.rank))
    culprit = lead if about and is_about_lead and _stands_out(report, about) else None
    limit = _limit(about if about and is_about_lead else lead)
    sums = _sums(ranks, lead, limit)
    singly = _each_rank(ranks, culprit) if len(ranks) <= COLOURS else _spread(ranks, culprit)
    line = (limit.size, _name(limit)) if limit else None
    if len(ranks) <= _WITH_THEIR_SUM or not sums:
        views = [("", singly + sums, line)]
    else:
        views = [(msg("All ranks"), sums, line), (msg("Each rank"), singly, None)]

    curves = [each.curve for _, series, _ in views for each in series]
    start, end = min(each[0][0] for each in curves), max(each[-1][0] for each in curves)
    origin = min(seconds_of(report.job.started), start) if report.job.started else start
    marks = _marks(report)
    end = max([end, *(time for time, _ in marks if time < end + _CLOSE_UP)])
    charts = [Chart(*view, marks, origin, origin, end) for view in views]
    if end - origin > _LONG_RUN:
        charts.append(
            charts[-1]._replace(title=msg("The last minute"), origin=end, start=end - _CLOSE_UP)
        )
    spans_hosts = len({each.host for each in report.findings}) > 1
    notes = [msg("On {host} only.", host=lead.host)] * spans_hosts
    notes += [msg("The limit is not known.")] * (not limit)
    return joined(*map(draw, charts), tag("p", join([*notes, _COUNTED]), class_="quiet"))


def _stands_out(report: Report, finding: Finding) -> bool:
    stall = report.job.stall
    return is_failure(finding.cause) or bool(stall and finding.rank in stall.ranks)


def _limit(finding: Finding) -> Limit | None:
    """After a kill for lack of memory, only the one that was hit will do."""
    memory = finding.memory
    if not cause_info(finding.cause).by_oom_killer:
        return nearest_limit(memory)
    is_named = memory.limit_cgroup or memory.limit == memory.host.total
    return (
        Limit(memory.limit, memory.limit_cgroup, None, None) if memory.limit and is_named else None
    )


def _name(limit: Limit) -> str:
    if not limit.cgroup:
        return msg("The host's RAM: {size}", size=size(limit.size))
    return msg("Limit of {cgroup}: {size}", cgroup=name_cgroup(limit.cgroup), size=size(limit.size))


def _marks(report: Report) -> list[tuple[float, str]]:
    root, stall = report.root_cause, report.job.stall
    moments = [(each.time, msg("warned")) for each in report.job.warnings[-1:]]
    if stall:
        moments.append((stall.since, msg("stalled")))
    if root and root.time and not (stall and stall.since == root.time):
        moments.append((root.time, msg("failure")))
    return [(seconds_of(time), label) for time, label in moments]


def _each_rank(ranks: list[Finding], culprit: Finding | None) -> list[Series]:
    return [
        _series(each, "culprit" if each is culprit else f"colour-{index}")
        for index, each in enumerate(ranks)
    ]


def _series(rank: Finding, style: str) -> Series:
    return _measured(rank.name, held_over_time(rank.memory), style)


def _measured(name: str, curve: Curve, style: str) -> Series:
    """By its peak, since a rank frees its memory as it exits."""
    return Series(msg("{name}: {text}", name=name, text=size(_peak(curve))), curve, style)


def _peak(curve: Curve) -> int:
    return max(level for _, level in curve)


def _spread(ranks: list[Finding], culprit: Finding | None) -> list[Series]:
    """The range of all, and the few that are worth a line."""
    curves = [held_over_time(each.memory) for each in ranks]
    levels = [
        (moment, present)
        for moment in _moments(
            min(each[0][0] for each in curves), max(each[-1][0] for each in curves)
        )
        if (present := [level_at(each, moment) for each in curves if each[0][0] <= moment])
    ]
    lowest: Curve = [(moment, min(each)) for moment, each in levels]
    highest: Curve = [(moment, max(each)) for moment, each in levels]
    middle: Curve = [(moment, int(median(each))) for moment, each in levels]
    by_size = sorted(zip(curves, ranks, strict=True), key=lambda pair: -_peak(pair[0]))
    largest = [rank for _, rank in by_size if rank is not culprit][:_LARGEST_SHOWN]
    return [
        Series(
            msg("range of {number} ranks", number=f"{len(ranks):,}"), highest, "band", floor=lowest
        ),
        _measured(msg("median"), middle, "total"),
        *_each_rank([*largest, *filter(None, [culprit])], culprit),
    ]


def _sums(ranks: list[Finding], lead: Finding, limit: Limit | None) -> list[Series]:
    """What counts against the limit: the ranks under it, and everything there."""
    cgroup, memory = limit.cgroup if limit else None, lead.memory
    under = [each for each in ranks if not cgroup or is_within(each.memory.cgroup.path, cgroup)]
    series = []
    if len(under) > 1 and (total := _total(under, lead)):
        who = some_ranks([each.rank or 0 for each in under])
        series.append(_measured(msg("{ranks} together", ranks=who), total, "total"))
    everything: Curve = []
    if limit and not cgroup:
        everything = [
            (seconds_of(each.time), limit.size - each.available) for each in memory.host.history
        ]
    elif cgroup and cgroup == memory.cgroup.path:
        everything = [
            (seconds_of(each.time), each.usage - each.page_cache) for each in memory.cgroup.history
        ]
    # Far from the limit it explains nothing, and would only flatten the ranks.
    if limit and everything and _peak(everything) > limit.size / 2:
        label = msg("everything under the limit") if cgroup else msg("everything on the host")
        series.append(_measured(label, everything, "everything"))
    return series


def _total(ranks: list[Finding], lead: Finding) -> Curve:
    """From when all had been sampled, since a rank that was not has no known size."""
    curves = [held_over_time(each.memory) for each in ranks]
    ends = [
        seconds_of(each.exit.time or each.memory.history[-1].time) if each.exit else float("inf")
        for each in ranks
    ]
    start, end = max(each[0][0] for each in curves), seconds_of(lead.memory.history[-1].time)
    end = min(end, ends[ranks.index(lead)]) if lead in ranks else end
    return [
        (
            moment,
            sum(
                level_at(each, moment)
                for each, last in zip(curves, ends, strict=True)
                if moment <= last
            ),
        )
        for moment in (_moments(start, end) if start < end else [])
    ]


def _moments(start: float, end: float) -> list[float]:
    """Half over the whole time and half over its last minute, as the samples are."""
    steps = _MOMENTS // 2
    spans = (end - start, min(end - start, _CLOSE_UP))
    return sorted({end - span * step / steps for span in spans for step in range(steps + 1)})
