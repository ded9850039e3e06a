"""Compares the ranks' timeouts: who was missing or in another collective, if anybody."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.last_failure import EXITS, Episode
from rankwatch.model.dumps import Dump
from rankwatch.model.heartbeats import UNKNOWN_OP
from rankwatch.model.logs import Wait
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.text import duration, printable, rank_list, sentence, short_place

# Ranks number these by pairs, or give them different sizes.
_PAIRWISE = re.compile("SEND|RECV|COALESCED$")
_UNEVEN = re.compile("ALLTOALL|^GATHER|^SCATTER")
_NAMES_THE_ABSENT = re.compile(
    r"\[(?P<seat>\d{1,7})\] is setting up NCCL communicator and retrieving ncclUniqueId from "
    r"\[(?P<absent>\d{1,7})\]|Ranks? (?P<late>\d{1,7}(?:, \d{1,7}){0,63}) failed to pass monitored"
)
_ABOUT_NCCL = re.compile(r"NCCL|frame #|Exception raised from|terminate called|what\(\)|^\W*$")
_MOST_RANKS = 1 << 20
_LISTED = 40
RECORD_CALLS = msg(
    "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1 to record each call."
)
_TRANSPORT = msg(
    "check the network between the ranks: NCCL_DEBUG=INFO shows the transport in use, and "
    "NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 tries another."
)
_BY_THE_WATCHDOG = msg("NCCL's watchdog logged the timeout.")
_WHO_WAS_AWAITED = msg("Which rank the others were waiting for.")
_MOST_PLACES = 3


class Hang(NamedTuple):
    kind: Literal["absent", "mismatch", "transport", "undecided"]
    verdict: Verdict
    rank: int | None = None  # the one at fault
    is_from_dumps: bool = False


def compare_timeouts(episode: Episode, deaths: list[Death], waiter: Death) -> Hang | None:
    if hang := _compare_dumps(episode.dumps):
        return hang._replace(is_from_dumps=True)
    hang = _named_by_the_error(episode, waiter) or _compare_lines(episode, deaths, waiter)
    logged = {each.rank for each in episode.waits if each.rank is not None}
    if episode.dumps and logged <= episode.dumps.keys() and (not hang or hang.kind == "undecided"):
        return _undecided_by_dumps(episode.dumps)
    return hang


def _compare_lines(episode: Episode, deaths: list[Death], waiter: Death) -> Hang | None:
    groups = _oldest_waits(episode)
    mismatches = (_mismatch(waits) for waits in groups.values())
    if hang := next(filter(None, mismatches), None):
        return hang
    if not groups:
        return None
    limit = waiter.fact("limit")
    waited = duration(int(limit) / 1000) if limit else msg("until the timeout")
    waits = max(groups.values(), key=len)
    if len({rank for each in groups.values() for rank in each}) == 1:
        return _in_one_collective(episode, deaths, waits, waited)
    if len(groups) > 1 or len({each.number for each in waits.values()}) > 1:
        return _apart(episode, deaths, groups)
    return _in_one_collective(episode, deaths, waits, waited)


def _oldest_waits(episode: Episode) -> dict[str | None, dict[int, Wait]]:
    """Return each group's oldest unfinished collectives, by the rank in the job if known."""
    named = {(each.rank, each.seat): each.group for each in episode.waits if each.group}
    timeouts = [each for each in episode.waits if each.operation]
    # The copy that an abort prints lacks the rank in the job.
    timeouts = [each for each in timeouts if each.rank is not None] or timeouts
    only = next(iter(named.values())) if len(set(named.values())) == 1 else None
    groups: dict[str | None, dict[int, Wait]] = defaultdict(dict)
    for wait in sorted(timeouts, key=lambda each: each.number or 0):
        rank = wait.seat if wait.rank is None else wait.rank
        # Otherwise the group is not known, and sizes differ between groups.
        group = wait.group or named.get((wait.rank, wait.seat))
        group = group or (only if rank == wait.seat else f"of rank {rank}")
        first = groups[group].setdefault(rank, wait)
        if first.number == wait.number and _call(first) != _call(wait):  # two ranks in one seat
            return {}
    return groups


