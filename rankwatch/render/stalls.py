"""The rows of an answer on where the ranks stand, and `rankwatch stacks`."""

from __future__ import annotations

from rankwatch.model.causes import cause_info
from rankwatch.model.listings import JobStacks, StackGroup, grouped
from rankwatch.model.report import Finding, Frame, Report, Stall
from rankwatch.model.stalls import Link
from rankwatch.model.text import is_library, rank_list, sentence, short_place
from rankwatch.render import times
from rankwatch.render.activity import stack_rows
from rankwatch.render.colour import plain
from rankwatch.render.layout import WIDTH, clip, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint

_GROUPS = 3
_ROWS_OF_A_GROUP = 2
_LINKS = 3
_INNERMOST = 4
_FRAMES = 12


def stack_groups(report: Report, stall: Stall, without: Finding | None) -> list[list[Finding]]:
    """Ranks with the same stack together, and those that hold the job up first."""
    # Each node counts its own attempts.
    attempts: dict[str | None, int] = {}
    for each in report.findings:
        attempts[each.host] = max(attempts.get(each.host, 0), each.attempt or 0)
    ranks = [
        each
        for each in report.findings
        if each.role == "rank" and each.attempt == attempts[each.host]
        if each.stack and each is not without
    ]
    groups = grouped(ranks, lambda each: each.stack)
    culprits = set(stall.ranks)
    return sorted(groups, key=lambda group: all(each.rank not in culprits for each in group))


def group_rows(report: Report, stall: Stall, without: Finding | None = None) -> list[str]:
    groups, rows = stack_groups(report, stall, without), []
    for group in groups[:_GROUPS]:
        who = clip(rank_list([each.rank or 0 for each in group]), 30)
        rows += stack_rows(group[0].replace(stack_age=None), f"{who}:")[:_ROWS_OF_A_GROUP]
    if len(groups) > _GROUPS:
        rows.append(
            f"and {len(groups) - _GROUPS} more" + ("" if report.final else "; see rankwatch stacks")
        )
    return rows


def link_rows(stall: Stall) -> list[str]:
    if not stall.cause or not cause_info(stall.cause).shows_links:
        return []
    return [_link(each) for each in sorted(stall.links, key=lambda each: each.up)[:_LINKS]]


def render_stacks(jobs: list[JobStacks], paint: Paint = plain) -> str:
    lines: list[str] = []
    for job in jobs:
        lines += wrap(
            f"Job {job.job} ({job.program}, user {job.user}) at {times.precise(job.time)}"
        )
        for group in job.groups:
            heading = [paint(line, "strong") for line in _heading(group, job)]
            lines += ["", *heading, *_frames(group.stack)]
            if worker := group.worker:
                lines += [f"  It waits for its worker (pid {worker.pid}):", *_frames(worker.stack)]
        if job.unread:
            lines += ["", *wrap(f"No Python stack could be read of {rank_list(job.unread)}.")]
        lines.append("")
    return "\n".join(lines[:-1])


def _heading(group: StackGroup, job: JobStacks) -> list[str]:
    pid = f" (pid {group.pids[0]})" if len(group.pids) == 1 else ""
    phase = f", {group.phase.name}" if group.phase else ""
    is_odd = len(job.groups) == 2 and len(group.ranks) < len(job.groups[-1].ranks)
    return wrap(f"{sentence(rank_list(group.ranks))}{pid}{phase}{'  <- unlike the rest' * is_odd}")


def _frames(stack: list[Frame]) -> list[str]:
    """The innermost frames and the user's own; the rest folded."""
    own = [index for index, frame in enumerate(stack) if not is_library(frame.file)]
    shown = sorted({*range(min(len(stack), _INNERMOST)), *own[: _FRAMES - _INNERMOST], *own[-1:]})
    lines = []
    for previous, index in zip([-1, *shown], [*shown, len(stack)], strict=True):
        if skipped := index - previous - 1:
            lines.append(f"    ... {skipped} more")
        if index < len(stack):
            frame = stack[index]
            lines.append(
                clip(f"    {frame.function} ({short_place(frame.file, frame.line)})", WIDTH)
            )
    return lines or ["    (no Python code in its main thread)"]


def _link(link: Link) -> str:
    counters = {"errors": link.errors, "dropped": link.dropped, "times down": link.times_down}
    known = ", ".join(f"{name}: {value:,}" for name, value in counters.items() if value is not None)
    return f"{link.name} is {'up' if link.up else link.state}" + (f"; {known}" if known else "")
