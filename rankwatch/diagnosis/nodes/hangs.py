"""Joins the ranks that wait on some nodes to the rank that holds them up on another."""

from rankwatch.diagnosis.hangs.classify import HANDING_OUT
from rankwatch.diagnosis.nodes.node_report import NodeView, corrected, name_ranks, title_on
from rankwatch.model.legacy import with_node
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.nodes import FindingSummary
from rankwatch.model.report import Cause, Collective, Stall
from rankwatch.model.text import sentence

Placed = tuple[NodeView, FindingSummary]

# By phase.
_GOOD_REASONS = {
    "saving": msg("still saving"),
    "evaluating": msg("still evaluating"),
    "generating": msg("still generating"),
    "compiling": msg("still compiling"),
    "loading": msg("still loading"),
}
# A rank may be at work for long before it has entered this many collectives.
_STARTING = 8
# A rank that loses a peer this long before the waiting ones give up has lost someone else.
_WELL_BEFORE = 10.0
_LONGER_TIMEOUT = msg("If this delay is normal, pass a longer timeout to init_process_group.")


class Holdup:
    """`lead` is the rank that stands for it: one that is to blame, if `stall.ranks` has any."""

    def __init__(self, stall: Stall, view: NodeView, lead: FindingSummary) -> None:
        self.stall, self.view, self.lead = stall, view, lead


def find_holdup(views: list[NodeView], whole: bool, over: bool) -> Holdup | None:
    """`whole` says that every rank is among them, and `over` that some have failed."""
    waiting = [(view, each) for view in views for each in _waiting_ranks(view)]
    standing = sorted((each for each in views if each.stall_or_wait), key=_who_knows_best)
    first = standing[0] if standing else None
    local = first and first.stall_or_wait
    if first and first.ranks and local and local.ranks and (local.cause or not over):
        return _held_up_on(first, standing, waiting, over)
    if holdup := _late_ranks(views, waiting, over):
        return holdup
    if not first or not local or not first.ranks:
        return None

    lead = next((each for each in first.ranks if each.rank in local.waiting), first.ranks[0])
    stall = _on_our_clock(first, waiting).replace(ranks=[])
    if local.cause in (None, "unknown"):
        stall = _all_wait(stall, views, waiting, whole, over)
    else:
        stall.summary = with_node(stall.summary, lead.pid, first.node)
        if others := [each for each in waiting if each[0] is not first]:
            stall.basis = [*stall.basis, msg("{clause} too.", clause=sentence(_wait(others, over)))]
    return Holdup(stall, first, lead)


def _who_knows_best(view: NodeView) -> tuple[bool, bool, bool, bool, float]:
    stall = view.stall_or_wait
    assert stall
    is_vague = stall.cause in (None, "unknown")
    links_are_up = all(each.up for each in stall.links)
    return not stall.ranks, is_vague, not stall.cause, links_are_up, view.when(stall.since)


def _waiting_ranks(view: NodeView) -> list[FindingSummary]:
    waiting = view.stall_or_wait.waiting if view.stall_or_wait else ()
    return [
        each for each in view.ranks if each.rank in waiting or each.cause == "collective_timeout"
    ]


def _on_our_clock(view: NodeView, waiting: list[Placed]) -> Stall:
    assert view.stall_or_wait
    return view.stall_or_wait.replace(
        since=corrected(view.stall_or_wait.since, view.ahead),
        waiting=sorted(each.rank or 0 for _, each in waiting),
    )


def _held_up_on(
    view: NodeView, standing: list[NodeView], waiting: list[Placed], over: bool
) -> Holdup:
    """That node has seen for itself which of its ranks it is."""
    stall = _on_our_clock(view, waiting)
    culprits = [each for each in view.ranks if each.rank in stall.ranks]
    lead = view.root if view.root in culprits else (culprits or view.ranks)[0]
    assert lead
    stall.summary = with_node(stall.summary, lead.pid, view.node)
    if others := [each for each in waiting if each[0] is not view]:
        wait = sentence(_wait(others, over))
        more = (
            msg("{clause} too.", clause=wait)
            if len(others) < len(waiting)
            else msg("{clause}.", clause=wait)
        )
        stall.summary = join([stall.summary, more])
    alike = [
        (other, each)
        for other in standing
        if other is not view and other.stall_or_wait and other.stall_or_wait.cause == stall.cause
        for each in other.ranks
        if each.rank in other.stall_or_wait.ranks
    ]
    if alike:
        stall.ranks = sorted([*stall.ranks, *(each.rank or 0 for _, each in alike)])
        stall.basis = [*stall.basis, msg("The same is true of {ranks}.", ranks=name_ranks(alike))]
    return Holdup(stall, view, lead)


