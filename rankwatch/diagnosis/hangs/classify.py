"""Decides whether a silence is a hang, and of which kind. Silence alone is none."""

import re
from collections import defaultdict
from itertools import permutations

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.hangs.positions import Position, Shared, find_positions, members_of
from rankwatch.model.heartbeats import (
    OBSTRUCTIONS,
    SAME_SIZE_EVERYWHERE,
    TRANSFERS,
    UNKNOWN_OP,
    AnyCall,
    Silence,
)
from rankwatch.model.record import Record
from rankwatch.model.text import is_notebook_kernel

# The locks and queues of Python itself.
_OWN_WAIT = re.compile(r"/(threading|queue)\.py$|/(concurrent/futures|multiprocessing|asyncio)/")

# How many stall thresholds a job may wait for what shows no progress, but has a good reason.
LONG_WAIT_THRESHOLDS = 15
# Nodes seldom start at the same moment.
_RENDEZVOUS_THRESHOLDS = 2
_TIMES_THE_EARLIER_PAUSE = 3
_STEPS_OF_A_TRAINER = 3
_GOOD_REASONS = ("saving", "evaluating", "generating", "compiling")
# How a server's first rank hands out requests.
HANDING_OUT = ("broadcast", "recv", "scatter")


def presume_waiters(positions: list[Position], silence: Silence) -> None:
    """As in `work.wait()` or `loss.item()`. Only if some other rank is plainly elsewhere."""
    present = [each for each in positions if not each.has_left and not each.is_stopped]
    for each in present:
        each.waits |= each.in_backward and _sleeps_natively(each)
    if any(each.waits for each in positions):
        return
    someone_sleeps = any(each.view.still for each in positions)
    presumed = [
        each
        for each in present
        if "torch" in each.case.job.frameworks
        and (_sleeps_natively(each) or (someone_sleeps and _waits_for_its_gpu(each, silence)))
    ]
    for each in presumed if len(presumed) < len(positions) else ():
        each.waits = True


def _sleeps_natively(position: Position) -> bool:
    view, wait = position.view, position.wait
    in_python = any(_OWN_WAIT.search(each.file) for each in position.stack[:1])
    return bool(view.still and not view.busy and wait and wait.kind == "lock" and not in_python)


def _waits_for_its_gpu(position: Position, silence: Silence) -> bool:
    is_silent = (position.case.job.written_at or 0) <= silence.until - silence.patience // 2
    has_gpu = bool(position.case.member.gpu_sample)
    return position.view.unmoved and not position.view.still and has_gpu and is_silent


class Hang(Record):
    # "blocked", "straggler", "left", "unseen", "mismatch", "transport", "rendezvous", "elsewhere",
    # "uncounted", "on_gpus"
    kind: str
    culprits: list[Position]
    waiting: list[Position]
    # One of _GOOD_REASONS, or "own_task", "starting", "usual", "lock", "idle", "unread",
    # "elsewhere" or "gpus"
    excuse: str | None = None
    calls: dict[int, AnyCall] = {}  # of a mismatch, by rank, where they first differ


def find_hang(ranks: list[Case], silence: Silence) -> Hang | None:
    positions, shared = find_positions(ranks, silence)
    present = [each for each in positions if not each.has_left]
    if not present or all(each.is_stopped for each in present):
        return None
    if present[0].lacks_ebpf:
        presume_waiters(positions, silence)
    waiting = [each for each in positions if each.waits]
    outside = [each for each in positions if not each.waits]
    if not waiting:
        return _waiting_for_gpus(present, shared, silence) or _all_outside(present, silence)
    awaited = set().union(*(each.ahead_of for each in waiting))
    suspects = [each for each in outside if each.rank in awaited or each.is_stopped]
    suspects = suspects or [each for each in outside if each.is_known_to_be_outside]
    inside = [each for each in positions if each.waits or each.waits_for_gpu]
    if calls := _first_difference(inside, shared):
        return _mismatch(inside, calls)
    if suspects and (
        any(each.is_proven_absent for each in suspects) or not _has_dead_link(silence)
    ):
        return _held_up(suspects, waiting, silence)
    if all(each.in_rendezvous for each in waiting):
        return _rendezvous(waiting, outside, silence)
    return _all_inside(waiting, outside, shared, silence)


