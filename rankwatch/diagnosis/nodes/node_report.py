"""The report that one node sends on a job, and how it reads on the clock of the node that asks."""

import json
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from itertools import pairwise
from typing import Any

from rankwatch.model.folding import some_nodes, some_ranks
from rankwatch.model.legacy import pid_on_node, reason_of
from rankwatch.model.messages import msg, sentence
from rankwatch.model.nodes import (
    BEHIND,
    SILENT,
    Clock,
    FindingSummary,
    NodeReport,
    NodeResult,
    Reply,
)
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
from rankwatch.model.slowdowns import Pace, PacePoint
from rankwatch.model.text import name_pid
from rankwatch.model.text import seconds_of as seconds_of

_MESSAGE = 300
# From the latest on. Nodes save at different times, so the last minutes have to be fine enough.
_POINTS_AS_ONE = (2, 2, 2, 2, 4, 4, 1, 1, 1, 2, 3, 6, 8)
_TIMES = ("time", "since", "started", "until")
_LARGEST_WORLD = 1 << 20
_LONGEST_RUN = 1e9
UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)

# From closing its connections to the exit of a rank, and to its peers' noticing.
SHUTDOWN = 60.0
# How far two clocks may have drifted apart, in each second from an event to their comparison.
_DRIFT = 20e-6
# A clock that was not read is taken to be set, but not well.
_UNREAD_CLOCK = Clock(0.0, 5.0)
# How long a launcher waits for the other nodes, and a rank for its peers, by default at most.
_RENDEZVOUS_TIMEOUT = 900.0
_COLLECTIVE_TIMEOUT = 2100.0


def condense(report: Report, host: str, busy: Collection[tuple[int, bool]] = ()) -> NodeReport:
    """Only the findings that an answer may explain go in full. `busy` is by pid."""
    stacks: dict[str, int] = {}
    working = dict(busy)

    def brief(finding: Finding) -> FindingSummary:
        sender, raised = finding.sender, finding.exception
        stack = _as_text(finding.stack) if finding.stack and finding.role == "rank" else None
        shared = {name: getattr(finding, name) for name in _SHARED}
        return FindingSummary(
            **shared,
            reason=reason_of(finding),
            sender=Sender(sender.pid, sender.uid, sender.user, sender.comm)
            if sender and finding.cause != "launcher_teardown"
            else None,
            exception=raised and PythonException(raised.type, raised.message[:_MESSAGE]),
            stack=stacks.setdefault(stack, len(stacks)) if stack else None,
            lacks_evidence=bool(finding.missing),
            busy=working.get(finding.pid or 0),
        )

    briefs = [brief(each) for each in report.findings]
    return NodeReport(
        host=host,
        job=report.job.replace(pace=_in_brief(report.job.pace)),
        briefs=briefs,
        tier=report.tier,
        final=report.final,
        root_cause=report.root_cause.id if report.root_cause else None,
        subject=report.subject,
        other_matches=report.other_matches,
        stacks=list(stacks),
        in_full={each.id: _as_text(each) for each in _worth_explaining(report)},
    )


def _in_brief(pace: Pace | None) -> Pace | None:
    """Keep few points, since a merge reads those of every node."""
    if not pace:
        return None
    ends = [len(pace.points)]
    for size in _POINTS_AS_ONE:
        ends.append(max(ends[-1] - size, 0))
    groups = [pace.points[start:end] for end, start in pairwise([*ends, 0]) if start < end]
    return pace.replace(points=[_as_one(each) for each in reversed(groups)])


def _as_one(points: list[PacePoint]) -> PacePoint:
    seconds, paced = (
        sum(each.seconds for each in points),
        [each for each in points if each.step_seconds],
    )
    steps = sum(each.seconds / (each.step_seconds or 1) for each in paced)
    waiting = zip(
        *([share * each.seconds for share in each.waiting] for each in points), strict=True
    )
    return PacePoint(
        points[-1].time,
        seconds,
        sum(each.seconds for each in paced) / steps if steps else None,
        [round(sum(each) / seconds, 2) for each in waiting],
    )