def _call(wait: Wait) -> tuple[str | None, int | None]:
    return wait.operation, None if _UNEVEN.search(wait.operation or "") else wait.size


def _mismatch(waits: dict[int, Wait], dumps: dict[int, Dump] | None = None) -> Hang | None:
    calls: dict[int, dict[tuple[str | None, int | None], list[int]]] = defaultdict(dict)
    for rank, wait in waits.items():
        if wait.number is not None and not _PAIRWISE.search(wait.operation or ""):
            calls[wait.number].setdefault(_call(wait), []).append(rank)
    number = min((each for each in calls if len(calls[each]) > 1), default=None)
    if number is None:
        return None
    sides = sorted(calls[number].items(), key=lambda side: (len(side[1]), side[1]))
    told = []
    for (operation, size), ranks in (sides[0], sides[-1]):
        call = str(operation)
        if size is not None:
            call = msg("{call} of size {size}", call=call, size=f"{size:,}")
        told.append(
            _ranks_in(
                ranks, _at_its_line(call, dumps[ranks[0]], waits[ranks[0]]) if dumps else call
            )
        )
    both = msg("{one}, but {other}", one=told[0], other=told[1])
    if more := len(sides) - 2:
        both = plural(
            more, "{calls}, and {count} more kind", "{calls}, and {count} more kinds", calls=both
        )
    verdict = Verdict(
        "hang_mismatch",
        "inferred",
        msg("The ranks called different collectives: {calls}.", calls=both),
        advice=[
            msg(
                "Every rank must call the same collectives in the same order and size. Look for "
                "what only some ranks do, such as an evaluation, a metric, a skipped batch or an "
                "extra one. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call."
            )
        ],
        basis=[
            msg(
                "NCCL's watchdog gives the same sequence number, {number}, for these calls.",
                number=number,
            )
        ],
        missing=[msg("The Python lines that called them.")],
    )
    if dumps:
        verdict.basis = [
            msg(
                "PyTorch's Flight Recorder dumps give both calls the number {number}.",
                number=number,
            )
        ]
        verdict.missing = []
    is_alone = len(sides[0][1]) == 1 < len(sides[1][1])
    return Hang("mismatch", verdict, sides[0][1][0] if is_alone else None)


def _in_one_collective(
    episode: Episode, deaths: list[Death], waits: dict[int, Wait], waited: str
) -> Hang | None:
    wait = next(iter(waits.values()))
    call = _named(wait)
    if _PAIRWISE.search(wait.operation or ""):
        return None
    is_world = all(rank == each.seat for rank, each in waits.items())
    world = episode.world_size if (episode.world_size or 0) > max(waits) else None
    absent = _absent(episode, deaths, set(waits), world) if is_world else []
    waiting = _listed(list(waits))
    if proven := _never_called(episode, waits, absent, deaths):
        late, basis = proven
        summary = msg(
            "{ranks} did not reach {call}, in which {waiting} waited {duration}.",
            ranks=sentence(_listed(late)),
            call=call,
            waiting=waiting,
            duration=waited,
        )
        return _absent_ranks(late, summary, basis)
    if is_world and world == len(waits):
        summary = msg(
            "All {count} ranks waited {duration} in the same collective, {call}, so no rank is "
            "missing.",
            count=world,
            duration=waited,
            call=call,
        )
        return _transport(summary, msg("Every rank logged a timeout of that call."))
    if len(waits) == 1:
        return None
    verdict = Verdict(
        "collective_timeout",
        "inferred",
        msg(
            "{ranks} waited {duration} in the same collective, {call}, and timed out.",
            ranks=sentence(waiting),
            duration=waited,
            call=call,
        ),
        advice=[
            msg(
                "If the job has more ranks, add their output to --log. If it has no more, {check}",
                check=_TRANSPORT,
            )
        ],
        basis=[_BY_THE_WATCHDOG],
        missing=[msg("Whether these are all of the job's ranks.")],
    )
    if absent:
        verdict.advice = [
            join(
                [
                    msg(
                        "Read the last output of {ranks}, for which this log has no timeout. "
                        "Check other log files for one too.",
                        ranks=_listed(absent),
                    ),
                    RECORD_CALLS,
                ]
            )
        ]
        verdict.missing = [
            msg("Whether a rank did not make the call, or only its output is missing.")
        ]
    return Hang("undecided", verdict)