def _waiting_for_gpus(
    positions: list[Position], shared: list[Shared], silence: Silence
) -> Hang | None:
    """A call of NCCL that is made past PyTorch shows only as a wait for the GPU."""
    waiting = [
        each
        for each in positions
        if 0 < (each.backlog.waits_for_gpu_since or 0) < each.backlog.time and not each.is_stopped
    ]
    outside = [each for each in positions if not each.waits_for_gpu]
    if not waiting or len(positions) == 1:
        return None
    if calls := _first_difference(waiting, shared):
        return _mismatch(waiting, calls)
    was_blind = not any(each.heartbeat.is_current(each.heartbeat.used[-1]) for each in waiting)
    if outside:
        return _held_up(outside, waiting, silence) if was_blind else None
    is_silent = (positions[0].case.job.written_at or 0) <= silence.until - silence.patience
    is_long = silence.lasted >= LONG_WAIT_THRESHOLDS * silence.patience
    # Where PyTorch's own calls can be ruled out, a long kernel is the likelier reason.
    is_stall = is_long or (was_blind and not any(each.backlog.shows_work for each in waiting))
    return Hang("on_gpus", [], waiting, None if is_stall else "gpus") if is_silent else None


def _held_up(suspects: list[Position], waiting: list[Position], silence: Silence) -> Hang:
    # Those that wait for a lock may be waiting for the one that works.
    working = [each for each in suspects if _kind(each) == "straggler"]
    stuck = [
        each for each in suspects if each not in working and not (working and _awaits_lock(each))
    ]
    excuses = {each.rank: _excuse(each, waiting, silence) for each in stuck + working}
    culprits = [each for each in stuck + working if not excuses[each.rank]] or stuck + working
    first = culprits[0]
    alike = [each for each in culprits if _kind(each) == _kind(first)]
    return Hang(_kind(first), alike, waiting, excuses[first.rank])


def _kind(position: Position) -> str:
    view, wait = position.view, position.wait
    if position.has_left:
        return "left"
    if not view.look:
        return "unseen"
    if position.is_stopped or (_awaits_lock(position) and not view.busy):
        return "blocked"
    if position.waits_for_gpu:
        return "blocked"
    works = not wait or view.working or (position.in_backward and view.busy)
    return "straggler" if works else "blocked"


def _excuse(position: Position, waiting: list[Position], silence: Silence) -> str | None:
    view = position.view
    if position.has_left or position.is_stopped:
        return None
    progressing = view.busy if _awaits_lock(position) else position.progressing
    recent = (
        silence.until - max(view.progressed, silence.since)
        < LONG_WAIT_THRESHOLDS * silence.patience
    )
    # Where all evaluate together, they keep in step as they do in training.
    alone = position.phase == "saving" or all(each.phase != position.phase for each in waiting)
    if position.phase in _GOOD_REASONS and recent and (alone or progressing):
        return position.phase
    # A barrier is how a script says that the others are meant to wait.
    at_a_barrier = waiting and all(each.function == "barrier" for each in waiting)
    is_short = silence.lasted < LONG_WAIT_THRESHOLDS * silence.patience
    if position.rank == 0 and at_a_barrier and view.working and is_short and not silence.starting:
        return "own_task"
    # Start-up has broadcasts, barriers and gathers.
    reduces = any(
        each.lacks_ebpf and (each.in_backward or each.op == "all_reduce") for each in waiting
    )
    if (position.lacks_ebpf or view.is_near_limit) and not position.stack and progressing:
        # It may well be saving or evaluating.
        return "unread" if is_short else None
    if silence.starting and progressing and not reduces:
        return "starting"
    rhythm = position.case.job.rhythm
    usual = rhythm.pauses.get(view.place, 0) if rhythm and view.main_stack else 0
    if silence.lasted < _TIMES_THE_EARLIER_PAUSE * usual:
        return "usual"
    if _awaits_lock(position) and recent:
        unseen_holder = not view.lock_holder and not is_whole_job_here(position)
        return "lock" if view.lock_holder_works or unseen_holder else None
    is_idle = position.rank == 0 and not _is_obstructed(position) and view.working is False
    is_idle &= not position.works
    return "idle" if is_idle and not position.shows_training and _await_requests(waiting) else None


