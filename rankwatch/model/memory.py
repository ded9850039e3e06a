"""Readings of the memory around a process: its cgroups and the host."""

from rankwatch.model.record import Record


class CgroupReading(Record):
    path: str
    usage: int | None = None
    limit: int | None = None
    anon: int | None = None
    page_cache: int | None = None  # without shmem, which cannot be dropped
    shmem: int | None = None


class HostReading(Record):
    total: int
    available: int
    page_cache: int
    swap_used: int
    swap_total: int


class Surroundings(Record):
    host: HostReading
    cgroup: CgroupReading | None
    limits: list[CgroupReading]  # the cgroup and those of its ancestors that have a limit

    @property
    def tightest(self) -> CgroupReading | None:
        return min(
            self.limits, key=lambda each: (each.limit or 0) - (each.usage or 0), default=None
        )
