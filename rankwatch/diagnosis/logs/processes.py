"""Gathers what a log says of each process, and decides which tracebacks were fatal and whose."""

from signal import SIGABRT, SIGKILL, SIGTERM

from rankwatch.diagnosis.logs.clock import seconds_apart
from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.errors import nature_of
from rankwatch.diagnosis.logs.last_failure import EXITS, INNER, Episode
from rankwatch.model.logs import LogTraceback

# The other ranks go on for a step or two before they notice.
_PROGRESS_AFTER_A_RAISE = 12
_QUOTED_WITHIN = 200
_CHAINED = ("During handling", "direct cause", "Original ")

_GRACE = 25  # seconds; torchrun turns to SIGKILL after 30


def attach_tracebacks(episode: Episode, deaths: list[Death]) -> None:
    quoting = {clue.end: each for each in deaths if each.code == 1 for clue in each.clues}
    latest: dict[tuple[int | None, ...], LogTraceback] = {}
    unsigned: list[LogTraceback] = []
    for traceback in episode.tracebacks:
        if traceback.reach == "aside" or nature_of(traceback) == "relayed":
            continue
        since = episode.progress_after(traceback.end)
        speaker = traceback.rank, traceback.local_rank, traceback.pid
        if owner := _quoted_by(episode, traceback, quoting):
            owner.traceback = traceback
            quoting[traceback.end] = owner  # for the next in its chain
        elif since > (_PROGRESS_AFTER_A_RAISE if traceback.reach == "top" else 1):
            continue
        elif speaker == (None, None, None):
            unsigned.append(traceback)
        else:
            latest[speaker] = traceback
    for traceback in latest.values():
        owner = _signed_by(traceback, deaths)
        if not owner and traceback.reach == "top":
            deaths.append(owner := Death())
        if owner and not owner.traceback and (traceback.reach == "top" or owner.code == 1):
            owner.traceback = traceback
            owner.pid = owner.pid or traceback.pid
            owner.rank = traceback.rank if owner.rank is None else owner.rank
            owner.local_rank = (
                traceback.local_rank if owner.local_rank is None else owner.local_rank
            )
    _attach_unsigned(_ends_of_chains(episode, unsigned), deaths)


def _quoted_by(
    episode: Episode, traceback: LogTraceback, quoting: dict[int, Death]
) -> Death | None:
    """mp.spawn and torchrun's @record print a rank's traceback right after naming the rank."""
    end = next(
        (
            at
            for at in range(traceback.start, traceback.start - _QUOTED_WITHIN, -1)
            if at in quoting
        ),
        None,
    )
    if end is None:
        return None
    words = episode.log.text[end - 16 : traceback.start]
    return (
        quoting[end] if any(cue in words for cue in ("error:", "traceback :", *_CHAINED)) else None
    )


def _signed_by(traceback: LogTraceback, deaths: list[Death]) -> Death | None:
    ranks = [each for each in deaths if each.role == "rank"]
    for name in ("pid", "rank", "local_rank"):
        value = getattr(traceback, name)
        for each in ranks if value is not None else []:
            another_rank = None not in (traceback.rank, each.rank) and traceback.rank != each.rank
            if getattr(each, name) == value and not another_rank:
                return each
    if traceback.rank is None:
        return None
    # With no summary there are only local ranks, and every node has as many as this one.
    slots = sum(each.pid is not None for each in ranks)
    local = traceback.rank % slots if slots > 1 else traceback.rank
    unranked = [each for each in ranks if each.rank is None]
    if found := next((each for each in unranked if each.local_rank == local), None):
        return found
    without_slot = [each for each in unranked if each.local_rank is None and each.stopped_with]
    on_first_node = traceback.rank < slots and all(each.rank == each.local_rank for each in ranks)
    return without_slot[0] if len(without_slot) == 1 and slots == 2 and on_first_node else None


def _ends_of_chains(episode: Episode, tracebacks: list[LogTraceback]) -> list[LogTraceback]:
    """Without those that another was raised from, or that the next one explains."""
    kept = []
    for each, following in zip(tracebacks, [*tracebacks[1:], None], strict=False):
        between = episode.log.text[each.end : following.start][-300:] if following else ""
        if not any(cue in between for cue in _CHAINED):
            kept.append(each)
    return [each for each in kept if each.reach == "top"] or kept[-1:]


