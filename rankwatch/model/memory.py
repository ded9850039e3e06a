"""Readings of the memory around a process: its workers, its cgroups, the host and strangers."""

from rankwatch.model.clusters import SlurmStep
from rankwatch.model.process import Process
from rankwatch.model.record import Record

# Bytes a second. Weights are read faster than this, and leaks are slower.
LOADING_RATE = 50 << 20
LARGE_FILE = 8 << 20
# "No limit" is a number near 2^63 in cgroup v1's files and in the kernel's counters.
NO_LIMIT = 1 << 60


class CgroupReading(Record):
    path: str
    usage: int | None = None
    limit: int | None = None
    anon: int | None = None
    page_cache: int | None = None  # without shmem, which cannot be dropped
    shmem: int | None = None
    kernel_cache: int = 0  # dentries and inodes, which can
    dirty: int | None = None
    pressure: float | None = None  # percent of the last 10 s in which some task waited for memory
    peak: int | None = None
    # With the inode of its folder, which tells it from a later cgroup of the same name.
    oom_kills: int | None = None
    inode: int | None = None

    @property
    def held(self) -> int:
        """What the kernel cannot take back."""
        return max((self.usage or 0) - (self.page_cache or 0) - self.kernel_cache, 0)

    @property
    def room(self) -> int:
        return (self.limit or 0) - self.held


class HostReading(Record):
    total: int
    available: int
    page_cache: int
    swap_used: int
    swap_total: int
    shmem: int = 0
    anon: int | None = None


class Surroundings(Record):
    time: int
    host: HostReading
    cgroup: CgroupReading | None
    limits: list[CgroupReading]  # the cgroup and those of its ancestors that have a limit
    unit: str | None = None
    dies_together: str | None = None  # the cgroup with memory.oom.group set
    unread_since: int | None = None  # it has been too close to an OOM kill to be read
    slurm: SlurmStep | None = None

    @property
    def tightest(self) -> CgroupReading | None:
        return min(self.limits, key=lambda each: each.room, default=None)

    def limit_at(self, path: str | None) -> CgroupReading | None:
        return next((each for each in self.limits if each.path == path), None)


class WorkersReading(Record):
    count: int
    largest_anon: int  # with the pages that it shares
    own: int | None = None  # what all of them add to their rank; None until that is measured


class Neighbour(Record):
    process: Process
    anon: int
    cgroup: str | None


class Tmpfs(Record):
    mount_point: str
    used: int
    in_files: int = 0  # the rest is in files that are deleted but still open
    largest_file: str | None = None  # of the job's user
    largest_size: int = 0


class MemoryHolders(Record):
    """Who held memory besides the job. Taken when memory runs low, and after an OOM kill."""

    time: int
    neighbours: list[Neighbour]
    tmpfs: list[Tmpfs]


def is_within(cgroup: str | None, ancestor: str) -> bool:
    return ancestor == "/" or f"{cgroup}/".startswith(f"{ancestor}/")


# Names of earlier releases.
Census = MemoryHolders
