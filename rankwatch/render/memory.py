"""The Memory and Files rows of an answer."""

import os
from bisect import bisect_right

from rankwatch.model.causes import cause_info
from rankwatch.model.listings import held_over_time
from rankwatch.model.messages import join, msg
from rankwatch.model.report import FileUse, Finding, Holder, Memory
from rankwatch.model.text import duration, printable, rank_list, size
from rankwatch.render.language import translate
from rankwatch.render.layout import ROW_WIDTH, Words, clip, columns, pad, series

_LABEL = 10
_BARS = "▁▂▃▄▅▆▇█"
_BAR_COUNT = 10
_MAX_OTHERS = 3
_WORTH_A_ROW = 0.05  # of the limit
_LABELS = Words(
    msg("limit"),
    msg("host"),
    msg("launcher"),
    msg("process"),
    others=msg("the others"),
    outsider=msg("not in job"),
    watcher=msg("watcher"),
    shmem=msg("shared"),
    pinned=msg("pinned"),
)


def memory_rows(finding: Finding) -> list[str]:
    memory = finding.memory
    if cause_info(finding.cause).family == "memory":
        rows = [_limit_that_was_hit(finding), _own(finding, with_trend=True), *_others(finding)]
    else:
        rows = [_own(finding, with_trend=finding.cause == "running"), _limit(memory), _host(memory)]
    return [
        f"{pad(clip(_LABELS[label], _LABEL), _LABEL)} {translate(text)}"
        for label, text in filter(None, rows)
    ]


def file_rows(finding: Finding) -> list[str]:
    if cause_info(finding.cause).family != "memory":
        return []
    files = sorted(finding.memory.files, key=lambda each: each.access != "writing")
    rows = []
    for file in files[:2]:
        room = ROW_WIDTH - columns(_file(file, "x")) + 1
        path = printable(file.path)
        short = path if columns(path) <= room else clip(f".../{os.path.basename(path)}", room)
        rows.append(_file(file, short))
    return rows


def _file(file: FileUse, path: str) -> str:
    name = msg("{name} ({details})", name=path, details=size(file.size))
    return {
        "reading": msg("reading {file}", file=name),
        "writing": msg("writing {file}", file=name),
        "mapped": msg("mapped {file}", file=name),
    }.get(file.access) or join([file.access, name])


def bars(levels: list[int]) -> str:
    """From zero to the highest."""
    return "".join(_BARS[round(level * (len(_BARS) - 1) / max(*levels, 1))] for level in levels)


def _own(finding: Finding, with_trend: bool) -> tuple[str, str] | None:
    memory = finding.memory
    if memory.rss is None:
        return None
    text = size(memory.rss)
    if memory.swap:
        text = msg("{size} and {swap} in swap", size=text, swap=size(memory.swap))
    if memory.workers and finding.role == "rank":
        text = msg("{size} + {workers} in workers", size=text, workers=size(memory.workers))
    if with_trend and len(memory.history) > 2 and finding.role == "rank":
        text = f"{translate(text)}  {_sparkline(memory)}"
        if growth := memory.growth:
            rise = msg(
                "up {size} in {duration}", size=size(growth.size), duration=duration(growth.seconds)
            )
            text += f"  {translate(rise)}"
    elif memory.peak and memory.peak > 1.1 * memory.rss:
        text = msg("{size}, peak {peak}", size=text, peak=size(memory.peak))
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
    text = msg("all of {total}, {cache} of it page cache", total=size(host.total), cache=cache)
    return "host", series([text, _swap(memory)])


def _limit(memory: Memory, with_cache: bool = False) -> tuple[str, str] | None:
    if not memory.limit_cgroup or not memory.limit:
        return None
    usage = size(memory.limit)
    if memory.limit_usage is not None:
        usage = msg("{used} of {total}", used=size(memory.limit_usage), total=usage)
    if with_cache and memory.limit_page_cache is not None:
        cache = size(memory.limit_page_cache)
        return "limit", msg("{usage}, {cache} of it page cache", usage=usage, cache=cache)
    where = msg("its container") if memory.limit_cgroup == "/" else memory.limit_cgroup
    return "limit", msg("{usage} in {cgroup}", usage=usage, cgroup=where)


def _host(memory: Memory) -> tuple[str, str] | None:
    host = memory.host
    if not host.total or host.available is None:
        return None
    usage = msg("{used} of {total}", used=size(host.total - host.available), total=size(host.total))
    return "host", series([usage, _swap(memory)])


def _swap(memory: Memory) -> str:
    host = memory.host
    return msg("{size} in swap", size=size(host.swap or 0)) if host.swap_total else msg("no swap")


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
        if any(each.kind == "workers" for each in families):
            total = msg("{size} with workers", size=total)
        rows.append((label if columns(label) <= _LABEL else "others", total))
    rest = [
        each
        for each in memory.holders
        if each.kind not in ("rank", "workers", finding.role)
        and each.size >= _WORTH_A_ROW * (memory.limit or 0)
    ]
    return rows + [_holder(each) for each in rest[:_MAX_OTHERS]]


def _holder(holder: Holder) -> tuple[str, str]:
    label, name = holder.kind, holder.name
    if holder.kind == "process":
        label = "watcher" if name == "rankwatch" else "outsider"
    if holder.user:
        name = msg("{name} (pid {pid}, user {user})", name=name, pid=holder.pid, user=holder.user)
    return label, clip(f"{size(holder.size)}  {translate(name)}", ROW_WIDTH - _LABEL - 1)


def _sparkline(memory: Memory) -> str:
    """Evenly over time: the whole run, or around a spike that would be lost in it."""
    times, sizes = zip(*held_over_time(memory), strict=True)
    span = times[-1] - times[0]
    if (growth := memory.growth) and growth.flat_seconds:
        rise = growth.seconds + growth.stalled_seconds
        span = min(span, rise + min(growth.flat_seconds, 3 * rise))
    moments = [times[-1] - span * step / (_BAR_COUNT - 1) for step in reversed(range(_BAR_COUNT))]
    return bars([sizes[max(bisect_right(times, moment) - 1, 0)] for moment in moments])
