"""What is recorded of a job's collectives, and of its ranks while there are none."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from rankwatch.model.last_moments import ThreadStack
from rankwatch.model.process import ProcessKey
from rankwatch.model.record import Record
from rankwatch.model.report import Frame, WorkerStack
from rankwatch.model.stalls import Link
from rankwatch.model.text import is_library

if TYPE_CHECKING:
    # "input" is any wait that a healthy, idle program makes too.
    WaitKind: TypeAlias = Literal[
        "stopped", "full_pipe", "file_lock", "lock_file", "file", "kernel",
        "pipe", "socket", "input", "lock", "sleep", "child", "gpu", "other",
    ]  # fmt: skip
else:
    WaitKind = str

OBSTRUCTIONS = ("stopped", "full_pipe", "file_lock", "lock_file", "file", "kernel")
SAME_SIZE_EVERYWHERE = ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter")
UNKNOWN_OP = "collective"
BATCH = "batch_isend_irecv"
TRANSFERS = ("send", "recv", BATCH)


class Call(NamedTuple):
    number: int
    op: str
    size: int | None

    @property
    def elements(self) -> None:
        return None


class QueuedCall(NamedTuple):
    """A call as PyTorch keeps it, with its own number and no size in bytes."""

    number: int
    op: str
    elements: int | None

    @property
    def size(self) -> None:
        return None


AnyCall: TypeAlias = Call | QueuedCall


class Communicator(Record):
    library: str
    address: int
    identity: str | None  # the same in all of its ranks
    rank: int | None
    size: int | None
    count: int  # of collectives
    transfers: int  # sends and receives, which differ between ranks by design
    time: int
    last: Call | None
    recent: list[Call] = []
    finished: bool | None = None  # its last collective; known only of gloo
    polled: int | None = None  # when PyTorch's watchdog was last seen to wait for it


class Work(Record):
    """The oldest call that PyTorch has queued on a group and that has not finished."""

    address: int  # of its communicator
    group: str | None  # that communicator's identity
    call: QueuedCall
    is_transfer: bool
    queued: int | None
    seen: int
    is_awaited: bool  # the main thread blocks for it
    frame: Frame | None = None  # the user's line that made the call; only a dump has it


class Backlog(Record):
    """What a rank had left on its GPU when it was last inspected during a silence."""

    time: int
    unfinished: list[Work] = []  # some may be from earlier inspections
    shows_work: bool = False  # its PyTorch can be asked for that
    groups: list[str] = []  # the identities of all its communicators
    waits_for_gpu_since: int | None = None
    advanced: int = 0  # when work was last seen to have given way to later work

    def after(self, earlier: "Backlog | None") -> "Backlog":
        """Return it together with what the previous inspection had found."""
        if not earlier:
            return self
        before = {(each.address, each.is_transfer): each for each in earlier.unfinished}
        now = {(each.address, each.is_transfer): each for each in self.unfinished}
        moved = any(now[key].call.number > before[key].call.number for key in now.keys() & before)
        return self.replace(
            unfinished=list((now if moved else before | now).values()),
            waits_for_gpu_since=self.waits_for_gpu_since
            and (earlier.waits_for_gpu_since or self.waits_for_gpu_since),
            advanced=self.time if moved else earlier.advanced,
        )


class Heartbeat(Record):
    communicators: list[Communicator]  # the latest to be used comes last
    reductions: int = 0
    hits: int = 0
    forming: bool = False  # its last call was to make an NCCL communicator
    from_the_start: bool = False  # the probes were put on as the library was loaded
    blind_until: int | None = None  # they were off before this, since it beats very fast
    ran: int | None = None  # while they are off, when it was last seen to run its script
    backlog: Backlog | None = None
    aborted: int | None = None  # when PyTorch's watchdog gave up on a communicator
    caller: int = 0  # the thread that calls, as the rank itself numbers it

    @property
    def used(self) -> list[Communicator]:
        return [each for each in self.communicators if each.last]

    @property
    def has_called_nccl(self) -> bool:
        return any(each.library == "nccl" for each in self.used)

    def is_current(self, communicator: Communicator) -> bool:
        """Whether its last call is known."""
        return communicator.time >= (self.blind_until or 0)

    def is_exact(self, communicator: Communicator) -> bool:
        """gloo numbers its own calls; NCCL's have to be counted without a gap."""
        if communicator.library == "gloo" and communicator.size:
            return self.is_current(communicator)
        return not self.blind_until and bool(communicator.identity or self.from_the_start)


