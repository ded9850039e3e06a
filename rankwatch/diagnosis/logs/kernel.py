"""Ties the kernel's lines, pasted or still in this machine's log, to the death in a log."""

from rankwatch.diagnosis.logs.clock import CLOCK_SKEW, falls_within, same_host
from rankwatch.diagnosis.logs.root_cause import Failure
from rankwatch.model.logs import Clue, Traces
from rankwatch.model.messages import msg
from rankwatch.model.record import Record

# A launcher tells of a death after stopping the rest, and the kernel's clock drifts.
_BEFORE, _AFTER = 60, 180


class KernelAccount(Record):
    """The lines on one process."""

    pid: int | None
    signal: int | None
    facts: dict[str, str]
    where: str  # for a sentence
    moment: float | None


def account_of(failure: Failure, traces: Traces, kind: str) -> KernelAccount | None:
    """On a pid that the root had or may have had."""
    suspects = failure.suspects
    pasted = [each for each in failure.log.clues if each.kind == kind and each.pid in suspects]
    if pasted:
        return _account(pasted, msg("The kernel's line in the log"), None)
    found = [each for each in nearby(failure, traces, kind) if each.pid in suspects]
    if not found:
        return None
    # Of several suspects, the first to go is the one that the launcher noticed.
    own = [each for each in found if each.pid == found[0].pid]
    moment = own[-1].stamp.utc if own[-1].stamp else None
    return _account(own, msg("This machine's kernel log"), moment)


def pasted_beside(failure: Failure, kind: str) -> KernelAccount | None:
    """On the one process that the kernel's lines in this part of the log tell of."""
    clues = failure.episode.of_kind(kind)
    one = len({each.pid for each in clues}) == 1
    return _account(clues, msg("The kernel's line in the log"), None) if one else None


def nearby(failure: Failure, traces: Traces, kind: str) -> list[Clue]:
    """This machine's lines that the log's host and time do not exclude."""
    if same_host(failure.host, traces.host) is False:
        return []
    return [
        each
        for each in traces.kernel_clues
        if each.kind == kind and each.stamp and _time_fits(failure, each.stamp.utc)
    ]


def _time_fits(failure: Failure, moment: float) -> bool:
    modified = failure.log.modified
    if modified and moment > modified + CLOCK_SKEW:
        return False
    stamp = failure.stamp
    return not stamp or falls_within(stamp, moment - _BEFORE, moment + _AFTER, any_zone=True)


def _account(clues: list[Clue], where: str, moment: float | None) -> KernelAccount:
    own = [each for each in clues if each.pid == clues[0].pid]
    facts = {name: value for each in own for name, value in each.facts.items()}
    return KernelAccount(own[0].pid, own[-1].signal, facts, where, moment)
