"""The rows of an answer on where the ranks stand, and `rankwatch stacks`."""

from __future__ import annotations

from rankwatch.model.causes import cause_info
from rankwatch.model.listings import JobStacks, StackGroup, grouped
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Finding, Frame, Report, Stall
from rankwatch.model.stalls import Link
from rankwatch.model.text import is_library, rank_list, sentence
from rankwatch.render import times
from rankwatch.render.activity import PHASES, frame_rows, stack_rows
from rankwatch.render.colour import plain
from rankwatch.render.language import translate
from rankwatch.render.layout import WIDTH, clip, series, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint

_GROUPS = 3
_FRAMES_OF_A_GROUP = 3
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


def group_rows(
    report: Report, stall: Stall, most: int | None, without: Finding | None = None
) -> list[str]:
    """With at most `most` frames of each group."""
    groups, rows = stack_groups(report, stall, without), []
    for group in groups[:_GROUPS]:
        who = clip(rank_list([each.rank or 0 for each in group]), 30)
        rows += stack_rows(group[0].replace(stack_age=None), most or _FRAMES_OF_A_GROUP, who)
    if (more := len(groups) - _GROUPS) > 0:
        text = plural(more, "and {count} more stack", "and {count} more stacks")
        rows.append(text if report.final else msg("{more}; see rankwatch stacks", more=text))
    return rows


def link_rows(stall: Stall) -> list[str]:
    if not stall.cause or not cause_info(stall.cause).shows_links:
        return []
    return [_link(each) for each in sorted(stall.links, key=lambda each: each.up)[:_LINKS]]


def render_stacks(jobs: list[JobStacks], paint: Paint = plain) -> str:
    lines: list[str] = []
    for job in jobs:
        lines += wrap(
            msg(
                "Job {id} ({program}, user {user}) at {time}",
                id=job.job,
                program=job.program,
                user=job.user,
                time=times.precise(job.time),
            )
        )
        for group in job.groups:
            heading = [paint(line, "strong") for line in _heading(group, job)]
            lines += ["", *heading, *_frames(group.stack)]
            if worker := group.worker:
                lines += wrap(
                    msg("The rank waits for its worker (pid {pid}):", pid=worker.pid), "  "
                )
                lines += _frames(worker.stack)
        if job.unread:
            ranks = rank_list(job.unread)
            lines += ["", *wrap(msg("The Python stack of {ranks} could not be read.", ranks=ranks))]
        lines.append("")
    return "\n".join(lines[:-1])


def _heading(group: StackGroup, job: JobStacks) -> list[str]:
    text: str = sentence(rank_list(group.ranks))
    if len(group.pids) == 1:
        text = msg("{name} (pid {pid})", name=text, pid=group.pids[0])
    if group.phase:
        text = series([text, PHASES[group.phase.name]])
    if len(job.groups) == 2 and len(group.ranks) < len(job.groups[-1].ranks):
        text = f"{translate(text)}  <- {translate(msg('differs from the other ranks'))}"
    return wrap(text)


def _frames(stack: list[Frame]) -> list[str]:
    """The innermost frames and the user's own."""
    own = [index for index, frame in enumerate(stack) if not is_library(frame.file)]
    shown = sorted({*range(min(len(stack), _INNERMOST)), *own[: _FRAMES - _INNERMOST], *own[-1:]})
    rows = (
        frame_rows(stack, shown, WIDTH - 4)
        if stack
        else [msg("(no Python code in its main thread)")]
    )
    if stack and (outer := len(stack) - shown[-1] - 1):
        rows.append(
            plural(
                outer, "({count} outer call is not shown)", "({count} outer calls are not shown)"
            )
        )
    return [f"    {translate(row)}" for row in rows]


def _link(link: Link) -> str:
    if link.up:
        state = msg("{link} is up", link=link.name)
    elif link.state == "down":
        state = msg("{link} is down", link=link.name)
    else:
        state = msg("{link} is in state {state}", link=link.name, state=link.state)
    counters = [
        (msg("errors"), link.errors),
        (msg("dropped"), link.dropped),
        (msg("times down"), link.times_down),
    ]
    known = [
        msg("{name}: {text}", name=name, text=f"{value:,}")
        for name, value in counters
        if value is not None
    ]
    return join([state, series(known)], msg("; ")) if known else state