def _late_ranks(views: list[NodeView], waiting: list[Placed], over: bool) -> Holdup | None:
    """Those of a node on which nobody waits, so that it could not tell them from idle ones."""
    counted = [(view, each.collective) for view, each in waiting if each.collective]
    if not counted:
        return None
    witness, awaited = min(counted, key=lambda each: each[1].count)
    # A rank that wakes up too late still enters the collective.
    gave_up = min(
        (
            view.when(each.time) + view.uncertainty
            for view, each in waiting
            if each.time and each.cause == "collective_timeout"
        ),
        default=float("inf"),
    )
    ends = (view.when(each.exit.time) for view, each in waiting if each.exit and each.exit.time)
    still_there = min([gave_up, *ends]) - _WELL_BEFORE
    waiters = {each.id for _, each in waiting}
    late = [
        (view, each)
        for view in views
        for each in view.ranks
        if each.id not in waiters and not view.is_stale
        if not (each.cause == "peer_lost" and each.time and view.when(each.time) < still_there)
        if (last := each.collective) and _are_comparable(last, awaited, view.job.world_size)
        if last.count < awaited.count or view.when(last.time) - view.uncertainty > gave_up
    ]
    if not late:
        return None
    view, lead = min(late, key=lambda each: each[1].collective.count if each[1].collective else 0)
    assert lead.collective
    late = [each for each in late if _state(each[1]) == _state(lead)]
    cause, doing, advice = _state(lead)
    is_stall = over or cause == "hang_mismatch" or not _is_excused(lead, awaited, views)

    who = title_on(view.node, lead.name, lead.pid) if len(late) == 1 else sentence(name_ranks(late))
    if cause == "hang_mismatch":
        state = msg("{ranks} had already exited with status 0", ranks=who)
    elif cause == "unknown" and over:
        state = msg("{ranks} did not reach the collective in time", ranks=who)
    elif over:
        state = plural(
            len(late), "{ranks} was {state}", "{ranks} were {state}", ranks=who, state=doing
        )
    else:
        state = plural(
            len(late), "{ranks} is {state}", "{ranks} are {state}", ranks=who, state=doing
        )
    summary = msg("{late}, while {waiting}.", late=state, waiting=_wait(waiting, over))
    basis = msg(
        "It had entered {count} collectives, and the waiting ranks {others}.",
        count=f"{lead.collective.count:,}",
        others=f"{awaited.count:,}",
    )
    if lead.collective.count >= awaited.count:
        basis = msg("It entered that collective only after the other ranks had timed out.")
    stall = Stall(
        since=corrected(awaited.time, witness.ahead),
        seconds=max(
            (each.stall_or_wait.seconds for each in views if each.stall_or_wait), default=0.0
        ),
        cause=cause if is_stall else None,
        summary=summary,
        ranks=sorted(each.rank or 0 for _, each in late),
        waiting=sorted(each.rank or 0 for _, each in waiting),
        advice=[advice] if is_stall else [],
        basis=[basis],
        missing=[msg("Whether it was blocked or computing.")] if cause == "unknown" else [],
    )
    return Holdup(stall, view, lead)


def _state(rank: FindingSummary) -> tuple[Cause, str, str]:
    """The cause, what the rank is doing unless it has exited, and the advice."""
    if rank.cause == "completed":
        advice = msg("Make every rank run the same collectives, and the same number of steps.")
        return "hang_mismatch", "", advice
    # Where a rank ended, if that was of losing its peers, is not where it was held.
    if rank.phase and rank.phase.name in _GOOD_REASONS and not rank.exception:
        return "hang_straggler", _GOOD_REASONS[rank.phase.name], _LONGER_TIMEOUT
    if rank.busy:
        advice = msg(
            "The rank is slow, not dead: find the slow line with `rankwatch stacks` on its node "
            "while the job runs."
        )
        return "hang_straggler", msg("still computing"), join([advice, _LONGER_TIMEOUT])
    if rank.busy is False:
        advice = msg(
            "Find the line at which the rank waits with `rankwatch stacks` on its node while the "
            "job hangs."
        )
        return "hang_blocked", msg("idle outside the collective"), advice
    advice = msg("Read the last lines of the rank's output to see what it was doing.")
    return "unknown", msg("not in the collective yet"), advice