class Wait(Record):
    """What a main thread sleeps on."""

    kind: WaitKind
    target: str | None = None
    holder: int | None = None  # of a file lock


class RankState(Record):
    """Counters that show whether a rank does anything. CPU times are nanoseconds."""

    time: int
    main_cpu: int
    cpu: int  # of all its threads
    workers_cpu: int
    io: int  # bytes read and written by its main thread and its workers
    all_io: int  # by all its threads
    rss: int
    wait: Wait | None = None  # None while it runs
    near_limit: bool = False  # so close to an OOM kill that its stack may not be read


class RankView(Record):
    """A rank as it was during a silence. What compares two looks is None after only one."""

    heartbeat: Heartbeat | None = None
    look: RankState | None = None
    still: bool | None = None  # its main thread has not run at all
    busy: bool | None = None  # some thread or worker of it uses a processor
    working: bool | None = None  # its main thread or a worker computes, or it moves much data
    progressing: bool | None = None  # any of that, or it grows, reads or writes at all
    progressed: int = 0  # when that was last so
    stacks: list[ThreadStack] = []
    cpu_at_stacks: int | None = None
    stuck_worker: WorkerStack | None = None
    unmoved: bool = False  # it runs, and several samples had the same stack; only without probes
    polled_file: str | None = None
    lock_holder: int | None = None  # of that file, or of the one that it waits for
    lock_holder_works: bool = False
    polls_sought: bool = False  # only if it has a watchdog that would poll

    @property
    def wait(self) -> Wait | None:
        return self.look.wait if self.look else None

    @property
    def is_near_limit(self) -> bool:
        return bool(self.look and self.look.near_limit)

    @property
    def is_obstructed(self) -> bool:
        """It waits for something that an idle program would not."""
        return bool(self.wait and self.wait.kind in OBSTRUCTIONS)

    @property
    def main_stack(self) -> list[Frame]:
        return next((each.frames for each in self.stacks if each.is_main), [])

    @property
    def place(self) -> str:
        """Which piece of work it is in: the user's innermost function, and the calls around it."""
        stack = self.main_stack
        own = next((at for at, each in enumerate(stack) if not is_library(each.file)), len(stack))
        names = [each.function for each in stack[max(own - 3, 0) : own + 1]]
        return " ".join(
            [*names, *(f"{each.file}:{each.line}" for each in stack[own : own + 2][-1:])]
        )

    @property
    def is_in_process_group(self) -> bool:
        return any("torch/distributed/" in each.file for each in self.main_stack[:1])


class Network(Record):
    links: list[Link] = []
    unanswered: list[str] = []  # peers that acknowledge nothing


class Silence(Record):
    """A time in which no rank of a job entered a collective."""

    since: int
    until: int  # when it was last looked at
    patience: int  # how long is too long for this job
    starting: bool  # the job had not begun to train
    views: dict[ProcessKey, RankView] = {}
    network: Network | None = None
    stalled_by: list[int] = []  # the pids that it was announced for
    frozen_at: int | None = None  # when a failure began; what happens after that is aftermath

    @property
    def end(self) -> int:
        """The latest moment that is part of it."""
        return self.frozen_at or self.until

    @property
    def lasted(self) -> int:
        """By the last look."""
        return self.until - self.since

    @property
    def is_overdue(self) -> bool:
        return self.lasted >= self.patience


class Rhythm(Record):
    attempt: int = 0
    newest: ProcessKey | None = None  # the rank that started last, which was a sign of life
    last: int = 0  # the latest sign of life
    checked: int = 0  # when there was last seen to be none since
    gaps: list[int] = []  # after recent ones
    steady_since: int = 0
    pauses: dict[str, int] = {}  # how long stalls that cleared had lasted, by their place
    in_stride: bool = False  # its start-up is over
    pulse: int = 0  # without probes, the latest sign of life in its CPU use and output


# Names of earlier releases.
Look = RankState
