"""Finds the node whose ranks the others wait for. No node can see that by itself."""

from rankwatch.diagnosis.nodes.node_report import NodeView, corrected
from rankwatch.diagnosis.slow.profiles import percent
from rankwatch.diagnosis.slow.time_uses import SIDE_WORK, SLEEP, WORK, largest_excess, share_of
from rankwatch.model.averages import mean
from rankwatch.model.folding import some_nodes, some_ranks
from rankwatch.model.legacy import on_node
from rankwatch.model.messages import join, msg
from rankwatch.model.pace import LATE_RANKS, LEAST_LOSS, gap, lowest
from rankwatch.model.slowdowns import PacePoint, Slow
from rankwatch.model.text import duration, sentence, timestamp

# The latest points are compared, and then ever more of the run.
_WINDOWS = (4, 16, 1 << 20)
# A node's waiting is known to a few per cent, and among hundreds one lies far out by chance.
_LEAST_GAP = 1.3 * LEAST_LOSS[LATE_RANKS]
_NEVER_MOVES = 0.98


def slow_across(views: list[NodeView]) -> Slow | None:
    """Return the slow node if there is one, or else the costliest of the nodes' own findings."""
    own = [(slow, view) for view in views if (slow := view.job.slow)]
    paced = [view for view in views if view.job.pace and view.job.pace.points]
    if node := _slow_node(paced) if len(paced) > 1 else None:
        return node
    if not own:
        return None
    slow, view = max(
        own, key=lambda each: (not each[0].until, bool(each[0].ranks), each[0].lost_share)
    )
    return slow.replace(
        since=corrected(slow.since, view.ahead),
        until=slow.until and corrected(slow.until, view.ahead),
        summary=on_node(slow.summary, view.node) if views[1:] else slow.summary,
    )


def _points(view: NodeView) -> list[PacePoint]:
    return view.job.pace.points if view.job.pace else []


def _slow_node(views: list[NodeView]) -> Slow | None:
    timed = {
        view.job.id: [(view.when(each.time), each) for each in _points(view) if each.waiting]
        for view in views
    }
    if not all(timed.values()):
        return None
    first = max(points[0][0] - points[0][1].seconds for points in timed.values())
    end = min(points[-1][0] for points in timed.values())
    unit = min(points[-1][1].seconds for points in timed.values())
    # What a running job did long ago is no answer.
    is_over = all(view.part.final for view in views)
    found = None
    for start in (max(end - size * unit, first) for size in _WINDOWS):
        if end - start < _WINDOWS[0] * unit * 0.9:
            break
        slow = _compare(views, timed, start, end, is_over)
        if slow and (not found or slow.ranks == found.ranks):
            found = found.replace(since=slow.since) if found else slow
        elif found or not is_over:
            break
    return found


def _compare(
    views: list[NodeView],
    timed: dict[str, list[tuple[float, PacePoint]]],
    start: float,
    end: float,
    is_over: bool,
) -> Slow | None:
    def within(job: str, low: float, high: float) -> list[tuple[PacePoint, float]]:
        overlaps = ((each, min(at, high) - max(at - each.seconds, low)) for at, each in timed[job])
        return [(each, seconds) for each, seconds in overlaps if seconds > 0]

    def waits(low: float, high: float) -> dict[str, float]:
        return {
            job: sum(mean(each.waiting) * seconds for each, seconds in points)
            / sum(seconds for _, seconds in points)
            for job in timed
            if (points := within(job, low, high))
        }

    whole, middle = waits(start, end), (start + end) / 2
    late = lowest(whole)
    lost = gap(whole, late)
    if lost < _LEAST_GAP:
        return None
    others = sorted(whole.keys() - late, key=whole.__getitem__)
    typical = others[len(others) // 2]
    for low, high in ((start, middle), (middle, end)):
        half = waits(low, high)
        steps = any(each.step_seconds for job in timed for each, _ in within(job, low, high))
        if gap(half, late) < lost / 3 or not (steps or half.get(typical, 1) < _NEVER_MOVES):
            return None
    by_job = {view.job.id: view for view in views}
    own, theirs = by_job[late[0]].job.pace, by_job[typical].job.pace
    assert own and theirs
    lost -= max(share_of(own.uses, SIDE_WORK) - share_of(theirs.uses, SIDE_WORK), 0)
    found = largest_excess(own.uses, theirs.uses) if theirs.uses else None
    use = found[0] if found and found[1] >= lost / 2 else None
    is_by_design = (own.is_pipeline or theirs.is_pipeline) and (
        not use or use.reason in (WORK, SLEEP)
    )
    if lost < _LEAST_GAP or is_by_design:
        return None
    nodes = some_nodes(by_job[job].node for job in late)
    ranks = sorted(rank for job in late for rank in by_job[job].numbers)
    values = {"nodes": nodes, "ranks": some_ranks(ranks), "share": percent(lost)}
    if is_over:
        summary = msg(
            "The other nodes waited for {nodes} ({ranks}), which cost the job about {share} of "
            "its time.",
            **values,
        )
    else:
        summary = msg(
            "The other nodes wait for {nodes} ({ranks}), which costs the job about {share} of its "
            "time.",
            **values,
        )
    if use:
        rank = sentence(msg("rank {rank}", rank=max(own.ranks)))
        if is_over:
            doing = msg("{subject} was {doing}", subject=rank, doing=use.doing)
        else:
            doing = msg("{subject} is {doing}", subject=rank, doing=use.doing)
        summary = join([summary, msg("{clause}.", clause=doing)])
    basis = msg(
        "{ranks} waited {share} of the time, and a typical node's ranks {typical}, over "
        "{duration}.",
        ranks=sentence(some_ranks(ranks)),
        share=percent(mean(whole[job] for job in late)),
        typical=percent(whole[typical]),
        duration=duration(end - start),
    )
    advice = msg(
        "Compare the CPU load, the storage and the data of {nodes} with another node's.",
        nodes=nodes,
    )
    return Slow(
        ranks,
        timestamp(round(start * 1e9)),
        round(lost, 2),
        summary,
        use.advice if use else [advice],
        use.reason if use else "slow.node",
        basis=[basis],
        missing=[] if use else [msg("Where those ranks spend the time.")],
    )
