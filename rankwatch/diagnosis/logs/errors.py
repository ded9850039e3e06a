"""What an exception in a log means: a cause of its own, or only news of another's death."""

from typing import Literal

from rankwatch.diagnosis.known_errors import KnownError, classify, points_to_the_group
from rankwatch.diagnosis.known_errors.workers import is_relayed
from rankwatch.model.logs import Log, LogTraceback
from rankwatch.model.report import Cause

Nature = Literal["own", "relayed", "lost_peer", "lost_worker", "timeout"]

_CHAINED = ("During handling of the above", "The above exception was the direct cause")
# In characters: from the end of one exception to the next in its chain, and from those words.
_CHAIN_GAP = 4000
_CUE_GAP = 300
_LONGEST_CHAIN = 4


def with_chains(log: Log) -> Log:
    """Return the log with each traceback knowing the exceptions that it is chained to."""
    latest: dict[tuple[int | None, ...], LogTraceback] = {}
    tracebacks = []
    for traceback in log.tracebacks:
        speaker = traceback.rank, traceback.local_rank, traceback.pid
        before = latest.get(speaker)
        if before and traceback.start - before.end <= _CHAIN_GAP:
            between = log.text[max(before.end, traceback.start - _CUE_GAP) : traceback.start]
            if any(cue in between for cue in _CHAINED):
                chain = [*before.earlier, words_of(before)][-_LONGEST_CHAIN:]
                traceback = traceback.replace(earlier=chain)
        latest[speaker] = traceback
        tracebacks.append(traceback)
    return log.replace(tracebacks=tracebacks)


def words_of(traceback: LogTraceback) -> str:
    return f"{traceback.exception.type}: {traceback.detail}"


def known_error_in(traceback: LogTraceback) -> KnownError | None:
    return classify(words_of(traceback), traceback.earlier, traceback.stack)


def nature_of(traceback: LogTraceback) -> Nature:
    return "relayed" if is_relayed(words_of(traceback)) else _nature(known_error_in(traceback))


def nature_of_words(words: str) -> Nature:
    """Of a C++ exception. A timeout that aborts is the process group's, whatever it names."""
    nature = _nature(classify(words, in_group=True))
    return "own" if nature == "lost_peer" and not points_to_the_group(words, []) else nature


def known_error(words: str) -> tuple[Cause, str] | None:
    """Return an error's cause and what to do, if both are known."""
    known = classify(words)
    return (known.cause, known.advice) if known and known.advice else None


def _nature(known: KnownError | None) -> Nature:
    match known and known.cause:
        case "collective_timeout":
            return "timeout"
        case "peer_lost":
            return "lost_peer"
        case "worker_lost":
            return "lost_worker"
    return "own"
