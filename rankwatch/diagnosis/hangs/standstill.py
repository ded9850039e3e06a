"""Decides whether a silence is a hang, and of which kind. Silence alone is none."""

from collections import defaultdict
from itertools import permutations

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.hangs.positions import Position, Shared, find_positions
from rankwatch.model.heartbeats import OBSTRUCTIONS, Call, Silence
from rankwatch.model.record import Record

# How many times its patience a job may wait for what shows no progress, but has a good reason.
LONG_PATIENCE = 15
_GOOD_REASONS = ("saving", "evaluating")
# How a server's first rank hands out requests.
_HANDING_OUT = ("broadcast", "recv", "scatter")
_SAME_SIZE_EVERYWHERE = ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter")


class Standstill(Record):
    # "blocked", "straggler", "left", "unseen", "mismatch", "transport", "rendezvous", "elsewhere"
    kind: str
    culprits: list[Position]
    waiting: list[Position]
    excuse: str | None = None  # "saving", "evaluating", "starting", "idle" or "elsewhere"
    calls: dict[int, Call] = {}  # of a mismatch, by rank, where they first differ


def find_standstill(ranks: list[Case], silence: Silence) -> Standstill | None:
    positions, shared = find_positions(ranks, silence)
    present = [each for each in positions if not each.has_left]
    if not present or all(each.is_stopped for each in present):
        return None
    waiting = [each for each in positions if each.waits]
    outside = [each for each in positions if not each.waits]
    if not waiting:
        return _all_outside(present, silence)
    awaited = set().union(*(each.ahead_of for each in waiting))
    suspects = [each for each in outside if each.rank in awaited or each.is_stopped]
    suspects = suspects or [each for each in outside if each.is_known_to_be_outside]
    if calls := _first_difference(shared):
        return _mismatch(waiting, calls)
    if suspects and not _has_network_trouble(silence):
        return _held_up(suspects, waiting, silence)
    if all(each.in_rendezvous for each in waiting):
        return _rendezvous(waiting, outside, silence)
    return _all_inside(waiting, outside, shared, silence)


def _held_up(suspects: list[Position], waiting: list[Position], silence: Silence) -> Standstill:
    # Those that wait for a lock may be waiting for the one that works.
    working = [each for each in suspects if _kind(each) == "straggler"]
    stuck = [
        each for each in suspects if each not in working and not (working and _awaits_lock(each))
    ]
    excuses = {each.rank: _excuse(each, waiting, silence) for each in stuck + working}
    culprits = [each for each in stuck + working if not excuses[each.rank]] or stuck + working
    first = culprits[0]
    alike = [each for each in culprits if _kind(each) == _kind(first)]
    return Standstill(_kind(first), alike, waiting, excuses[first.rank])


def _kind(position: Position) -> str:
    view, wait = position.view, position.wait
    if position.has_left:
        return "left"
    if not view.look:
        return "unseen"
    if position.is_stopped or (_awaits_lock(position) and not view.busy):
        return "blocked"
    # Autograd computes in threads of its own.
    in_backward = any("torch/autograd/" in each.file for each in position.stack[:1])
    return "straggler" if not wait or view.working or (in_backward and view.busy) else "blocked"


def _excuse(position: Position, waiting: list[Position], silence: Silence) -> str | None:
    view = position.view
    if position.has_left or position.is_stopped:
        return None
    progressing = view.busy if _awaits_lock(position) else view.progressing is not False
    recent = silence.until - max(view.progressed, silence.since) < LONG_PATIENCE * silence.patience
    # Where all evaluate together, they keep in step as they do in training.
    alone = position.phase == "saving" or all(each.phase != position.phase for each in waiting)
    if position.phase in _GOOD_REASONS and recent and (alone or progressing):
        return position.phase
    if silence.starting and progressing:
        return "starting"
    if _awaits_lock(position) and recent and not is_whole_job_here(position):
        return "elsewhere"
    serves = position.rank == 0 and not position.phase and waiting and position.wait
    is_idle = serves and not _is_obstructed(position) and not view.working
    return "idle" if is_idle and all(each.op in _HANDING_OUT for each in waiting) else None