def _is_excused(lead: FindingSummary, awaited: Collective, views: list[NodeView]) -> bool:
    if any(each.job.stall for each in views):
        return False
    is_starting = awaited.count <= _STARTING
    is_serving = lead.rank == 0 and awaited.op in HANDING_OUT
    has_reason = bool(lead.phase and lead.phase.name in _GOOD_REASONS)
    return is_starting or is_serving or has_reason or lead.busy is None


def _are_comparable(one: Collective, other: Collective, world_size: int | None) -> bool:
    """Counts include sends and receives, which ranks need not have equally many of."""
    same_group = one.communicator == other.communicator and not (
        one.communicator or "0x"
    ).startswith("0x")
    both_of_all = one.library == other.library == "gloo" and (
        one.group_size == other.group_size == world_size
    )
    point_to_point = {one.op, other.op} & {"send", "recv"}
    return one.exact and other.exact and not point_to_point and (same_group or both_of_all)


def _all_wait(
    stall: Stall, views: list[NodeView], waiting: list[Placed], whole: bool, over: bool
) -> Stall:
    """No node has found a rank to blame, and neither have the counts."""
    if not waiting:
        return stall
    waiters, wait = {each.id for _, each in waiting}, sentence(_wait(waiting, over))
    rest = [(view, each) for view in views for each in view.ranks if each.id not in waiters]
    stall = stall.replace(summary=msg("{clause}.", clause=wait), advice=[], basis=[])
    if rest:
        stall.basis = [msg("No waiting was seen in {ranks}.", ranks=name_ranks(rest))]
        stall.advice = [
            msg(
                "Run `rankwatch stacks` on the nodes of the ranks that do not wait, while the job "
                "hangs."
            )
        ]
    if rest or not whole:
        return stall

    calls: dict[tuple[str, int], list[Placed]] = {}
    first = waiting[0][1].collective
    for view, each in waiting:
        last = each.collective
        if not last or not first or not _are_comparable(last, first, view.job.world_size):
            stall.missing = [msg("Whether their calls match: not all of them could be compared.")]
            return stall
        calls.setdefault((last.op, last.count), []).append((view, each))
    if len(calls) > 1 and len({count for _, count in calls}) == 1:
        sides = sorted(calls.items(), key=lambda each: len(each[1]))[:3]
        each_side = (
            msg("{ranks} in {call}", ranks=name_ranks(ranks), call=f"{op} #{count}")
            for (op, count), ranks in sides
        )
        named = join(each_side, msg("; "))
        return stall.replace(
            cause="hang_mismatch",
            confidence="inferred",
            summary=msg("The ranks were in different collectives: {calls}.", calls=named)
            if over
            else msg("The ranks are in different collectives: {calls}.", calls=named),
            advice=[
                msg(
                    "Look for an `if` that depends on the rank or on the data, such as a skipped "
                    "batch."
                )
            ],
            missing=[],
        )
    if len(calls) == 1 and (stall.cause or over):
        return stall.replace(
            cause="hang_transport",
            confidence="inferred",
            summary=msg("{clause}, and no rank is missing.", clause=wait),
            advice=[
                msg(
                    "Check the network between the nodes. NCCL_DEBUG=INFO shows which network the "
                    "job uses."
                )
            ],
            basis=[
                msg("Every rank has entered the collective, and no link that they use is down.")
            ],
            missing=[msg("Whether a GPU hangs in an earlier kernel, which looks the same.")]
            if first and first.library == "nccl"
            else [],
        )
    return stall.replace(
        missing=[msg("Whether the job is only slow: every rank has entered a collective.")]
    )


def _wait(ranks: list[Placed], over: bool) -> str:
    """'ranks 0-7 on gpu01 wait in all_reduce #16'."""
    calls = {(last.op, last.count, last.exact) for _, each in ranks if (last := each.collective)}
    who = name_ranks(ranks)
    if len(calls) != 1:
        if over:
            return msg("{ranks} waited", ranks=who)
        return plural(len(ranks), "{ranks} waits", "{ranks} wait", ranks=who)
    op, count, exact = calls.pop()
    call = f"{op} #{count}" if exact and op not in ("send", "recv") else op
    if over:
        return msg("{ranks} waited in {call}", ranks=who, call=call)
    return plural(
        len(ranks), "{ranks} waits in {call}", "{ranks} wait in {call}", ranks=who, call=call
    )