def check_times(reply: Reply) -> None:
    """Raises one of UNREADABLE unless every time and size that a merge relies on makes sense."""
    times: list[str | None] = [reply.time]
    for part in reply.parts:
        job = part.job
        if not job.started or not 0 <= (job.world_size or 0) <= _LARGEST_WORLD:
            raise Malformed(msg("a job has no start time, or an impossible size"))
        times += [job.started, *(each.since for each in (job.stall, job.waiting, job.slow) if each)]
        times += [job.slow.until] if job.slow else []
        times += [each.time for each in job.pace.points] if job.pace else []
        if job.pace and not all(0 < each.seconds < _LONGEST_RUN for each in job.pace.points):
            raise Malformed(msg("a job's step times cover an impossible period"))
        times += [each.time for each in job.warnings]
        times += [each.started for each in part.other_matches]
        for brief in part.briefs:
            times += [each.time for each in (brief, brief.exit, brief.collective) if each]
    for each in times:
        if each is not None:
            _moment(each)


def corrected(time: str, ahead: float) -> str:
    moment = _moment(time) - timedelta(seconds=ahead)
    return moment.astimezone(timezone.utc).isoformat(timespec="microseconds")


def corrected_job(job: Job, ahead: float) -> Job:
    return Job.from_dict(_with_corrected_times(job.to_dict(messages=True), ahead))


def finding_in_full(part: NodeReport, brief: FindingSummary, ahead: float) -> Finding:
    """In brief after all, if it was not sent or cannot be read."""
    try:
        finding = Finding.from_dict(
            _with_corrected_times(json.loads(part.in_full[brief.id]), ahead)
        )
    except (KeyError, *UNREADABLE):
        return finding_in_brief(part, brief, ahead)
    return finding.replace(id=brief.id, host=part.host, caused_by=brief.caused_by)


def finding_in_brief(part: NodeReport, brief: FindingSummary, ahead: float) -> Finding:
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
        reason=brief.reason,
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
        placement=Placement(False, msg("its node was not asked for that")),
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
    return json.dumps(to_plain(value, messages=True), separators=(",", ":"))


@lru_cache(maxsize=256)
def _frames(text: str) -> list[Frame]:
    try:
        return from_plain(list[Frame], json.loads(text))
    except UNREADABLE:
        return []


def _moment(time: str) -> datetime:
    moment = datetime.fromisoformat(time)
    if not moment.tzinfo or not 1970 <= moment.year < 3000:
        raise Malformed(msg("{text} is not a time", text=f"{time!r:.40}"))
    return moment


def _with_corrected_times(plain: Any, ahead: float) -> Any:
    if isinstance(plain, list):
        return [_with_corrected_times(each, ahead) for each in plain]
    if not isinstance(plain, dict):
        return plain
    return {
        key: corrected(value, ahead)
        if key in _TIMES and isinstance(value, str)
        else value
        if key == "messages"
        else _with_corrected_times(value, ahead)
        for key, value in plain.items()
    }