def _await_requests(waiting: list[Position]) -> bool:
    return bool(waiting) and all(
        each.op in HANDING_OUT and not each.shows_training for each in waiting
    )


def is_whole_job_here(position: Position) -> bool:
    job, slot = position.case.job, position.case.member.seat
    here = sum(
        bool(each.seat and slot and each.seat.attempt == slot.attempt)
        for each in job.with_role("rank")
    )
    return bool(slot and here >= slot.values.world_size)


def _all_outside(positions: list[Position], silence: Silence) -> Hang | None:
    """Nobody waits in a collective, so only what no idle program waits for counts."""
    if any(each.view.busy or each.view.busy is None for each in positions):
        return None
    if any(each.progressing and not _awaits_lock(each) for each in positions):
        return None
    stuck = [
        each
        for each in positions
        if _is_obstructed(each)
        or (each.phase == "fetching data" and each.wait and not silence.starting)
        or (len(positions) == 1 and each.wait and _has_stopped_stepping(each))
        if not _excuse(each, [], silence)
    ]
    return Hang("blocked", stuck, []) if stuck else None


def _has_stopped_stepping(position: Position) -> bool:
    """Whether a lone script has made steps, and not its last. A notebook is idle between cells."""
    member = position.case.member
    progress, slot = member.progress, member.seat
    if not progress or not slot or slot.values.world_size > 1 or is_notebook_kernel(member.command):
        return False
    # A script shares its output with a job that it has started, which has its own verdict.
    if position.case.job.hosted_at and progress.time >= position.case.job.hosted_at:
        return False
    is_done = progress.total and progress.step >= progress.total - 1
    at_a_prompt = position.wait and position.wait.kind == "input"
    return len(progress.times) >= _STEPS_OF_A_TRAINER and not is_done and not at_a_prompt


def _rendezvous(waiting: list[Position], outside: list[Position], silence: Silence) -> Hang | None:
    has_settled = not any(each.progressing for each in waiting + outside)
    timed_out = any(each.timed_out for each in waiting)
    if not has_settled and not timed_out:
        return None
    is_early = silence.lasted < _RENDEZVOUS_THRESHOLDS * silence.patience
    awaits_nodes = not waiting[0].case.job.launcher or not is_whole_job_here(waiting[0])
    return Hang("rendezvous", [], waiting, "elsewhere" if is_early and awaits_nodes else None)


def _all_inside(
    waiting: list[Position], outside: list[Position], shared: list[Shared], silence: Silence
) -> Hang | None:
    if _has_network_trouble(silence):
        return Hang("transport", [], waiting)
    if any(
        one.rank in other.ahead_of and other.rank in one.ahead_of
        for one, other in permutations(waiting, 2)
    ):
        return _mismatch(waiting, {})
    is_long = silence.lasted >= LONG_WAIT_THRESHOLDS * silence.patience
    if not is_whole_job_here(waiting[0]):
        is_stall = is_long and not _await_requests(waiting)
        return Hang("elsewhere", [], waiting, None if is_stall else "elsewhere")
    if outside or (_may_be_slow(waiting, silence) and not is_long):
        return None
    if group := _group_in_one_call(waiting, shared):
        return Hang("transport", [], group)
    if waiting[0].lacks_ebpf:
        named = {each.function for each in waiting}
        differ = len(named) > 1 and None not in named
        return _mismatch(waiting, {}) if differ else Hang("uncounted", [], waiting)
    lines = {tuple(frame.line for frame in each.stack) for each in waiting if each.stack}
    ops = {each.op for each in waiting}
    # With NCCL a rank runs ahead, to wherever it next waits for its GPU.
    are_in_their_calls = all(each.function or not each.uses_nccl for each in waiting)
    differ = are_in_their_calls and (len(lines) > 1 or len(ops - {None}) > 1)
    if differ or ops in ({"recv"}, {"send"}):
        return _mismatch(waiting, {})
    return Hang("uncounted", [], waiting)


