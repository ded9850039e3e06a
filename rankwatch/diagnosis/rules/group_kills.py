"""Makes one cause of one event that ends several processes at once."""

from collections import defaultdict

from rankwatch.diagnosis.case import Case, Verdict, sender_key
from rankwatch.diagnosis.memory.holders import memory_at_death
from rankwatch.diagnosis.memory.patterns import surroundings_of
from rankwatch.diagnosis.rules.signals import (
    stopped_by,
)
from rankwatch.model.messages import msg
from rankwatch.model.oom_daemons import memory_watchdog
from rankwatch.model.process import SECOND
from rankwatch.model.text import printable

_AT_ONCE = 2 * SECOND


def find_incidents(cases: list[Case]) -> list[tuple[Case, list[Case]]]:
    """Each as the process that stands for it and the others, for whom it is the cause."""
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in cases:
        if (key := _incident_of(case)) and case.time:
            same = groups[key]
            if not same or case.time - (same[0].time or 0) <= _AT_ONCE:
                same.append(case)
    incidents = []
    for group in groups.values():
        if len(group) > 1:
            lead = max(group, key=_is_launcher if stopped_by(group[0]) else _size)
            incidents.append((lead, [each for each in group if each is not lead]))
    return incidents


def explain_as_part_of(case: Case, lead: Case) -> Verdict:
    assert lead.verdict
    values = {"process": case.title, "other": lead.short_name}
    summary = msg("{process} was ended together with {other}.", **values)
    if case.is_oom_victim:
        summary = msg(
            "{process} was killed together with {other}, because memory.oom.group is set on "
            "{cgroup}.",
            cgroup=printable(_dying_group(case) or ""),
            **values,
        )
    return Verdict(lead.verdict.cause, lead.verdict.confidence, summary, reason=lead.verdict.reason)


def _incident_of(case: Case) -> object:
    sender = case.trigger and case.trigger.sender
    if sender and (stopped_by(case) or memory_watchdog(sender)):
        return sender_key(case.trigger)
    return _dying_group(case) if case.is_oom_victim else None


def _dying_group(case: Case) -> str | None:
    around = surroundings_of(case.job, case.member)
    return around.dies_together if around else None


def _is_launcher(case: Case) -> tuple[bool, bool]:
    return case.member.role == "launcher", case.member.role == "rank"


def _size(case: Case) -> tuple[int, bool]:
    memory = memory_at_death(case.member)
    return memory.anon if memory else 0, case.member.role == "rank"
