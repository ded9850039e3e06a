"""The rows of `rankwatch jobs`, `ps`, `events` and `stacks`."""

from rankwatch.model.record import Record
from rankwatch.model.report import (
    Cause,
    Collective,
    Frame,
    Job,
    MemoryWarning,
    Phase,
    Placement,
    Report,
    Stall,
    Thread,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

    T = TypeVar("T")


class JobRow(Job):
    final: bool = False
    cause: Cause | None = None
    summary: str | None = None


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


class EventRow(Record):
    kind: str  # "death", "memory_warning", "stall", "stall_cleared" or, in a stream, "gap"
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
        **vars(report.job),
        final=report.final,
        cause=root.cause if root else None,
        summary=root.summary if root else None,
    )


def rank_rows(report: Report) -> list[RankRow]:
    """The launcher, then the ranks of the current attempt."""
    attempt = max((each.attempt or 0 for each in report.findings), default=0)
    stall, held = report.job.stall, report.job.stall or report.job.waiting
    rows = [
        RankRow(
            job=report.job.id,
            user=report.job.user or "",
            role=each.role,
            rank=each.rank,
            local_rank=each.local_rank,
            pid=each.pid,
            ns_pid=each.ns_pid,
            cause=each.cause,
            rss=each.memory.rss,
            workers=each.workers,
            cgroup=each.memory.cgroup.path,
            placement=each.placement,
            command=each.command,
            collective=each.collective,
            gpus=[gpu.index for gpu in each.gpus if gpu.index is not None],
            gpu_memory=sum(gpu.own or 0 for gpu in each.gpus) or None,
            stalled=bool(stall and each.rank in stall.ranks),
            waiting=bool(held and each.rank in held.waiting),
        )
        for each in report.findings
        if each.role == "launcher" or (each.role == "rank" and each.attempt == attempt)
    ]
    return sorted(rows, key=lambda row: -1 if row.rank is None else row.rank)
