"""The rows of an answer on the nodes that were asked."""

from rankwatch.model import legacy, nodes
from rankwatch.model.folding import some_nodes, some_ranks
from rankwatch.model.messages import msg, plural
from rankwatch.model.nodes import MergedReport, NodeState
from rankwatch.model.report import Finding
from rankwatch.model.text import duration
from rankwatch.render.layout import ROW_WIDTH, clip

# The most telling first.
_STATES = {
    nodes.SILENT: msg("no answer"),
    nodes.BEHIND: msg("has sent nothing since the failure"),
    nodes.SSH_FAILED: msg("ssh failed"),
    nodes.NO_RANKWATCH: msg("rankwatch was not found"),
    nodes.BAD_REPLY: msg("no usable reply"),
    nodes.NO_RECORDS: msg("no daemon and no records"),
    nodes.NO_SUCH_JOB: msg("no such job"),
}
_SAYS_IT_ALL = (nodes.NO_RANKWATCH, nodes.NO_SUCH_JOB)
_ROOM_FOR_NAMES = 36
_ROWS = 4
_SHOWN_ID = 8
# Of a clock's offset, in seconds.
_WORTH_SAYING = 0.05


def node_sections(report: MergedReport) -> dict[str, list[str]]:
    return {
        "Nodes": _node_rows(report),
        "Clocks": _clock_rows(report),
        "Also": _other_job_rows(report),
    }


def name_findings(report: MergedReport, findings: list[Finding]) -> str:
    """'ranks 8-511 on gpu[02-64]', with the nodes named as they were asked for."""
    by_rank = {rank: each.name for each in report.nodes for rank in each.ranks}
    by_host = {each.host: each.name for each in report.nodes}
    names = (
        by_rank.get(-1 if each.rank is None else each.rank) or by_host.get(each.host) or "?"
        for each in findings
    )
    who = findings[0].name
    if findings[0].role == "rank" and findings[1:]:
        who = some_ranks([each.rank or 0 for each in findings])
    elif findings[0].role == "worker" and findings[1:]:
        who = plural(len(findings), "{count} worker", "{count} workers")
    return msg("{process} on {nodes}", process=who, nodes=some_nodes(names))


def _node_rows(report: MergedReport) -> list[str]:
    told = [each for each in report.nodes if each.state == nodes.IN_JOB]
    ranks = [rank for each in told for rank in each.ranks]
    rows: list[str] = []
    if told:
        what = some_ranks(ranks) if ranks else msg("the job")
        if ranks and report.missing_ranks:
            what = msg("{ranks} of {total}", ranks=what, total=f"{report.job.world_size:,}")
        rows.append(msg("{name}: {text}", name=_names(told), text=what))
    troubles = describe_states(report.nodes)
    room = ROW_WIDTH if len(troubles) > 2 else 2 * ROW_WIDTH - 12
    return rows + [clip(each, room) for each in troubles]


def describe_states(states: list[NodeState]) -> list[str]:
    """A row for each reason or, where those are many, for each state."""
    by_state = {
        state: alike
        for state in _STATES
        if (alike := [each for each in states if each.state == state])
    }
    by_reason: dict[tuple[str, str | None], list[NodeState]] = {}
    for state, alike in by_state.items():
        for each in alike:
            by_reason.setdefault((state, _reason(each)), []).append(each)
    if len(by_reason) <= _ROWS:
        return [_row(alike) for alike in by_reason.values()]
    return [_row(alike) for alike in by_state.values()]


def _clock_rows(report: MergedReport) -> list[str]:
    off = [
        each
        for each in report.nodes
        if each.jobs and abs(each.clock_offset or 0) > _WORTH_SAYING + (each.clock_uncertainty or 0)
    ]
    if not off:
        return []
    worst = max(off, key=lambda each: abs(each.clock_offset or 0))
    offset = worst.clock_offset or 0
    gap = duration(abs(offset))
    if offset > 0:
        text = msg("{node} is {duration} ahead", node=worst.name, duration=gap)
    else:
        text = msg("{node} is {duration} behind", node=worst.name, duration=gap)
    if off[1:]:
        text = msg("{offset} (the worst of {number})", offset=text, number=f"{len(off):,}")
    return [msg("{offset}; times are corrected", offset=text)]


def _other_job_rows(report: MergedReport) -> list[str]:
    others = [each for each in report.nodes if each.other_job]
    if not others or report.subject:
        return []
    job = (others[0].other_job or "")[:_SHOWN_ID]
    names = some_nodes(each.name for each in others)
    return [msg("another failure on {nodes}: see --job {id}", nodes=names, id=job)]


def _row(alike: list[NodeState]) -> str:
    reasons = {_reason(each) for each in alike}
    reason = reasons.pop() if len(reasons) == 1 else msg("--json has the reasons")
    row = msg("{name}: {text}", name=_names(alike), text=_STATES[alike[0].state])
    return msg("{name} ({details})", name=row, details=reason) if reason else row


def _reason(state: NodeState) -> str | None:
    if state.state == nodes.NO_RECORDS and legacy.only_says_no_records(state.reason):
        return None
    return None if state.state in _SAYS_IT_ALL else state.reason


def _names(states: list[NodeState]) -> str:
    return some_nodes((each.name for each in states), _ROOM_FOR_NAMES)
