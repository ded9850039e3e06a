"""Corrects the order of exits, where a failure is known to be overtaken by its consequences."""

import re
from signal import SIGHUP, SIGINT, SIGTERM

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.raised import blames_a_child, is_lost_connection
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import SECOND

# A dying process closes its sockets before its exit shows, and a peer can be quicker than that.
_OVERTAKING = SECOND // 4
# One that raises can close them long before it has printed and left.
_SHUTDOWN = 60 * SECOND
_STOPS = (SIGTERM, SIGINT, SIGHUP)
_GOT_A_SIGNAL = re.compile(r"SignalException: Process \d+ got signal: (\d{1,2})\b")


def order_without_probes(job: JobEvidence, cases: list[Case]) -> None:
    ranks = [
        each
        for each in cases
        if each.member.role == "rank" and each.attempt == job.attempt and each.failed and each.time
    ]
    telling = [each for each in ranks if _is_telling(each)]
    # Where every other rank says that it lost a connection, the one that does not is the peer.
    silent = [each for each in ranks if not each.raised]
    if not telling and len(ranks) > len(silent) == 1 and silent[0].exit_code == 1:
        telling = silent
    if first := min(telling, key=lambda each: each.time or 0, default=None):
        for case in ranks:
            lead = (first.time or 0) - (case.time or 0)
            is_victim = case.raised or case.exit_code == 1 or case.status_unknown
            window = _SHUTDOWN if case.raised else _OVERTAKING
            if case not in telling and is_victim and 0 <= lead <= window:
                first.time = (case.time or 0) - 1
    launcher = next((each for each in cases if each.member.role == "launcher"), None)
    earliest = min(ranks, key=lambda each: each.time or 0, default=None)
    # A launcher stops its ranks first, and says why last.
    if launcher and launcher.raised and earliest and not telling:
        own_trouble = not launcher.raised.type.endswith("ChildFailedError")
        if own_trouble and not blames_a_child(launcher.raised) and earliest.exit_code != 1:
            launcher.time = min(launcher.time or 0, (earliest.time or 0) - 1)


def signal_told_by(launcher: Case) -> int | None:
    told = launcher.raised and _GOT_A_SIGNAL.search(launcher.raised.text)
    return int(told[1]) if told else None


def _is_telling(case: Case) -> bool:
    """Whether it ended in a way that losing a peer, or being stopped, would not account for."""
    if case.raised:
        return not is_lost_connection(case.raised)
    if case.is_oom_victim:
        return True
    return not case.status_unknown and case.exit_code != 1 and case.exit_signal not in _STOPS
