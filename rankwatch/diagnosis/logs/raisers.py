"""Decides which tracebacks were fatal, and whose they are."""

from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.episode import Episode
from rankwatch.diagnosis.logs.errors import nature_of
from rankwatch.model.logs import Traceback

# The other ranks go on for a step or two before they notice.
_PROGRESS_AFTER_A_RAISE = 12
_QUOTED_WITHIN = 200
_CHAINED = ("During handling", "direct cause", "Original ")


def attach_tracebacks(episode: Episode, deaths: list[Death]) -> None:
    quoting = {clue.end: each for each in deaths if each.code == 1 for clue in each.clues}
    latest: dict[tuple[int | None, ...], Traceback] = {}
    unsigned: list[Traceback] = []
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


def _quoted_by(episode: Episode, traceback: Traceback, quoting: dict[int, Death]) -> Death | None:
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


def _signed_by(traceback: Traceback, deaths: list[Death]) -> Death | None:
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
    seats = sum(each.pid is not None for each in ranks)
    local = traceback.rank % seats if seats > 1 else traceback.rank
    unranked = [each for each in ranks if each.rank is None]
    if found := next((each for each in unranked if each.local_rank == local), None):
        return found
    unseated = [each for each in unranked if each.local_rank is None and each.stopped_with]
    on_first_node = traceback.rank < seats and all(each.rank == each.local_rank for each in ranks)
    return unseated[0] if len(unseated) == 1 and seats == 2 and on_first_node else None


def _ends_of_chains(episode: Episode, tracebacks: list[Traceback]) -> list[Traceback]:
    """Without those that another was raised from, or that the next one explains."""
    kept = []
    for each, following in zip(tracebacks, [*tracebacks[1:], None], strict=False):
        between = episode.log.text[each.end : following.start][-300:] if following else ""
        if not any(cue in between for cue in _CHAINED):
            kept.append(each)
    return [each for each in kept if each.reach == "top"] or kept[-1:]


def _attach_unsigned(tracebacks: list[Traceback], deaths: list[Death]) -> None:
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
