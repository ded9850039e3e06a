"""A report as the part that a node sends, and its findings back out of that on another clock."""

import json
from collections.abc import Collection
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from typing import Any

from rankwatch.model.nodes import Brief, Part, Reply
from rankwatch.model.record import Malformed, from_plain, to_plain
from rankwatch.model.report import (
    CgroupMemory,
    Finding,
    Frame,
    HostMemory,
    Job,
    Memory,
    Placement,
    PythonException,
    Report,
    Sender,
)

_MESSAGE = 300
_TIMES = ("time", "since", "started")
_LARGEST_WORLD = 1 << 20
UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)


def condense(report: Report, host: str, busy: Collection[tuple[int, bool]] = ()) -> Part:
    """Only the findings that an answer may explain go in full. `busy` is by pid."""
    stacks: dict[str, int] = {}
    working = dict(busy)

    def brief(finding: Finding) -> Brief:
        sender, raised = finding.sender, finding.exception
        stack = _as_text(finding.stack) if finding.stack and finding.role == "rank" else None
        shared = {name: getattr(finding, name) for name in _SHARED}
        return Brief(
            **shared,
            sender=Sender(sender.pid, sender.uid, sender.user, sender.comm)
            if sender and finding.cause != "launcher_teardown"
            else None,
            exception=raised and PythonException(raised.type, raised.message[:_MESSAGE]),
            stack=stacks.setdefault(stack, len(stacks)) if stack else None,
            lacks_evidence=bool(finding.missing),
            busy=working.get(finding.pid or 0),
        )

    briefs = [brief(each) for each in report.findings]
    return Part(
        host=host,
        job=report.job,
        briefs=briefs,
        tier=report.tier,
        final=report.final,
        root_cause=report.root_cause.id if report.root_cause else None,
        subject=report.subject,
        other_matches=report.other_matches,
        stacks=list(stacks),
        in_full={each.id: _as_text(each) for each in _worth_explaining(report)},
    )


def check_times(reply: Reply) -> None:
    """Raises one of UNREADABLE unless every time and size that a merge relies on makes sense."""
    times: list[str | None] = [reply.time]
    for part in reply.parts:
        job = part.job
        if not job.started or not 0 <= (job.world_size or 0) <= _LARGEST_WORLD:
            raise Malformed("a job without a start, or of an impossible size")
        times += [job.started, *(each.since for each in (job.stall, job.waiting) if each)]
        times += [each.time for each in job.warnings]
        times += [each.started for each in part.other_matches]
        for brief in part.briefs:
            times += [each.time for each in (brief, brief.exit, brief.collective) if each]
    for each in times:
        if each is not None:
            _moment(each)


def seconds_of(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def corrected(time: str, ahead: float) -> str:
    moment = _moment(time) - timedelta(seconds=ahead)
    return moment.astimezone(timezone.utc).isoformat(timespec="microseconds")


def corrected_job(job: Job, ahead: float) -> Job:
    return Job.from_dict(_with_corrected_times(job.to_dict(), ahead))


def finding_in_full(part: Part, brief: Brief, ahead: float) -> Finding:
    """In brief after all, if it was not sent or cannot be read."""
    try:
        finding = Finding.from_dict(
            _with_corrected_times(json.loads(part.in_full[brief.id]), ahead)
        )
    except (KeyError, *UNREADABLE):
        return finding_in_brief(part, brief, ahead)
    return finding.replace(id=brief.id, host=part.host, caused_by=brief.caused_by)


def finding_in_brief(part: Part, brief: Brief, ahead: float) -> Finding:
    time, end, last = brief.time, brief.exit, brief.collective
    if ahead:
        time = time and corrected(time, ahead)
        end = end and end.replace(time=end.time and corrected(end.time, ahead))
        last = last and last.replace(time=corrected(last.time, ahead))
    has_stack = brief.stack is not None and 0 <= brief.stack < len(part.stacks)
    stack = _frames(part.stacks[brief.stack or 0]) if has_stack else []
    return Finding(
        id=brief.id,
        host=part.host,
        pid=brief.pid,
        ns_pid=brief.ns_pid,
        name=brief.name,
        command=None,
        role=brief.role,
        rank=brief.rank,
        local_rank=brief.local_rank,
        attempt=brief.attempt,
        time=time,
        exit=end,
        cause=brief.cause,
        confidence=brief.confidence,
        caused_by=brief.caused_by,
        summary=brief.summary,
        advice=[],
        basis=[],
        ruled_out=[],
        missing=[],
        signal=brief.signal,
        sender=brief.sender,
        fault=None,
        memory=Memory(CgroupMemory(), HostMemory()),
        placement=Placement(False, "its node was not asked for that"),
        exception=brief.exception,
        collective=last,
        stack=stack,
        phase=brief.phase if brief.phase and 0 <= brief.phase.frame < len(stack) else None,
    )


_SHARED = (
    "id", "name", "role", "cause", "confidence", "summary", "pid", "ns_pid", "rank", "local_rank",
    "attempt", "time", "exit", "signal", "caused_by", "collective", "phase",
)  # fmt: skip


def _worth_explaining(report: Report) -> list[Finding]:
    chosen = [report.root_cause] if report.root_cause else []
    finding = report.finding(report.subject)
    while finding and finding not in chosen:
        chosen.append(finding)
        finding = report.finding(finding.caused_by)
    if stall := report.job.stall or report.job.waiting:
        ranks = [each for each in report.findings if each.role == "rank" and not each.exit]
        chosen += [each for each in ranks if each.rank in stall.ranks[:1]]
    return chosen


def _as_text(value: object) -> str:
    return json.dumps(to_plain(value), separators=(",", ":"))


@lru_cache(maxsize=256)
def _frames(text: str) -> list[Frame]:
    try:
        return from_plain(list[Frame], json.loads(text))
    except UNREADABLE:
        return []


def _moment(time: str) -> datetime:
    moment = datetime.fromisoformat(time)
    if not moment.tzinfo or not 1970 <= moment.year < 3000:
        raise Malformed(f"{time!r:.40} is not a time")
    return moment


def _with_corrected_times(plain: Any, ahead: float) -> Any:
    if isinstance(plain, list):
        return [_with_corrected_times(each, ahead) for each in plain]
    if not isinstance(plain, dict):
        return plain
    return {
        key: corrected(value, ahead)
        if key in _TIMES and isinstance(value, str)
        else _with_corrected_times(value, ahead)
        for key, value in plain.items()
    }