def _transport(summary: str, basis: str) -> Hang:
    verdict = Verdict(
        "hang_transport",
        "inferred",
        summary,
        advice=[msg("Check that each rank has its own GPU. Then {check}", check=_TRANSPORT)],
        basis=[basis],
        missing=[msg("The state of the network between the ranks.")],
    )
    return Hang("transport", verdict)


def _absent(
    episode: Episode, deaths: list[Death], waiting: set[int], world: int | None
) -> list[int]:
    """Return the ranks that the log shows to exist, and that logged no timeout."""
    ranks = [each.rank for each in deaths if each.rank is not None and _is_a_ranks(each)]
    known = {*waiting, *ranks, *(each.rank for each in episode.waits if each.rank is not None)}
    on_one_node = len(episode.of_kind("failed")) == 1 and not episode.log.repeats
    pids = {each.pid for each in episode.of_kind("member", "stopped", "failed") if each.pid}
    here = len(pids) if on_one_node else 0
    # A log of one node of many begins at that node's first rank.
    first = min(known) // here * here if here else 0
    last = max(max(known) + 1, first + here)
    return [each for each in range(min(world or last, _MOST_RANKS)) if each not in waiting][
        0 if world else first :
    ]


def _is_a_ranks(death: Death) -> bool:
    return death.role == "rank" and not (death.clues and death.clues[0].source == "srun")


def _never_called(
    episode: Episode, waits: dict[int, Wait], absent: list[int], deaths: list[Death]
) -> tuple[list[int], str] | None:
    """Return the ranks that did not reach the collective, and what shows that."""
    wait = next(iter(waits.values()))
    groups = {each.group for each in episode.waits if each.rank in waits or each.rank is None}
    idle = {
        each.seat if each.rank is None else each.rank: each.enqueued
        for each in episode.waits
        if each.enqueued is not None and each.group in groups
    }
    behind = [
        rank for rank, last in idle.items() if rank not in waits and last < (wait.number or 0)
    ]
    if behind and (not absent or set(absent) - idle.keys() == set() or len(behind) == 1):
        return sorted(behind), msg(
            "Its watchdog logged that its last call in that group was number {number}.",
            number=idle[behind[0]],
        )
    absent = [each for each in absent if each not in idle]
    # A launcher may stop a rank just before its own timeout, so the absent have to be few.
    are_few = len(absent) * 3 <= len(waits) or len(absent) == 1 < len(waits)
    if absent and are_few and _has_every_timeout(episode, deaths, absent):
        return absent, msg(
            "The other ranks logged a timeout of that call, and then the launcher ended the job."
        )
    return None


def _has_every_timeout(episode: Episode, deaths: list[Death], absent: list[int]) -> bool:
    """Whether the log begins before the timeouts, ends after them, and has those ranks' node."""
    first = episode.of_kind("timeout")[0].start
    before = episode.log.text[max(first - (1 << 16), 0) : first].split("\n")[1:-1]
    begins_earlier = any(not _ABOUT_NCCL.search(line) for line in before)
    aborted = {each.rank for each in deaths if each.nature == "timeout" and not each.fact("heard")}
    is_whole = begins_earlier and bool(episode.of_kind(*EXITS))
    return is_whole and len(absent) == 1 and absent[0] not in aborted