class NodeView:
    """`speaker` is the node that the part ran on, if that has answered."""

    def __init__(
        self, part: NodeReport, node: str, speaker: NodeResult | None, told_at: str
    ) -> None:
        self.part, self.job, self.node = part, part.job, node
        clock = (speaker and speaker.clock) or _UNREAD_CLOCK
        # Clocks that agree as far as can be told are most likely better than the measurement.
        self.ahead = clock.ahead if abs(clock.ahead) > clock.uncertainty else 0.0
        self.attempt = max((each.attempt or 0 for each in part.briefs), default=0)
        self.ranks = [
            each
            for each in part.briefs
            if each.role == "rank" and each.rank is not None and (each.attempt or 0) == self.attempt
        ]
        self.numbers = [each.rank or 0 for each in self.ranks]
        self.root = next((each for each in part.briefs if each.id == part.root_cause), None)
        self.stall_or_wait = self.job.stall or self.job.waiting
        # Its node has not answered, and this is only how things stood when it last saved.
        self.is_stale = not speaker and not part.final and not self.root

        self.started = self.when(self.job.started or told_at)
        first_sign = (self.root and self.root.time) or (
            self.stall_or_wait and self.stall_or_wait.since
        )
        self.trouble = self.when(first_sign) if first_sign else None
        now = self.when(told_at)
        self.uncertainty = (
            clock.uncertainty
            + abs(clock.ahead - self.ahead)
            + _DRIFT * max(now - (self.trouble or now), 0)
        )
        self.ended = now
        if self.root and self.root.time and not self.job.stall:
            self.ended = self.when(self.root.time)
        elif self.stall_or_wait and self.has_communicated:
            self.ended = self.when(self.stall_or_wait.since)
        elif part.final:
            # A restart of the node has no time, but the job's other parts had begun before it.
            unseen = self._last_collective() or self.started + _RENDEZVOUS_TIMEOUT
            self.ended = self._last_exit(part.briefs) or (unseen if self.root else self.started)

    def when(self, time: str) -> float:
        return seconds_of(time) - self.ahead

    @property
    def has_communicated(self) -> bool:
        return any(each.collective for each in self.ranks)

    def went_on_without(self, other: "NodeView") -> float:
        """For how long after that one's failure it surely still worked, as a peer could not."""
        if other.trouble is None or not other.root:
            return 0.0
        failed = self.trouble and self.trouble - _COLLECTIVE_TIMEOUT
        worked_until = self._last_collective() or failed or self.started
        seconds = worked_until - other.trouble - self.uncertainty - other.uncertainty
        return seconds if seconds > SHUTDOWN else 0.0

    @property
    def restarted(self) -> float | None:
        """When the attempt before its last one was over."""
        if not self.attempt:
            return None
        earlier = (each for each in self.part.briefs if each.attempt not in (None, self.attempt))
        return self._last_exit(earlier)

    def _last_collective(self) -> float | None:
        lasts = (self.when(each.collective.time) for each in self.ranks if each.collective)
        return max(lasts, default=None)

    def _last_exit(self, briefs: Iterable[FindingSummary]) -> float | None:
        exits = (self.when(each.exit.time) for each in briefs if each.exit and each.exit.time)
        return max(exits, default=None)


def shares_in(results: list[NodeResult]) -> list[NodeView]:
    """Each part once, though nodes with one home folder all tell of each other's."""
    speakers = {
        each.reply.host: each
        for each in results
        if each.reply and each.state not in (SILENT, BEHIND)
    }
    names = {short_name(each.name): each.name for each in results}
    views: dict[str, NodeView] = {}
    for each in results:
        for part in each.reply.parts if each.reply else ():
            assert each.reply
            if part.first_hand:
                views[part.job.id] = NodeView(part, each.name, each, each.reply.time)
            elif part.job.id not in views:
                speaker = speakers.get(part.host)
                node = speaker.name if speaker else names.get(short_name(part.host), part.host)
                told_at = ((speaker and speaker.reply) or each.reply).time
                views[part.job.id] = NodeView(part, node, speaker, told_at)
    return list(views.values())


def short_name(name: str) -> str:
    """Without a user or a domain."""
    host = name.rpartition("@")[2].lower()
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def name_ranks(ranks: Iterable[tuple[NodeView, FindingSummary]]) -> str:
    """'ranks 8-511 on gpu[02-64]'."""
    pairs = list(ranks)
    numbers = some_ranks([brief.rank or 0 for _, brief in pairs])
    return msg(
        "{ranks} on {nodes}", ranks=numbers, nodes=some_nodes(view.node for view, _ in pairs)
    )


def title_on(node: str | None, name: str, pid: int | None) -> str:
    """'Rank 3 (pid 4100 on gpu01)'."""
    details = pid_on_node(pid, node) if node else name_pid(pid)
    return msg("{name} ({details})", name=sentence(name), details=details)
