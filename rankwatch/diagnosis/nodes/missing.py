"""What became of each node, and what follows when ranks are missing and nodes are silent."""

from rankwatch.diagnosis.nodes.matching import Match
from rankwatch.diagnosis.nodes.node_report import NodeView, finding_in_brief
from rankwatch.model.folding import some_nodes, some_ranks
from rankwatch.model.identity import digest
from rankwatch.model.messages import msg, plural
from rankwatch.model.nodes import (
    BEHIND,
    IN_JOB,
    NO_SUCH_JOB,
    SILENT,
    FindingSummary,
    NodeResult,
    NodeState,
)
from rankwatch.model.report import Finding

ADD_HOSTS = msg(
    "Add the job's other nodes to --hosts. rankwatch must have been watching the job on each."
)


def node_states(results: list[NodeResult], match: Match) -> list[NodeState]:
    states = {each.name: _state(each) for each in results}
    for view in match.views:
        # A node that was not asked can have left its part in a shared store.
        state = states.setdefault(view.node, NodeState(view.node, IN_JOB))
        state.host = view.part.host
        state.jobs.append(view.job.id)
        state.ranks = sorted(state.ranks + view.numbers)
        if state.state == NO_SUCH_JOB:
            state.state, state.reason = IN_JOB, None
    for view in match.others:
        if (known := states.get(view.node)) and (view.root or view.job.stall):
            known.other_job = view.job.id
    return list(states.values())


def find_suspects(match: Match, states: list[NodeState]) -> list[NodeState]:
    """The silent nodes that the missing ranks must be on, unless a node has been left out."""
    if not match.missing or match.has_a_near_miss:
        return []
    stale = {each.node for each in match.views if each.is_stale}
    silent = [each for each in states if each.state == SILENT]
    known = [each for each in silent if each.name in stale]
    unplaced = set(match.missing).difference(*(each.ranks for each in known))
    if not unplaced:
        return known
    strangers = [each for each in silent if not each.jobs]
    per_node = max(len(each.numbers) for each in match.views)
    # Otherwise some of them are on a node that is up, or was not asked, and may know the cause.
    if len(unplaced) > per_node * len(strangers) or _may_hold_ranks(states):
        return []
    return known + strangers


def blame_silence(match: Match, suspects: list[NodeState], witness: NodeView, how: str) -> Finding:
    """`how` says what the other ranks made of it."""
    names, ranks = some_nodes(each.name for each in suspects), some_ranks(match.missing)
    lone = suspects[0] if len(suspects) == 1 else None
    summary = plural(
        len(suspects),
        "Node {nodes} does not answer, and the job has lost {ranks}. The node probably went down "
        "or lost its network.",
        "The job has lost {ranks}, and {count} nodes do not answer: {nodes}. One or more of them "
        "probably went down or lost their network.",
        nodes=names,
        ranks=ranks,
    )
    brief = FindingSummary(
        id=digest(witness.job.id, "silent"),
        name=ranks,
        role="rank",
        cause="unknown",
        confidence="inferred",
        summary=summary,
        rank=match.missing[0] if len(match.missing) == 1 else None,
    )
    missing = plural(len(suspects), "What happened on that node.", "What happened on those nodes.")
    if not all(each.jobs for each in suspects):
        missing = plural(
            len(suspects),
            "Whether that node ran the job, and what happened there.",
            "Which of those nodes ran the job, and what happened there.",
        )
    advice = plural(
        len(suspects),
        "Ask an administrator to check the power, console and network of {nodes}. Exclude it from "
        "the next run. Run this command again when it is back.",
        "Ask an administrator to check the power, console and network of {nodes}. Exclude them "
        "from the next run. Run this command again when they are back.",
        nodes=names,
    )
    return finding_in_brief(witness.part, brief, 0.0).replace(
        host=(lone.host or lone.name) if lone else None,
        advice=[advice],
        basis=[msg("{clause}, and no node that answered shows a root cause.", clause=how)],
        missing=[missing],
    )


def describe_missing(
    match: Match, states: list[NodeState], elsewhere: str = ADD_HOSTS
) -> tuple[str, str]:
    """What is not known for lack of the missing ranks, and how to get it."""
    ranks = some_ranks(match.missing)
    silent = [each.name for each in states if each.state == SILENT]
    if unheard := [*silent, *_may_hold_ranks(states)]:
        names = some_nodes(unheard)
        return (
            msg("What happened to {ranks}, perhaps on {nodes}.", ranks=ranks, nodes=names),
            msg("Read the job's output on {nodes}: the cause may be there.", nodes=names),
        )
    what = msg("What happened to {ranks}: none of these nodes has a record.", ranks=ranks)
    return what, elsewhere


def _may_hold_ranks(states: list[NodeState]) -> list[str]:
    """The nodes that are not silent, but could not say what ran on them."""
    return [
        each.name
        for each in states
        if each.state == BEHIND
        or (each.state not in (IN_JOB, NO_SUCH_JOB, SILENT) and not each.jobs)
    ]


def _state(results: NodeResult) -> NodeState:
    return NodeState(
        name=results.name,
        state=results.state or NO_SUCH_JOB,
        reason=results.reason,
        host=results.reply.host if results.reply else None,
        clock_offset=round(results.clock.ahead, 6) if results.clock else None,
        clock_uncertainty=round(results.clock.uncertainty, 6) if results.clock else None,
    )
