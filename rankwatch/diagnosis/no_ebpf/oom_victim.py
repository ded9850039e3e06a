"""Which of the processes that were dying when an OOM kill was counted was its victim."""

from collections import defaultdict
from signal import SIGKILL

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case
from rankwatch.model.process import SECOND

_TOGETHER = SECOND // 50
# The kernel can kill again while its first victim's memory is being freed.
_ONE_SHORTAGE = SECOND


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
    _put_largest_victim_first([each for each in cases if each.counted_kill])


def _put_largest_victim_first(victims: list[Case]) -> None:
    """The kernel kills the largest first, but a smaller one has exited sooner."""
    for case in sorted(victims, key=lambda each: each.last_rss):
        for other in victims:
            lead = (case.time or 0) - (other.time or 0)
            is_smaller = other.last_rss < case.last_rss and not other.member.oom_log
            if is_smaller and 0 <= lead <= _ONE_SHORTAGE:
                timeline.put_before(case, other)


def _likeliest_first(group: list[Case]) -> list[Case]:
    """A launcher kills the others only after the victim's exit. The kernel picks the largest."""
    first = min(each.time or 0 for each in group)

    def unlikeliness(case: Case) -> tuple[bool, bool, bool, int]:
        is_later = (case.time or 0) - first > _TOGETHER
        return not case.member.oom_log, bool(case.raised), is_later, -case.last_rss

    return sorted(group, key=unlikeliness)
