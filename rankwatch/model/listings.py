"""The rows of `rankwatch jobs`, `ps` and `events`."""

from rankwatch.model.record import Record
from rankwatch.model.report import Cause, Job, MemoryWarning, Placement, Report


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


class EventRow(Record):
    kind: str  # "death" or "memory_warning"
    time: str
    job: str
    user: str
    summary: str
    rank: int | None = None
    pid: int | None = None
    cause: Cause | None = None
    warning: MemoryWarning | None = None
    id: int = 0  # rises with each event in a store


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
        )
        for each in report.findings
        if each.role == "launcher" or (each.role == "rank" and each.attempt == attempt)
    ]
    return sorted(rows, key=lambda row: -1 if row.rank is None else row.rank)