def _apart(
    episode: Episode, deaths: list[Death], groups: dict[str | None, dict[int, Wait]]
) -> Hang:
    places: dict[str, list[int]] = defaultdict(list)
    for waits in groups.values():
        for rank, wait in waits.items():
            places[_named(wait)].append(rank)
    ordered = sorted(places.items(), key=lambda place: len(place[1]))
    shown = [*ordered[:2], *ordered[2:][-1:]]
    told = _places([_ranks_in(ranks, call) for call, ranks in shown], len(ordered))
    if len(places) == 1:
        summary = msg("Ranks timed out in several process groups: {places}.", places=told)
    elif len(groups) > 1:
        summary = msg("Ranks timed out in different process groups: {places}.", places=told)
    else:
        summary = msg("Ranks timed out at different points: {places}.", places=told)
    verdict = Verdict(
        "collective_timeout",
        "inferred",
        summary,
        advice=[
            join(
                [
                    msg(
                        "Read the last output of the smallest of these sets of ranks, and of any "
                        "rank that logged no timeout."
                    ),
                    RECORD_CALLS,
                ]
            )
        ],
        basis=[_BY_THE_WATCHDOG],
        missing=[_WHO_WAS_AWAITED],
    )
    waiting = {rank for waits in groups.values() for rank in waits}
    if absent := _absent(episode, deaths, waiting, None):
        verdict.basis.append(msg("The log has no timeout from {ranks}.", ranks=_listed(absent)))
    return Hang("undecided", verdict)


def _compare_dumps(dumps: dict[int, Dump]) -> Hang | None:
    """Unlike a log, a dump has the ranks of each group, and how far its own had come in each."""
    groups: dict[str, dict[int, Wait]] = defaultdict(dict)
    for rank, dump in sorted(dumps.items()):
        for each in dump.unfinished:
            if not each.is_transfer:
                number, op, size = each.call
                groups[each.group][rank] = Wait(rank, rank, each.group, op, number, size)
    for waits in groups.values():
        named = {rank: wait for rank, wait in waits.items() if wait.operation != UNKNOWN_OP}
        if hang := _mismatch(named, dumps):
            return hang
    complete = []
    for group, waits in groups.items():
        first, wait = min(waits.items(), key=lambda each: each[1].number or 0)
        ranks, call = dumps[first].members[group], _at_its_line(_named(wait), dumps[first], wait)
        here = [dumps[rank] for rank in ranks if rank in dumps]
        behind = [each for each in here if each.entered.get(group, 0) < (wait.number or 0)]
        # One that waits in another call may itself be held up there.
        if absent := [each.rank for each in behind if not each.unfinished]:
            basis = msg(
                "PyTorch's Flight Recorder dumps show that it had finished all of its earlier "
                "calls."
            )
            summary = msg(
                "{ranks} did not reach {call}, in which {waiting} waited.",
                ranks=sentence(_listed(absent)),
                call=call,
                waiting=_listed(list(waits)),
            )
            return _absent_ranks(absent, summary, basis)
        oldest = [each.unfinished[0] for each in here if each.unfinished]
        same = [each for each in oldest if (each.group, each.call) == (group, oldest[0].call)]
        if len(same) == len(waits) == len(ranks) > 1 and wait.operation != UNKNOWN_OP:
            complete.append((ranks, call))
    for ranks, call in complete[:1]:
        basis = msg(
            "In PyTorch's Flight Recorder dumps, this is the oldest unfinished call of every rank "
            "in the group."
        )
        summary = msg(
            "{ranks} waited in the same collective, {call}, so no rank is missing.",
            ranks=sentence(_listed(ranks)),
            call=call,
        )
        return _transport(summary, basis)
    return None


def _undecided_by_dumps(dumps: dict[int, Dump]) -> Hang:
    places: dict[tuple[str, str], list[int]] = defaultdict(list)
    members: dict[str, list[int]] = {}
    for rank, dump in sorted(dumps.items()):
        for each in dump.unfinished[:1]:
            number = None if each.is_transfer else each.call.number
            is_batch = each.is_transfer and each.call.op == UNKNOWN_OP
            wait = Wait(rank, rank, each.group, each.call.op, number)
            name = msg("a batch of sends and receives") if is_batch else _named(wait)
            places[each.group, _at_its_line(name, dump, wait)].append(rank)
        members |= dump.members
    ordered = sorted(places.items(), key=lambda place: len(place[1]))
    shown = [_ranks_in(ranks, call) for (_, call), ranks in ordered[:_MOST_PLACES]]
    told = _places(shown, len(ordered))
    if len({group for group, _ in places}) > 1:
        summary = msg("Ranks timed out in different process groups: {places}.", places=told)
    else:
        summary = msg("Ranks timed out: {places}.", places=told)
    verdict = Verdict(
        "collective_timeout",
        "inferred",
        summary,
        advice=[msg("Read the last output of these ranks, and of any rank that has no dump.")],
        basis=[msg("PyTorch's Flight Recorder dumps show these calls.")],
        missing=[_WHO_WAS_AWAITED],
    )
    if absent := sorted(set().union(*members.values()) - dumps.keys()):
        verdict.basis.append(msg("There is no dump from {ranks}.", ranks=_listed(absent)))
    return Hang("undecided", verdict)


