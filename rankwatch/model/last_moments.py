"""What a dying process leaves to be read: its stacks, its output and its failed system calls."""

from typing import TYPE_CHECKING, Literal, TypeAlias

from rankwatch.model.process import FileLocation
from rankwatch.model.record import Record
from rankwatch.model.report import Frame

if TYPE_CHECKING:
    # Whether the main script was still on the stack of the thread that wrote.
    ScriptState: TypeAlias = Literal["unknown", "running", "over", "other_thread"]
    Resource: TypeAlias = Literal[
        "space", "quota", "open_files", "node_files", "cgroup_tasks", "user_tasks", "node_tasks",
        "mappings", "address_space",
    ]  # fmt: skip
else:
    ScriptState = Resource = str

# The step that was under way can still be finished, so it takes two to show that a job went on.
STEPS_TO_SURVIVE = 2
MAX_STEPS = 16
MAX_OTHER_TRACEBACKS = 4
MAX_ERROR_LINES = 4


class ThreadStack(Record):
    time: int
    thread: int
    name: str
    is_main: bool
    complete: bool  # it reaches the outermost frame
    frames: list[Frame]  # innermost first
    signal: int = 0  # the one that was being delivered to the thread


class Traceback(Record):
    time: int
    type: str
    message: str
    frames: list[Frame]  # innermost first
    script: ScriptState
    earlier: list[str] = []  # "Type: message" of the exceptions that it is chained to
    # Whether it starts at the script itself, as an uncaught one does; None if its start is lost.
    from_the_top: bool | None = None
    ends_the_process: bool = False  # printed by a framework that exits next
    thread: str | None = None  # the name of the thread that it ended, unless the main one
    first_frames: list[Frame] = []  # of the first exception in `earlier`

    @property
    def text(self) -> str:
        return "\n".join([*self.earlier, f"{self.type}: {self.message}"])


def first_and_latest(tracebacks: list[Traceback]) -> list[Traceback]:
    """Return as many as are kept of a process's other tracebacks."""
    return tracebacks[:1] + tracebacks[1:][1 - MAX_OTHER_TRACEBACKS :]


class Progress(Record):
    time: int
    step: int
    total: int | None
    # When its latest steps were printed. Those that were flushed together count once.
    times: list[int] = []
    numbers: list[int] = []  # beside `times`

    def steps_after(self, time: int) -> int:
        return sum(printed > time for printed in self.times)


class Output(Record):
    """Secrets are already masked."""

    lines: list[str]
    traceback: Traceback | None = None  # the last, unless the script went on after it
    progress: Progress | None = None
    is_shared: bool = False  # some of the lines may be other ranks'
    other_tracebacks: list[Traceback] = []  # that it went on after, or that ended a thread
    error_lines: list[str] = []  # those that sound like an error, since its last step
    written_at: int | None = None  # when it last wrote to stderr


class FailedSyscall(Record):
    """A system call that failed because the resource ran out."""

    time: int
    resource: Resource
    limit: int | None = None
    used: int | None = None
    place: FileLocation | None = None
    cgroup: str | None = None


class CoreDump(Record):
    pattern: str  # kernel.core_pattern
    appends_pid: bool
    folder: str | None  # the process's working directory