def is_whole_job_here(position: Position) -> bool:
    job, seat = position.case.job, position.case.member.seat
    here = sum(
        bool(each.seat and seat and each.seat.attempt == seat.attempt)
        for each in job.with_role("rank")
    )
    return bool(seat and here >= seat.values.world_size)


def _all_outside(positions: list[Position], silence: Silence) -> Standstill | None:
    """Nobody waits in a collective, so only what no idle program waits for counts."""
    if any(each.view.busy or each.view.busy is None for each in positions):
        return None
    if any(each.view.progressing and not _awaits_lock(each) for each in positions):
        return None
    stuck = [
        each
        for each in positions
        if _is_obstructed(each)
        or (each.phase == "fetching data" and each.wait and not silence.starting)
        if not _excuse(each, [], silence)
    ]
    return Standstill("blocked", stuck, []) if stuck else None


def _rendezvous(
    waiting: list[Position], outside: list[Position], silence: Silence
) -> Standstill | None:
    has_settled = not any(each.view.progressing is not False for each in waiting + outside)
    timed_out = any(each.timed_out for each in waiting)
    return Standstill("rendezvous", [], waiting) if has_settled or timed_out else None


def _all_inside(
    waiting: list[Position], outside: list[Position], shared: list[Shared], silence: Silence
) -> Standstill | None:
    if any(
        one.rank in other.ahead_of and other.rank in one.ahead_of
        for one, other in permutations(waiting, 2)
    ):
        return _mismatch(waiting, {})
    if _has_network_trouble(silence):
        return Standstill("transport", [], waiting)
    if not is_whole_job_here(waiting[0]):
        is_long = silence.until - silence.since >= LONG_PATIENCE * silence.patience
        return Standstill("elsewhere", [], waiting, None if is_long else "elsewhere")
    if outside:
        return None
    # Where the counts can be compared, they have shown that the calls match.
    in_the_same = any(
        all(
            any(each is position and each.communicator is own for position, own in members)
            for each in waiting
        )
        for members in shared
    )
    lines = {tuple(frame.line for frame in each.stack) for each in waiting if each.stack}
    differ = len(lines) > 1 or len({each.op for each in waiting if each.op}) > 1
    if (differ and not in_the_same) or all(each.op == "recv" for each in waiting):
        return _mismatch(waiting, {})
    return Standstill("transport", [], waiting)


def _first_difference(shared: list[Shared]) -> dict[int, Call]:
    for members in shared:
        by_number: dict[int, dict[int, Call]] = defaultdict(dict)
        for position, communicator in members:
            for call in communicator.recent if position.waits else ():
                by_number[call.number][position.rank] = call
        for _, calls in sorted(by_number.items()):
            sizes = {each.size for each in calls.values() if each.op in _SAME_SIZE_EVERYWHERE} - {
                None
            }
            if len({each.op for each in calls.values()}) > 1 or len(sizes) > 1:
                return calls
    return {}


def _mismatch(waiting: list[Position], calls: dict[int, Call]) -> Standstill:
    """The fewest that do the same are taken to have gone astray."""
    groups: dict[object, list[Position]] = defaultdict(list)
    for each in waiting:
        if each.rank in calls or not calls:
            groups[calls.get(each.rank) or (each.op, *(frame.line for frame in each.stack))].append(
                each
            )
    astray = min(reversed(groups.values()), key=len)
    return Standstill(
        "mismatch", astray, [each for each in waiting if each not in astray], calls=calls
    )


def _has_network_trouble(silence: Silence) -> bool:
    network = silence.network
    return bool(network and (network.unanswered or not all(each.up for each in network.links)))


def _is_obstructed(position: Position) -> bool:
    return bool(position.wait and position.wait.kind in OBSTRUCTIONS)


def _awaits_lock(position: Position) -> bool:
    return bool(position.wait and position.wait.kind in ("lock_file", "file_lock"))
