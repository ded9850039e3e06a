"""The report: what `why --json`, `run --report` and the client return. See docs/report.md."""

from rankwatch.model.clusters import Pod as Pod
from rankwatch.model.clusters import Workload as Workload
from rankwatch.model.clusters import names_of
from rankwatch.model.gpus import Gpu as Gpu
from rankwatch.model.record import Record
from rankwatch.model.slowdowns import Pace as Pace
from rankwatch.model.slowdowns import Slow as Slow
from rankwatch.model.stalls import Collective as Collective
from rankwatch.model.stalls import Stall as Stall
from rankwatch.model.verdicts import Cause as Cause
from rankwatch.model.verdicts import Confidence as Confidence
from rankwatch.model.verdicts import JobState as JobState
from rankwatch.model.verdicts import WithReason

SCHEMA = 1


class Exit(Record):
    code: int | None
    signal: str | None
    time: str | None


class Ancestor(Record):
    pid: int | None
    comm: str


class Sender(Record):
    pid: int | None
    uid: int
    user: str | None
    comm: str | None
    exe: str | None = None
    cmdline: str | None = None
    unit: str | None = None
    ancestors: list[Ancestor] = []


class Fault(Record):
    address: int | None
    code: str | None
    module: str | None = None
    symbol: str | None = None
    file: str | None = None
    access: str | None = None  # "read", "write" or "execute"
    offset: int | None = None  # of the instruction in `module`
    package: str | None = None
    version: str | None = None


class PythonException(Record):
    type: str
    message: str


class Frame(Record):
    file: str
    line: int | None
    function: str


class Thread(Record):
    id: int
    name: str
    main: bool
    complete: bool
    stack: list[Frame]


class WorkerStack(Record):
    """Where a worker stood while its rank waited for it."""

    pid: int
    stack: list[Frame]


class Phase(Record):
    name: str  # such as "loading", "saving", "fetching data" or "training"; see docs/report.md
    frame: int  # the index in the stack of the frame that shows it


class Step(Record):
    number: int
    total: int | None


class Checkpoint(Record):
    """One that was being written, and is not to be trusted."""

    path: str | None
    size: int | None
    rank: int | None


class LeftFile(Record):
    path: str
    size: int


class Orphan(Record):
    pid: int
    name: str
    rank: int | None
    gpu: int | None = None
    gpu_memory: int | None = None


class Leftovers(Record):
    processes: list[Orphan] = []
    files: list[LeftFile] = []


class Holder(Record):
    kind: str
    name: str
    size: int
    pid: int | None = None
    rank: int | None = None
    user: str | None = None


class MemoryPoint(Record):
    time: str
    anon: int
    file: int
    shmem: int
    swap: int
    workers: int | None = None


class CgroupPoint(Record):
    time: str
    usage: int
    page_cache: int
    dirty: int | None
    pressure: float | None
    peak: int | None


class HostPoint(Record):
    time: str
    available: int
    page_cache: int
    swap: int


class FileUse(Record):
    path: str
    size: int
    access: str  # "reading", "writing" or "mapped"


class Growth(Record):
    size: int
    seconds: float
    flat_seconds: float | None  # how long it had been level before
    stalled_seconds: float = 0.0  # from the end of it to the kill, with memory full


class Recurrence(Record):
    count: int  # this death included
    seconds: list[float]  # into each run, oldest first
    summary: str
    steps: list[int | None] = []  # beside `seconds`


class CgroupMemory(Record):
    path: str | None = None
    shared: bool | None = None
    anon: int | None = None
    page_cache: int | None = None
    shmem: int | None = None
    dirty: int | None = None
    pressure: float | None = None
    peak: int | None = None
    history: list[CgroupPoint] = []


class HostMemory(Record):
    total: int | None = None
    available: int | None = None
    page_cache: int | None = None
    swap: int | None = None
    swap_total: int | None = None
    history: list[HostPoint] = []


class Memory(Record):
    cgroup: CgroupMemory
    host: HostMemory
    anon: int | None = None
    file: int | None = None
    shmem: int | None = None
    swap: int | None = None
    peak: int | None = None
    limit: int | None = None
    limit_cgroup: str | None = None
    limit_usage: int | None = None
    limit_page_cache: int | None = None
    workers: int | None = None
    pinned: int | None = None
    sample_age: float | None = None
    pattern: str | None = None
    growth: Growth | None = None
    files: list[FileUse] = []
    holders: list[Holder] = []
    history: list[MemoryPoint] = []

    @property
    def rss(self) -> int | None:
        if self.anon is None:
            return None
        return self.anon + (self.file or 0) + (self.shmem or 0)