def _group_in_one_call(waiting: list[Position], shared: list[Shared]) -> list[Position]:
    """Return the ranks of a group that have all entered a call which was compared and matches."""
    for members in shared:
        if all(each.waits and each.communicator is own for each, own in members):
            counts = {own.count for _, own in members}
            if len(counts) == 1 and not any(each.op in ("send", "recv") for each, _ in members):
                return [each for each, _ in members]
    for group in sorted({each.work.group for each in waiting if each.work and each.work.group}):
        ranks = members_of(group, waiting)
        calls = [each.work.call for each in ranks if each.work and each.work.group == group]
        ops = sorted({each.op for each in calls})
        is_pair = len(ranks) == 2 and ops == ["recv", "send"]
        is_one = len({each.number for each in calls}) == 1 == len(ops)
        is_one &= ops[0] not in (UNKNOWN_OP, *TRANSFERS)
        if len(calls) == len(ranks) > 1 and (is_pair or is_one):
            return ranks
    return []


def _may_be_slow(waiting: list[Position], silence: Silence) -> bool:
    """gloo uses a processor only to move data. NCCL always does, and first has to connect."""
    if any(each.timed_out for each in waiting):
        return False
    with_nccl = any(each.uses_nccl for each in waiting)
    return any(each.view.busy for each in waiting) and (silence.starting or not with_nccl)


def _first_difference(waiting: list[Position], shared: list[Shared]) -> dict[int, AnyCall]:
    """Return the calls, by rank, with the lowest number at which the ranks of a group differ."""
    alike: dict[tuple[int, object], dict[int, AnyCall]] = defaultdict(dict)
    for index, members in enumerate(shared):
        for position, communicator in members:
            for call in communicator.recent if position in waiting else ():
                alike[call.number, index][position.rank] = call
    for position in waiting:
        for work in position.works:
            if work.group and not work.is_transfer and work.call.op != UNKNOWN_OP:
                alike[work.call.number, work.group][position.rank] = work.call
    for _, calls in sorted(alike.items(), key=lambda each: each[0][0]):
        sized = [each for each in calls.values() if each.op in SAME_SIZE_EVERYWHERE]
        sizes = {(each.size, each.elements) for each in sized} - {(None, None)}
        if len({each.op for each in calls.values()}) > 1 or len(sizes) > 1:
            return calls
    return {}


def _mismatch(waiting: list[Position], calls: dict[int, AnyCall]) -> Hang:
    """The fewest that do the same are taken to have gone astray."""
    groups: dict[object, list[Position]] = defaultdict(list)
    for each in waiting:
        if each.rank in calls or not calls:
            place = each.op, each.group, *(frame.line for frame in each.stack)
            groups[calls.get(each.rank) or place].append(each)
    astray = min(reversed(groups.values()), key=len)
    return Hang("mismatch", astray, [each for each in waiting if each not in astray], calls=calls)


def _has_network_trouble(silence: Silence) -> bool:
    return bool(silence.network and silence.network.unanswered) or _has_dead_link(silence)


def _has_dead_link(silence: Silence) -> bool:
    return bool(silence.network and not all(each.up for each in silence.network.links))


def _is_obstructed(position: Position) -> bool:
    return bool(position.wait and position.wait.kind in OBSTRUCTIONS)


def _awaits_lock(position: Position) -> bool:
    return bool(position.wait and position.wait.kind in ("lock_file", "file_lock"))
