"""The rows of `rankwatch jobs`, `ps`, `top`, `events` and `stacks`."""

from bisect import bisect_left
from datetime import datetime

from rankwatch.model.record import Record
from rankwatch.model.report import (
    Cause,
    Collective,
    Finding,
    Frame,
    Job,
    Memory,
    MemoryPoint,
    MemoryWarning,
    Phase,
    Placement,
    Report,
    Slow,
    Stall,
    Step,
    Thread,
    WorkerStack,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

    T = TypeVar("T")

_TREND_POINTS = 8


class JobRow(Job):
    final: bool = False
    cause: Cause | None = None
    summary: str | None = None


class Limit(Record):
    size: int
    cgroup: str | None  # None for the host's RAM
    used: int | None  # by everything under it, without page cache
    page_cache: int | None


class RankRow(Record):
    job: str
    user: str
    role: str
    rank: int | None
    local_rank: int | None
    pid: int | None
    ns_pid: int | None
    cause: Cause
    rss: int | None
    workers: int
    cgroup: str | None
    placement: Placement
    command: str | None
    collective: Collective | None = None
    gpus: list[int] = []
    gpu_memory: int | None = None
    stalled: bool = False  # it holds up its job
    waiting: bool = False  # for a rank that does, or that has good reason to be late
    exited: bool = False
    root_cause: bool = False  # it is, or one of its workers
    held: int | None = None  # see held_at
    workers_held: int | None = None  # their part of that
    trend: list[int] = []  # `held` at even steps from its first sample to its last
    last_minute: int | None = None  # the change in `held`
    sampled: str | None = None
    limit: Limit | None = None
    page_cache: int | None = None  # known only with a cgroup of its own
    gpu_total: int | None = None
    gpu_utilization: int | None = None  # per cent, of its busiest GPU
    step: Step | None = None
    # Of its job.
    program: str | None = None
    started: str | None = None
    warning: MemoryWarning | None = None  # the latest
    failure_summary: str | None = None
    stall_summary: str | None = None
    waiting_summary: str | None = None
    slow_summary: str | None = None
    slow: bool = False  # this rank slows its job down


class EventRow(Record):
    # "death", "memory_warning", "stall", "stall_cleared", "slow", "slow_cleared" or, in a stream,
    # "gap"
    kind: str
    time: str
    job: str
    user: str
    summary: str
    rank: int | None = None
    pid: int | None = None
    cause: Cause | None = None
    warning: MemoryWarning | None = None
    id: int = 0  # rises with each event in a store; 0 in a stream
    stall: Stall | None = None
    cursor: str = ""  # a stream that is given it goes on with the next event
    host: str | None = None
    launcher_pid: int | None = None  # None if it is dead, or a shell that has other things to do
    rank_pids: list[int] = []  # of those that were alive
    retry_can_help: bool | None = None
    avoid_node: bool | None = None
    slow: Slow | None = None


class EventPage(Record):
    """The reply to FollowEvents."""

    events: list[EventRow]
    cursor: str  # also lies behind the events that were filtered out


class StackGroup(Record):
    """Ranks whose main threads are at the same lines."""

    ranks: list[int]
    pids: list[int]
    stack: list[Frame]
    phase: Phase | None
    threads: list[Thread]  # of the first of them
    worker: WorkerStack | None = None  # of that one too, if it waits for data


class JobStacks(Record):
    job: str
    user: str
    program: str
    time: str
    groups: list[StackGroup]  # the smallest first
    unread: list[int]  # the ranks that gave no stack


def grouped(items: "Iterable[T]", stack_of: "Callable[[T], list[Frame]]") -> "list[list[T]]":
    """Those with the same stack together, and the smallest group first."""
    groups: dict[object, list[T]] = {}
    for each in items:
        lines = tuple((frame.file, frame.line, frame.function) for frame in stack_of(each))
        groups.setdefault(lines, []).append(each)
    return sorted(groups.values(), key=len)


def job_row(report: Report) -> JobRow:
    root = report.root_cause
    return JobRow(
        **vars(report.job.replace(pace=None)),
        final=report.final,
        cause=root.cause if root else None,
        summary=root.summary if root else None,
    )


def rank_rows(report: Report) -> list[RankRow]:
    """The launcher, then the ranks of the current attempt."""
    attempt = max((each.attempt or 0 for each in report.findings), default=0)
    rows = [
        _rank_row(report, each)
        for each in report.findings
        if each.role == "launcher" or (each.role == "rank" and each.attempt == attempt)
    ]
    return sorted(rows, key=lambda row: -1 if row.rank is None else row.rank)


def nearest_limit(memory: Memory) -> Limit | None:
    """Of its cgroups' and the host's RAM, the one with the least room."""
    limits, host = [], memory.host
    if memory.limit and memory.limit_cgroup:
        usage, cache = memory.limit_usage, memory.limit_page_cache
        used = None if usage is None or cache is None else max(usage - cache, 0)
        limits.append(Limit(memory.limit, memory.limit_cgroup, used, cache))
    if host.total:
        used = None if host.available is None else host.total - host.available
        limits.append(Limit(host.total, None, used, host.page_cache))
    return min(limits, key=lambda each: each.size - (each.used or 0), default=None)


def held_at(point: MemoryPoint) -> int:
    """By a rank and its workers, without file pages, which the kernel can drop."""
    return point.anon + point.shmem + point.swap + (point.workers or 0)


def held_over_time(memory: Memory) -> list[tuple[float, int]]:
    """Seconds since 1970, and bytes."""
    return [
        (datetime.fromisoformat(each.time).timestamp(), held_at(each)) for each in memory.history
    ]


def level_at(curve: list[tuple[float, int]], moment: float) -> int:
    """Between samples on a straight line, and level beyond the first and the last."""
    index = bisect_left(curve, (moment,))
    if index in (0, len(curve)):
        return curve[min(index, len(curve) - 1)][1]
    (start, before), (end, after) = curve[index - 1 : index + 1]
    return round(before + (after - before) * (moment - start) / (end - start))


def _rank_row(report: Report, finding: Finding) -> RankRow:
    job, root, memory, gpus = report.job, report.root_cause, finding.memory, finding.gpus
    hang, slow = job.stall or job.waiting, job.slow_now
    loads = [each.utilization for each in gpus if each.utilization is not None]
    row = RankRow(
        job=job.id,
        user=job.user or "",
        role=finding.role,
        rank=finding.rank,
        local_rank=finding.local_rank,
        pid=finding.pid,
        ns_pid=finding.ns_pid,
        cause=finding.cause,
        rss=memory.rss,
        workers=finding.workers,
        cgroup=memory.cgroup.path,
        placement=finding.placement,
        command=finding.command,
        collective=finding.collective,
        gpus=[each.index for each in gpus if each.index is not None],
        gpu_memory=sum(each.own or 0 for each in gpus) or None,
        stalled=bool(job.stall and finding.rank in job.stall.ranks),
        waiting=bool(hang and finding.rank in hang.waiting),
        exited=bool(finding.exit),
        root_cause=bool(root and (root.rank, root.attempt) == (finding.rank, finding.attempt)),
        workers_held=memory.workers,
        limit=nearest_limit(memory),
        page_cache=memory.cgroup.page_cache if memory.cgroup.shared is False else None,
        gpu_total=sum(each.total or 0 for each in gpus) or None,
        gpu_utilization=max(loads, default=None),
        step=finding.step,
        program=job.program,
        started=job.started,
        warning=job.warnings[-1] if job.warnings else None,
        failure_summary=root.summary if root else None,
        stall_summary=job.stall.summary if job.stall else None,
        waiting_summary=job.waiting.summary if job.waiting else None,
        slow_summary=slow.summary if slow else None,
        slow=bool(slow and finding.rank in slow.ranks),
    )
    if curve := held_over_time(memory):
        start, end = curve[0][0], curve[-1][0]
        row.held, row.sampled = curve[-1][1], memory.history[-1].time
        if end > start:
            stride = (end - start) / (_TREND_POINTS - 1)
            row.trend = [level_at(curve, start + stride * step) for step in range(_TREND_POINTS)]
            row.last_minute = curve[-1][1] - level_at(curve, end - 60)
    return row
