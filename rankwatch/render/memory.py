"""The Memory and Files rows of an answer."""

import os
from bisect import bisect_right

from rankwatch.model.causes import cause_info
from rankwatch.model.listings import held_over_time
from rankwatch.model.report import Finding, Holder, Memory
from rankwatch.model.text import duration, printable, rank_list, size
from rankwatch.render.layout import clip, columns

_LABEL = 10
_ROOM = 69
_BARS = "▁▂▃▄▅▆▇█"
_BAR_COUNT = 10
_MAX_OTHERS = 3
_WORTH_A_ROW = 0.05  # of the limit


def memory_rows(finding: Finding) -> list[str]:
    memory = finding.memory
    if cause_info(finding.cause).family == "memory":
        rows = [_limit_that_was_hit(finding), _own(finding, with_trend=True), *_others(finding)]
    else:
        rows = [_own(finding, with_trend=finding.cause == "running"), _limit(memory), _host(memory)]
    shown = [(clip(label, _LABEL), text) for label, text in filter(None, rows)]
    return [f"{label}{' ' * (_LABEL - columns(label))} {text}" for label, text in shown]


def file_rows(finding: Finding) -> list[str]:
    if cause_info(finding.cause).family != "memory":
        return []
    files = sorted(finding.memory.files, key=lambda each: each.access != "writing")
    rows = []
    for file in files[:2]:
        start, end = f"{file.access} ", f" ({size(file.size)})"
        room = _ROOM - len(start + end)
        path = printable(file.path)
        short = path if columns(path) <= room else clip(f".../{os.path.basename(path)}", room)
        rows.append(start + short + end)
    return rows


def bars(levels: list[int]) -> str:
    """From zero to the highest."""
    return "".join(_BARS[round(level * (len(_BARS) - 1) / max(*levels, 1))] for level in levels)


def _own(finding: Finding, with_trend: bool) -> tuple[str, str] | None:
    memory = finding.memory
    if memory.rss is None:
        return None
    text = size(memory.rss)
    if memory.swap:
        text += f" and {size(memory.swap)} in swap"
    if memory.workers and finding.role == "rank":
        text += f" + {size(memory.workers)} in workers"
    if with_trend and len(memory.history) > 2 and finding.role == "rank":
        text += f"  {_sparkline(memory)}"
        if memory.growth:
            text += f"  up {size(memory.growth.size)} in {duration(memory.growth.seconds)}"
    elif memory.peak and memory.peak > 1.1 * memory.rss:
        text += f", peak {size(memory.peak)}"
    numbered = finding.role == "rank" and finding.rank is not None
    name = finding.name if columns(finding.name) <= _LABEL else "process"
    return name if numbered else finding.role, text


def _limit_that_was_hit(finding: Finding) -> tuple[str, str] | None:
    memory, host = finding.memory, finding.memory.host
    if memory.limit_cgroup or finding.cause != "oom_host":
        return _limit(memory, with_cache=True) or _host(memory)
    if not host.total:
        return None
    cache = size(host.page_cache or 0)
    # At the kill it was full, whatever the last sample said.
    return (
        "host",
        f"all of {size(host.total)}, {cache} of it page cache, {_swap(memory)}",
    )


def _limit(memory: Memory, with_cache: bool = False) -> tuple[str, str] | None:
    if not memory.limit_cgroup or not memory.limit:
        return None
    used = "" if memory.limit_usage is None else f"{size(memory.limit_usage)} of "
    if with_cache and memory.limit_page_cache is not None:
        return (
            "limit",
            f"{used}{size(memory.limit)}, {size(memory.limit_page_cache)} of it page cache",
        )
    where = "its container" if memory.limit_cgroup == "/" else memory.limit_cgroup
    return "limit", f"{used}{size(memory.limit)} in {where}"


def _host(memory: Memory) -> tuple[str, str] | None:
    host = memory.host
    if not host.total or host.available is None:
        return None
    return "host", f"{size(host.total - host.available)} of {size(host.total)}, {_swap(memory)}"


def _swap(memory: Memory) -> str:
    return f"{size(memory.host.swap or 0)} in swap" if memory.host.swap_total else "no swap"


def _others(finding: Finding) -> list[tuple[str, str]]:
    memory = finding.memory
    own = finding.rank if finding.role == "rank" else None
    families = [
        each for each in memory.holders if each.kind in ("rank", "workers") and each.rank != own
    ]
    rows = []
    if families:
        label = rank_list([each.rank or 0 for each in families])
        total = size(sum(each.size for each in families))
        with_workers = " with workers" if any(each.kind == "workers" for each in families) else ""
        rows.append((label if len(label) <= _LABEL else "the others", total + with_workers))
    rest = [
        each
        for each in memory.holders
        if each.kind not in ("rank", "workers", finding.role)
        and each.size >= _WORTH_A_ROW * (memory.limit or 0)
    ]
    return rows + [_holder(each) for each in rest[:_MAX_OTHERS]]


def _holder(holder: Holder) -> tuple[str, str]:
    label = {"process": "stranger", "shmem": "shared"}.get(holder.kind, holder.kind)
    label = "watcher" if (holder.kind, holder.name) == ("process", "rankwatch") else label
    who = f" (pid {holder.pid}, user {holder.user})" if holder.user else ""
    return label, clip(f"{size(holder.size)}  {holder.name}{who}", _ROOM - _LABEL - 1)


def _sparkline(memory: Memory) -> str:
    """Evenly over time: the whole run, or around a spike that would be lost in it."""
    times, sizes = zip(*held_over_time(memory), strict=True)
    span = times[-1] - times[0]
    if (growth := memory.growth) and growth.flat_seconds:
        rise = growth.seconds + growth.stalled_seconds
        span = min(span, rise + min(growth.flat_seconds, 3 * rise))
    moments = [times[-1] - span * step / (_BAR_COUNT - 1) for step in reversed(range(_BAR_COUNT))]
    return bars([sizes[max(bisect_right(times, moment) - 1, 0)] for moment in moments])
