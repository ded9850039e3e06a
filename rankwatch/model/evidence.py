"""Everything recorded about one job. Tracking fills it in; diagnosis only reads it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, TypeAlias

from rankwatch.model.clusters import Container, Pod, PodEnding, Workload, names_of, owner_of_pod
from rankwatch.model.dumps import Dump
from rankwatch.model.gpu_evidence import GpuIncident, GpuSample
from rankwatch.model.heartbeats import Heartbeat, Rhythm, Silence
from rankwatch.model.history import CgroupSample, HostSample, RankSample
from rankwatch.model.last_moments import (
    CoreDump,
    FailedSyscall,
    Output,
    Progress,
    ThreadStack,
    Traceback,
)
from rankwatch.model.lookup import PastDeath
from rankwatch.model.memory import MemoryHolders, Surroundings, WorkersReading
from rankwatch.model.pace import PaceRecord, Slowdown
from rankwatch.model.process import (
    CLOCK_TICK,
    OomKill,
    OomLogEntry,
    Process,
    ProcessExit,
    ProcessKey,
    ProcessMemory,
    Signal,
)
from rankwatch.model.record import Record
from rankwatch.model.report import FileUse, LeftFile, MemoryWarning, Placement
from rankwatch.model.text import is_multiprocessing
from rankwatch.model.tiers import WITH_PROBES

if TYPE_CHECKING:
    # A wrapper started a rank's interpreter and waits for it.
    Role: TypeAlias = Literal["launcher", "rank", "wrapper", "worker"]
else:
    Role = str

INITIAL_PID_NAMESPACE = 0xEFFFFFFC


class Node(Record):
    """Where, and by what, a job was watched."""

    host: str
    boot_id: str
    tier: str | None  # None when nothing could be watched
    watcher: ProcessKey
    pid_namespace: int
    boot_time: int  # on the wall clock
    clock_offset: int  # the wall clock minus the monotonic one
    tier_reason: str | None = None  # why no better tier works
    is_service: bool = False  # the node's daemon, which is restarted if it dies
    lease: int | None = None  # of a watcher that shares its job's fate; held while it lives
    has_pods: bool = False  # the watcher sees those of a whole node, and keeps them apart
    own_pod: str | None = None  # the uid of the watcher's

    def is_foreign(self, container: Container) -> bool:
        """Whether what runs in it belongs to its pod, and not to a user of the node."""
        return self.has_pods and container.pod_uid != self.own_pod

    @property
    def sees_signals(self) -> bool:
        return self.tier in WITH_PROBES

    @property
    def sees_kernel_pids(self) -> bool:
        return self.pid_namespace == INITIAL_PID_NAMESPACE

    def start_of(self, key: ProcessKey) -> int:
        """On the wall clock."""
        return self.boot_time + key.start * CLOCK_TICK


class RankValues(Record):
    """What a launcher told a rank about itself."""

    launcher: str | None  # None for a job of one
    rank: int
    world_size: int
    local_rank: int | None = None
    restarts: int = 0
    rendezvous: str | None = None


class RankSlot(Record):
    """One rank of one attempt, shared by its interpreter, wrappers and workers."""

    values: RankValues
    attempt: int
    first: ProcessKey
    outer: list[RankValues] = []  # what enclosing launchers had set, and it inherited
    late: bool = False  # it was not known for a rank when it started


class Member(Record):
    process: Process
    role: Role
    seat: RankSlot | None = None
    command: list[str] = []
    parent: ProcessKey | None = None
    joined_group: bool = False
    is_step: bool = False  # an interpreter that a wrapper started, or a Python that may be one
    executed_at: int | None = None  # of a shell that has become its last command
    last_child_at: int | None = None  # when it last started a Python program
    signals: list[Signal] = []
    oom_kill: OomKill | None = None
    oom_log: OomLogEntry | None = None
    disconnected_by: dict[ProcessKey, int] = {}  # peer -> when it last hung up
    outside_disconnections: list[int] = []  # the same, by what is not in this job
    memory: ProcessMemory | None = None
    surroundings: Surroundings | None = None
    open_files: list[FileUse] = []  # as it died
    stacks: list[ThreadStack] = []  # from the probes
    sampled_stacks: list[ThreadStack] = []
    output: Output | None = None
    recorded: list[Traceback] = []  # uncaught exceptions, by `run --hook`
    progress: Progress | None = None
    core: CoreDump | None = None
    heartbeat: Heartbeat | None = None
    dump: Dump | None = None  # by PyTorch's Flight Recorder; read only without probes
    gpu_sample: GpuSample | None = None  # the last in which it held a GPU, with only its own
    gpu_incidents: list[GpuIncident] = []
    exit: ProcessExit | None = None
    clock_offset: int | None = None  # at its exit; the wall clock may have been stepped

    @property
    def key(self) -> ProcessKey:
        return self.process.key

    @property
    def alive(self) -> bool:
        return self.exit is None

    @property
    def is_unread(self) -> bool:
        """Whether it was too close to an OOM kill to be read, at its last sample."""
        return bool(self.surroundings and self.surroundings.unread_since)

    @property
    def exit_time(self) -> int:
        """Far in the future if it has not exited, or not at a known time."""
        return (self.exit and self.exit.time) or 1 << 63

    @property
    def doomed_at(self) -> int | None:
        """When it got a signal that it cannot survive. Its memory is freed from then on."""
        fatal = (sent.time for sent in self.signals if not sent.handled)
        return None if self.process.ns_pid == 1 and self.alive else next(fatal, None)


class SlotRecord(Record):
    """What is known of a rank together with its workers."""

    history: list[RankSample] = []
    workers: WorkersReading | None = None
    mapped_files: list[FileUse] = []
    mapped_since: dict[str, int] = {}
    placement: Placement | None = None
    refusals: list[FailedSyscall] = []


class LinkHistory(Record):
    """How often an InfiniBand port has gone down since the job opened it."""

    counter: int  # the port's own, as last read
    times: int = 0
    downs: list[int] = []  # when the counter was seen to have risen; only the latest


class WatcherKilled(Record):
    """What was found afterwards of a job whose watcher had been killed."""

    oom_kills: int | None  # in its cgroup since it was last seen; None if that is gone


class JobEvidence(Record):
    id: str
    node: Node
    uid: int
    launcher: str | None
    started: int  # on the wall clock
    members: dict[ProcessKey, Member] = {}
    # The launcher's end is the job's end: it is a known launcher, or the command of `run`.
    launcher_owns_job: bool = False
    # The ancestors that could yet turn out to have started the other ranks too.
    launcher_candidates: list[ProcessKey] = []
    within: str | None = None  # the job in which one of its ancestors has a slot
    run_root: Process | None = None  # the command of the `rankwatch run` that it is part of
    # Not saved, since it may be a mere helper that inherited rank variables.
    tentative: bool = False
    inside_interpreter: bool = False  # started by Python code that has a slot in another job
    discovered: bool = False  # a job of one that was found without `run` or any variable
    ancestors: list[Process] = []  # of a discovered job
    starters: list[ProcessKey] = []  # its launcher, and the scripts and wrappers above that
    helpers: list[Member] = []  # failed programs that those had started beside it
    hosted_at: int | None = None  # when a job within this one last began
    other_ended_at: int | None = None  # when one within it, or of the same script, last ended
    seats: dict[ProcessKey, SlotRecord] = {}  # by RankSlot.first
    cgroup_histories: dict[str, list[CgroupSample]] = {}
    host_history: list[HostSample] = []
    censuses: list[MemoryHolders] = []
    frameworks: list[str] = []  # the variables and loaded packages that give one away
    warnings: list[MemoryWarning] = []
    earlier_deaths: list[PastDeath] = []  # of the same command, oldest first
    user_names: dict[int, str] = {}
    slurm_job: str | None = None
    slurm_step: str | None = None
    slurm_array: str | None = None
    slurm_by_cgroup: bool = False  # otherwise those are only from its variables
    container: Container | None = None
    pod: Pod | None = None
    workload: Workload | None = None
    pod_ending: PodEnding | None = None
    slurm_message: str | None = None  # why it says that it ended the job
    shared_memory_device: int | None = None
    shared_memory_was_full: bool = False  # at a failure; looked at only without probes
    left_files: list[LeftFile] = []
    saved_at: int | None = None  # on the wall clock
    watcher_left: bool = False  # it was stopped in an orderly way
    next_boot: int | None = None  # on the wall clock, if the node restarted under the job
    rhythm: Rhythm | None = None
    silences: dict[int, Silence] = {}  # by attempt; one that has ended well is dropped
    gpu_sample: GpuSample | None = None  # of the whole node
    gpu_note: str | None = None
    link_histories: dict[str, LinkHistory] = {}
    announced_stall: str | None = None
    announced: str | None = None  # the verdict last given as an event
    # Without probes: when it last wrote anything, and what nobody is known to have printed.
    written_at: int | None = None
    stray_tracebacks: list[Traceback] = []
    other_tracebacks: list[Traceback] = []  # the same, whether or not they can have ended a rank
    watcher_killed: WatcherKilled | None = None
    # When an overflow of the probes' buffer was first and last noticed.
    events_lost_since: int | None = None
    events_lost_at: int | None = None
    ended: bool = False
    discarded: bool = False
    pace: PaceRecord | None = None
    slowdown: Slowdown | None = None

    @property
    def owner(self) -> int:
        """Who may read it besides root: its user or, whatever that uid is here, only its pod."""
        return owner_of_pod(self.pod.uid) if self.pod else self.uid

    @property
    def user(self) -> str:
        """The name of its user, or of its pod's namespace."""
        if self.pod:
            return self.pod.namespace or f"pod {self.pod.title}"
        return self.user_name(self.uid)

    @property
    def names(self) -> list[str]:
        return names_of(self.slurm_job, self.slurm_step, self.slurm_array, self.pod, self.workload)

    def answers_to(self, name: str) -> bool:
        """Whether that is the start of its id, or one of its scheduler's names for it."""
        return self.id.startswith(name) or name in self.names

    def is_owners(self, process: Process) -> bool:
        """Whether the job's owner may know all about a process outside the job."""
        return process.uid == self.uid and not self.pod

    def with_role(self, *roles: Role) -> Iterator[Member]:
        return (member for member in self.members.values() if member.role in roles)

    def seated(self, seat: RankSlot | None) -> Iterator[Member]:
        first = seat and seat.first
        return (
            member for member in self.members.values() if member.seat and member.seat.first == first
        )

    def ancestors_of(self, member: Member) -> list[Member]:
        """Those in its slot, nearest first. The slot's first process stands for any unknown."""
        chain: list[Member] = []
        while member.seat and member.key != member.seat.first:
            parent = self.members.get(member.parent or member.seat.first)
            parent = parent if parent and parent.seat else self.members.get(member.seat.first)
            if not parent or parent is member or len(chain) > len(self.members):
                break
            chain.append(member := parent)
        return chain

    def predates(self, member: Member, ancestor: Member) -> bool:
        """Whether the ancestor started it as a shell, and has since executed a Python."""
        if not ancestor.is_step or not ancestor.seat or ancestor.key != ancestor.seat.first:
            return False
        return member.is_step and self.started_at(member) < (ancestor.executed_at or 1 << 63)

    def is_fork_or_spawned(self, member: Member) -> bool:
        """Whether it runs its parent's program, as the children of multiprocessing do."""
        parent = self.members.get(member.parent) if member.parent else None
        is_fork = parent and parent.command == member.command
        return member.role == "worker" and bool(is_fork or is_multiprocessing(member.command))

    def descends(self, member: Member, ancestor: Member) -> bool:
        return any(above.key == ancestor.key for above in self.ancestors_of(member))

    def record_of(self, member: Member) -> SlotRecord:
        return (member.seat and self.seats.get(member.seat.first)) or SlotRecord()

    @property
    def launcher_member(self) -> Member | None:
        return next(self.with_role("launcher"), None)

    @property
    def script_command(self) -> list[str]:
        """A rank's, unless that is only multiprocessing's own, alike for every job."""
        source = self.launcher_member if self.launcher in ("spawn", "vllm") else None
        source = source or next(self.with_role("rank"), None)
        return source.command if source else []

    @property
    def attempt(self) -> int:
        return max(
            (member.seat.attempt for member in self.members.values() if member.seat), default=0
        )

    @property
    def current_ranks(self) -> list[Member]:
        attempt = self.attempt
        return [
            rank for rank in self.with_role("rank") if rank.seat and rank.seat.attempt == attempt
        ]

    @property
    def spans_nodes(self) -> bool:
        ranks = self.current_ranks
        return any(rank.seat and len(ranks) < rank.seat.values.world_size for rank in ranks[:1])

    @property
    def living_ranks(self) -> list[Member]:
        """Those of the current attempt."""
        return [rank for rank in self.current_ranks if rank.alive]

    @property
    def programs(self) -> list[Member]:
        """The interpreters of this attempt that a script has started, or that are the script."""
        attempt = self.attempt
        return [
            member
            for member in self.members.values()
            if member.seat and member.seat.attempt == attempt
            if member.is_step or (member.role == "wrapper" and member.process.is_interpreter)
        ]

    @property
    def ranks_are_dead(self) -> bool:
        return not any(member.alive for member in self.with_role("rank", "wrapper"))

    @property
    def is_candidate(self) -> bool:
        """Any Python on the node is one, until it proves to be a job."""
        return self.discovered and self.tentative

    @property
    def is_listed(self) -> bool:
        hidden = self.discovered or self.inside_interpreter or self.ranks_are_dead
        return not self.tentative or not hidden

    @property
    def awaits_launcher(self) -> bool:
        launcher = self.launcher_member
        return bool(launcher and launcher.alive and self.launcher_owns_job)

    def may_beat(self, member: Member) -> bool:
        """A Python that was merely found on the node gets no probes until it forms a group."""
        is_rank = member.role == "rank" or member.is_step
        return is_rank and (not self.discovered or member.joined_group)

    def started_at(self, member: Member) -> int:
        """On the monotonic clock, to a tick."""
        return self.node.start_of(member.key) - self.node.clock_offset

    def ran_beside_hosted(self, member: Member) -> bool:
        """Whether it was running when its script began a job."""
        if not self.hosted_at or not member.is_step:
            return False
        ended = member.exit and member.exit.time
        return self.started_at(member) <= self.hosted_at <= (ended or self.hosted_at)

    def kernel_pid(self, member: Member) -> int | None:
        return member.process.kernel_pid or (member.key.pid if self.node.sees_kernel_pids else None)

    def is_seen_as(self, member: Member, pid: int | None, namespace: int | None) -> bool:
        """Whether the member has that pid in that pid namespace."""
        process = member.process
        views = (process.key.pid, self.node.pid_namespace), (process.ns_pid, process.pid_namespace)
        return (pid, namespace) in views

    def user_name(self, uid: int) -> str:
        return self.user_names.get(uid, str(uid))


# Names of earlier releases.
Seat = RankSlot
SeatRecord = SlotRecord