def _attach_unsigned(tracebacks: list[LogTraceback], deaths: list[Death]) -> None:
    if not tracebacks:
        return
    own = [each for each in tracebacks if nature_of(each) in ("own", "lost_worker")]
    chosen = (own or tracebacks)[0]
    silent = [each for each in deaths if each.code == 1 and not each.traceback]
    alike = len(own) == len(tracebacks) and len({each.exception.type for each in own}) == 1
    # Otherwise it could be any rank's, also one that was stopped before it could exit.
    if silent and (not own or (alike and len(own) >= len(silent))):
        for each in silent:
            each.traceback = chosen
    elif chosen.reach == "top" or not deaths:
        deaths.append(death := Death())
        death.traceback = chosen


def gather(episode: Episode, inner: bool) -> list[Death]:
    """As the launchers that know ranks tell it, or else as those around them do."""
    deaths: list[Death] = []
    by_pid: dict[int | None, list[Death]] = {}
    for clue in episode.of_kind(*EXITS, "stopped", "signalled", "memory"):
        if (clue.source in INNER) != inner or clue.source == "Python":
            continue
        if clue.kind == "memory" and clue.source not in ("srun", "Ray"):
            continue
        role = "launcher" if clue.kind == "signalled" else "rank"
        pid = clue.pid or (clue.reporter if role == "launcher" else None)
        known = (each for each in by_pid.get(pid, []) if each.role == role and each.could_be(clue))
        death = next(known, None) if pid else None
        if not death:
            deaths.append(death := Death(role))
            by_pid.setdefault(pid, []).append(death)
        death.learn(clue.replace(pid=pid))
    if inner and not any(each.clue(*EXITS, "signalled", "memory") for each in deaths):
        return []
    _presume_teardown(episode, deaths)
    attach_tracebacks(episode, deaths)
    _attach_last_words(episode, deaths)
    _add_worker(episode, deaths)
    return deaths


def _presume_teardown(episode: Episode, deaths: list[Death]) -> None:
    """For launchers that do not say whom they signal, and for a summary that was pasted alone."""
    began = min((each.start for each in episode.of_kind("teardown", "cancelled")), default=None)
    blamed = next((each for each in deaths if each.clue("blamed")), None)
    complete = bool(episode.of_kind("failed", "stopped"))
    for death in deaths:
        if death.role != "rank" or death.signal not in (SIGTERM, SIGKILL) or death.stopped_with:
            continue
        if death.clues[0].source == "torchrun":
            late = blamed and (seconds_apart(blamed.stamp, death.stamp) or 0) >= _GRACE
            other = blamed and death is not blamed and not complete
            stopped = other and (death.signal == SIGTERM or late)
        else:
            stopped = began is not None and began < death.position
        if stopped:
            death.stopped_with.append(death.signal)


def _attach_last_words(episode: Episode, deaths: list[Death]) -> None:
    for clue in episode.of_kind("timeout", "crashed"):
        signal = clue.signal or SIGABRT
        fitting = [each for each in deaths if each.role == "rank" and each.could_be(clue)]
        named = [
            each
            for each in fitting
            if (clue.pid and each.pid) or None not in (clue.rank, each.rank)
        ]
        alike = [each for each in fitting if each.signal == signal]
        if clue.rank is not None:
            alike = [each for each in alike if each.local_rank in (None, clue.rank)]
        unexplained = [each for each in fitting if not each.has_status and not each.traceback]
        if owners := named or alike or [each for each in unexplained if not each.stopped_with]:
            owners[0].learn(clue)
        elif clue.kind == "timeout" or not any(each.has_status for each in deaths):
            deaths.append(Death().learn(clue))
    # One that names no rank is said by every rank that aborts.
    if timeouts := episode.of_kind("timeout"):
        for each in deaths:
            if each.signal == SIGABRT and not each.nature:
                each.clues.append(timeouts[0])


def _add_worker(episode: Episode, deaths: list[Death]) -> None:
    # A launcher signals a rank's whole process group, so its SIGTERM reaches the workers too.
    clues = [
        each
        for each in episode.of_kind("worker")
        if each.signal != SIGTERM or not any(death.stopped_with for death in deaths)
    ]
    if not clues:
        return
    worker = Death("worker")
    for clue in clues:
        if worker.could_be(clue):
            worker.learn(clue)
    owners = [each for each in deaths if each.nature == "lost_worker"]
    named = [each for each in owners if each.traceback and str(worker.pid) in each.traceback.detail]
    for owner in (named or owners)[:1]:
        worker.rank, worker.local_rank, worker.host = owner.rank, owner.local_rank, owner.host
    deaths.append(worker)
