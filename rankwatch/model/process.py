"""A process's identity, and the things that can happen to it.

Times are nanoseconds of CLOCK_MONOTONIC; sizes are bytes.
"""

import os
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from rankwatch.model.clusters import Container
from rankwatch.model.record import Record

SECOND = 1_000_000_000
CLOCK_TICK = SECOND // 100

if TYPE_CHECKING:
    Origin: TypeAlias = Literal[
        "process", "cgroup_kill", "parent_death", "namespace_end", "fault", "kernel"
    ]
    OomScope: TypeAlias = Literal["host", "cpuset", "memory_policy", "cgroup"]
else:
    Origin = OomScope = str

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox"})
# Programs that only start another and wait for it.
WRAPPERS = SHELLS | {
    "apptainer", "bwrap", "env", "flock", "just", "make", "mamba", "micromamba", "nohup", "nsys",
    "numactl", "pixi", "rankwatch", "runuser", "setsid", "singularity", "strace", "su", "sudo",
    "taskset", "time", "timeout", "unshare", "uv", "xargs",
}  # fmt: skip


class ProcessKey(NamedTuple):
    """Unique within one boot, whereas a pid is reused."""

    pid: int
    start: int  # clock ticks after boot


class Process(Record):
    key: ProcessKey
    uid: int
    comm: str
    program: str  # the executable's file name; comm is a script's name, or whatever was set
    ns_pid: int | None = None
    pid_namespace: int | None = None
    kernel_pid: int | None = None  # as the kernel log shows it
    is_setid: bool = False  # it has the rights of a user or a group besides its own
    container: Container | None = None  # if it is in a pod, and that was read

    @property
    def is_shell(self) -> bool:
        return self.program in SHELLS

    @property
    def is_wrapper(self) -> bool:
        return self.program in WRAPPERS

    @property
    def is_slurm(self) -> bool:
        return self.program.startswith(("slurmstepd", "slurmd"))  # Debian adds a suffix

    @property
    def is_interpreter(self) -> bool:
        return self.program.startswith(("python", "pypy", "platform-python"))


class ProcessMemory(Record):
    time: int
    anon: int
    file: int
    shmem: int
    swap: int
    peak: int
    pinned: int | None = None  # locked or pinned for a device; a part of the above

    @property
    def rss(self) -> int:
        return self.anon + self.file + self.shmem


class SignalSender(Record):
    process: Process
    exe: str | None = None
    command: list[str] = []
    cgroup: str | None = None
    ancestors: list[Process] = []


class FileLocation(Record):
    """A file, and where in it something happened."""

    path: str
    mount: str
    offset: int = 0
    size: int = 0
    inode: int = 0
    tmpfs_size: int | None = None  # None on any other file system; 0 without a limit


class NativeCode(Record):
    address: int | None = None  # within its library
    symbol: str | None = None
    package: str | None = None
    version: str | None = None


class Trap(Record):
    """Where a fault happened."""

    instruction: int | None
    access: str | None  # "read", "write" or "execute"
    library: FileLocation | None
    file: FileLocation | None  # mapped at the faulting address
    code: NativeCode | None = None


class Signal(Record):
    time: int
    number: int
    origin: Origin
    handled: bool
    sender: SignalSender | None = None
    thread: int | None = None
    code: int | None = None
    address: int | None = None
    memory: ProcessMemory | None = None
    thread_name: str | None = None
    trap: Trap | None = None
    cpu_limit: int | None = None  # in seconds, if its CPU time had reached that


class OomKill(Record):
    """With no `scope`, `limit_cgroup` is merely the fullest cgroup around the allocation."""

    time: int
    scope: OomScope | None = None
    forced: bool = False
    limit_cgroup: str | None = None
    limit: int | None = None
    usage: int | None = None
    victim_cgroup: str | None = None


class OomLogEntry(Record):
    """What the kernel log says of one victim.

    Its summary line is rate-limited. Without it the cgroup has no name, and a scope of None
    stands for the host or one of its NUMA nodes.
    """

    kernel_pid: int
    scope: OomScope | None = None
    limit_cgroup: str | None = None
    limit: int | None = None


class CountedKill(Record):
    """A rise in a cgroup's count of OOM kills, which names no victim."""

    time: int  # when it was seen
    cgroup: str
    kills: int
    limit_cgroup: str | None  # whose limit had just been hit
    limit: int | None
    limit_is_certain: bool  # in cgroup v1 that may have led to no more than reclaim


Omission = Literal["output", "children", "stack", "failed_call", "collectives", "system_calls"]


class ProcessExit(Record):
    time: int | None  # None when it ended while nothing was watching
    status: int | None  # as from wait(2)
    peak: int | None = None
    node_oom_kills: int | None = None  # on the whole node, while it was watched
    core_limit: int | None = None
    file_limit: int | None = None
    cgroup_oom_kills: int | None = None  # in its own cgroup, while it was watched
    counted_kill: CountedKill | None = None  # at which it was dying; so may others have been
    is_hearsay: bool = False  # the status is from its launcher's output
    omitted: list[str] = []  # each Omission that the probes had to make

    @property
    def signal(self) -> int | None:
        return os.WTERMSIG(self.status) if self.status and os.WIFSIGNALED(self.status) else None

    @property
    def code(self) -> int | None:
        return None if self.status is None or self.signal else os.WEXITSTATUS(self.status)


# Names of earlier releases.
Place = FileLocation
