"""Which of the processes that were dying when an OOM kill was counted was its victim."""

from collections import defaultdict
from signal import SIGKILL

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case
from rankwatch.model.process import SECOND

_TOGETHER = SECOND // 50


def find_counted_kills(cases: list[Case]) -> None:
    suspects: dict[tuple[str, int], list[Case]] = defaultdict(list)
    for case in cases:
        end = case.member.exit
        if end and end.counted_kill and (end.signal == SIGKILL or end.status is None):
            suspects[end.counted_kill.cgroup, end.counted_kill.time].append(case)
    for group in suspects.values():
        counts = [each.member.exit.counted_kill for each in group if each.member.exit]
        kill = max(filter(None, counts), key=lambda each: each.kills)
        for case in _likeliest_first(group)[: kill.kills]:
            case.counted_kill, case.failed, case.raised = kill, True, None
            timeline.put_no_later_than(case, kill.time)


def _likeliest_first(group: list[Case]) -> list[Case]:
    """A launcher kills the others only after the victim's exit. The kernel picks the largest."""
    first = min(each.time or 0 for each in group)

    def unlikeliness(case: Case) -> tuple[bool, bool, bool, int]:
        size = case.member.memory.rss if case.member.memory else 0
        is_later = (case.time or 0) - first > _TOGETHER
        return not case.member.oom_log, bool(case.raised), is_later, -size

    return sorted(group, key=unlikeliness)