class Placement(Record):
    placed: bool
    reason: str | None
    cgroup: str | None = None


class Finding(WithReason):
    id: str
    host: str | None  # None only in a report made from a log, as is pid
    pid: int | None
    ns_pid: int | None
    name: str
    command: str | None
    role: str
    rank: int | None
    local_rank: int | None
    attempt: int | None
    time: str | None
    exit: Exit | None
    cause: Cause
    confidence: Confidence
    caused_by: str | None
    summary: str
    advice: list[str]
    basis: list[str]
    ruled_out: list[str]
    missing: list[str]
    signal: str | None
    sender: Sender | None
    fault: Fault | None
    memory: Memory
    placement: Placement
    workers: int = 0
    recurrence: Recurrence | None = None
    exception: PythonException | None = None
    output: list[str] | None = None
    gpus: list[Gpu] = []
    collective: Collective | None = None
    communicators: list[Collective] = []
    stack: list[Frame] = []
    stack_age: float | None = None
    threads: list[Thread] = []
    phase: Phase | None = None
    step: Step | None = None
    core: str | None = None
    reason: str | None = None  # an id finer than `cause`
    wrapped_exception: PythonException | None = None  # the first in the chain of `exception`
    stuck_worker: WorkerStack | None = None


class OtherError(Record):
    """An earlier error in the job's processes that the verdict does not explain."""

    time: str
    pid: int | None
    summary: str
    survived: bool  # the job is known to have made steps afterwards


class PastFailure(Record):
    """A failure after which the job was started again, or its script went on."""

    time: str | None
    pid: int | None
    cause: Cause
    summary: str
    retried: bool = True
    left_out: int = 0  # failures between this one and the next, which a long list only counts


class MemoryWarning(Record):
    time: str
    summary: str
    rank: int | None
    limit: int
    limit_cgroup: str | None  # None for the host
    seconds_left: float


class LinkFlap(Record):
    """An InfiniBand port that went down while the job had its adapter open."""

    host: str
    name: str
    times: int
    last: str


class Job(Record):
    id: str
    state: JobState
    launcher: str | None
    world_size: int | None
    user: str | None  # None only in a report made from a log, as is started
    command: str | None
    program: str
    started: str | None
    within: str | None = None  # the job whose script started this one
    stall: Stall | None = None
    waiting: Stall | None = None  # ranks wait for others, with good reason
    gpu_note: str | None = None  # why GPU state is missing or old
    warnings: list[MemoryWarning] = []
    unfinished_checkpoint: Checkpoint | None = None
    leftovers: Leftovers | None = None
    rendezvous: str | None = None  # where its ranks meet; the same on each of its nodes
    slurm_job: str | None = None
    name: str | None = None  # as its launcher registered it
    other_error: OtherError | None = None
    past_failures: list[PastFailure] = []  # oldest first
    link_flaps: list[LinkFlap] = []
    slurm_step: str | None = None
    slurm_array: str | None = None  # as in "41_3"
    pod: Pod | None = None
    workload: Workload | None = None
    slow: Slow | None = None  # the latest slowdown, also once it is over
    pace: Pace | None = None

    @property
    def slow_now(self) -> Slow | None:
        return self.slow if self.slow and not self.slow.until and self.state == "running" else None

    @property
    def names(self) -> list[str]:
        return names_of(self.slurm_job, self.slurm_step, self.slurm_array, self.pod, self.workload)


class OtherMatch(Record):
    """Another job that the question can have meant, such as an earlier one with that pid."""

    job: str
    pid: int
    started: str | None


class Report(Record):
    schema: int
    tier: str | None
    final: bool
    job: Job
    subject: str | None
    root_cause: Finding | None
    findings: list[Finding]
    other_matches: list[OtherMatch] = []
    retry_can_help: bool | None = None  # with nothing changed but, perhaps, the node
    retry_reason: str | None = None
    avoid_node: bool | None = None  # that of the root cause
    avoid_node_reason: str | None = None
    newer_job: OtherMatch | None = None  # the caller's, if it still runs; only for a bare `why`

    def finding(self, finding_id: str | None) -> Finding | None:
        return next((each for each in self.findings if each.id == finding_id), None)
