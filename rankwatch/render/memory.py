"""The Memory rows of an answer."""

from rankwatch.model.report import Finding
from rankwatch.model.text import size
from rankwatch.render.layout import clip

_LABEL = 10


def memory_rows(finding: Finding) -> list[str]:
    memory = finding.memory
    rows = []
    if memory.rss is not None:
        extras = []
        if memory.peak and size(memory.peak) != size(memory.rss) and memory.peak > memory.rss:
            extras.append(f"peak {size(memory.peak)}")
        if memory.swap:
            extras.append(f"{size(memory.swap)} swapped out")
        label = finding.name if finding.role == "rank" else finding.role
        rows.append((label, ", ".join([size(memory.rss), *extras])))
    if memory.limit_cgroup and memory.limit:
        used = "" if memory.limit_usage is None else f"{size(memory.limit_usage)} of "
        rows.append(("limit", f"{used}{size(memory.limit)} in {memory.limit_cgroup}"))
    host = memory.host
    if host.total and host.available is not None:
        swap = f"{size(host.swap or 0)} in swap" if host.swap_total else "no swap"
        rows.append(("host", f"{size(host.total - host.available)} of {size(host.total)}, {swap}"))
    return [f"{clip(label, _LABEL):<{_LABEL}} {text}" for label, text in rows]