def _at_its_line(call: str, dump: Dump, wait: Wait) -> str:
    calls = (each for each in dump.unfinished if each.group == wait.group)
    frame = next((each.frame for each in calls if each.call.op == wait.operation), None)
    if not frame:
        return call
    return msg("{call} at {place}", call=call, place=printable(short_place(frame.file, frame.line)))


def _ranks_in(ranks: list[int], call: str) -> str:
    return msg("{ranks} in {call}", ranks=_listed(ranks), call=call)


def _places(shown: list[str], total: int) -> str:
    return join([*shown, msg("and more")] if total > len(shown) else shown, msg("; "))


def _named_by_the_error(episode: Episode, waiter: Death) -> Hang | None:
    if absent := waiter.fact("absent"):
        ranks = [int(each) for each in absent.split(",")]
        summary = msg(
            "{ranks} did not reach a collective that the other ranks waited in.",
            ranks=sentence(_listed(ranks)),
        )
        return _absent_ranks(ranks, summary, msg("Horovod reported the missing ranks."))
    named = _NAMES_THE_ABSENT.search(waiter.traceback.detail) if waiter.traceback else None
    if not named:
        return None
    if named["late"]:
        ranks = [int(each) for each in named["late"].split(", ")]
        summary = msg("{ranks} did not reach a monitored barrier.", ranks=sentence(_listed(ranks)))
    elif _are_ranks_of_the_job(episode, waiter):
        ranks = [int(named["absent"])]
        summary = msg(
            "Rank {rank} did not reach the first collective, in which rank {waiting} waited until "
            "its timeout.",
            rank=ranks[0],
            waiting=named["seat"],
        )
    else:
        return None
    return _absent_ranks(ranks, summary, msg("The error message of a waiting rank says so."))


def _are_ranks_of_the_job(episode: Episode, waiter: Death) -> bool:
    """Whether the errors on forming a communicator count in the job, and not in a smaller group."""
    found = ((each, _NAMES_THE_ABSENT.search(each.detail)) for each in episode.tracebacks)
    seats = [(each.rank, int(named["seat"])) for each, named in found if named and named["seat"]]
    is_own = all(rank in (None, seat) for rank, seat in seats)
    return is_own and waiter.rank in (None, *(seat for _, seat in seats))


def _absent_ranks(ranks: list[int], summary: str, basis: str) -> Hang:
    verdict = Verdict(
        "collective_timeout",
        "inferred",
        summary,
        advice=[
            msg(
                "Read the last output of {ranks}. If one rank does long work, such as preparing "
                "data or saving, do that work beforehand or raise timeout= in init_process_group "
                "(Trainer: --ddp_timeout).",
                ranks=_listed(ranks),
            )
        ],
        basis=[basis],
        missing=[msg("Whether it was slow, was stuck, or had left the training loop.")],
    )
    return Hang("absent", verdict, ranks[0])


def _named(wait: Wait) -> str:
    if wait.number is None:
        return str(wait.operation)
    return msg("{call} number {number}", call=wait.operation, number=wait.number)


def _listed(ranks: list[int]) -> str:
    whole = rank_list(ranks)
    if len(whole) <= _LISTED:
        return whole
    first = whole[len("ranks ") : _LISTED].rpartition(", ")[0]
    return msg("{count} ranks ({first}, ...)", count=f"{len(ranks):,}", first=first)
