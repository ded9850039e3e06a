"""What sources tell the tracker. Every evidence tier uses the same events."""

from typing import TypeAlias

from rankwatch.model.gpu_evidence import GpuIncident, GpuSample
from rankwatch.model.heartbeats import Heartbeat
from rankwatch.model.last_moments import CoreDump, FailedSyscall, Output, Progress, ThreadStack
from rankwatch.model.memory import Surroundings, WorkersReading
from rankwatch.model.process import (
    OomKill,
    OomLogEntry,
    Process,
    ProcessExit,
    ProcessKey,
    ProcessMemory,
    Signal,
)
from rankwatch.model.record import Record
from rankwatch.model.report import FileUse


class Forked(Record):
    process: Process
    parent: ProcessKey


class Executed(Record):
    """A new program, or a process seen for the first time. Secrets are already masked."""

    process: Process
    ancestors: list[Process]
    command: list[str]
    variables: dict[str, str]
    only_forked: bool = False  # it still shows its parent's program


class Noticed(Record):
    """The kernel is about to kill it, perhaps for memory."""

    process: Process


class Described(Record):
    key: ProcessKey
    command: list[str]


class Signalled(Record):
    key: ProcessKey
    signal: Signal


class OomKilled(Record):
    key: ProcessKey
    kill: OomKill


class OomLogged(Record):
    entry: OomLogEntry


class Disconnected(Record):
    """`peer` closed its end of a TCP connection to `key` first."""

    key: ProcessKey
    peer: ProcessKey  # with pid 0 when it is not watched
    time: int
    unprovoked: bool  # `key` had not just been closing connections itself


class Measured(Record):
    key: ProcessKey
    memory: ProcessMemory
    surroundings: Surroundings | None = None


class WorkersMeasured(Record):
    key: ProcessKey  # their rank
    workers: WorkersReading


class FilesMapped(Record):
    key: ProcessKey
    time: int
    files: list[FileUse]
    packages: list[str]  # the Python packages whose native libraries are loaded


class FilesOpen(Record):
    key: ProcessKey
    files: list[FileUse]


class StackTaken(Record):
    key: ProcessKey
    stack: ThreadStack


class StacksSampled(Record):
    key: ProcessKey
    stacks: list[ThreadStack]


class Wrote(Record):
    key: ProcessKey
    output: Output


class Progressed(Record):
    key: ProcessKey
    progress: Progress


class Refused(Record):
    key: ProcessKey
    refusal: FailedSyscall


class CoreDumped(Record):
    key: ProcessKey
    core: CoreDump


class PythonMapped(Record):
    key: ProcessKey


class TorchMapped(Record):
    key: ProcessKey


class NcclMapped(Record):
    key: ProcessKey


class Beat(Record):
    key: ProcessKey
    heartbeat: Heartbeat


class BeatingFast(Record):
    """Its probes cost more than they may. The source deals with that itself."""

    key: ProcessKey


class CollectiveFailed(Record):
    key: ProcessKey


class GpusSampled(Record):
    sample: GpuSample


class GpusUnreadable(Record):
    reason: str
    no_driver: bool = False


class GpuErred(Record):
    incident: GpuIncident


class GroupFormed(Record):
    key: ProcessKey
    rank: int
    size: int


class ClockStepped(Record):
    """The wall clock was set. These are the node's new values."""

    boot_time: int
    clock_offset: int


class Exited(Record):
    key: ProcessKey
    exit: ProcessExit


MemoryEvent: TypeAlias = Measured | WorkersMeasured | FilesMapped | FilesOpen
LastMomentsEvent: TypeAlias = StackTaken | StacksSampled | Wrote | Progressed | Refused | CoreDumped
ProcessEvent: TypeAlias = (
    Described
    | Signalled
    | OomKilled
    | Disconnected
    | PythonMapped
    | TorchMapped
    | NcclMapped
    | Beat
    | BeatingFast
    | CollectiveFailed
    | Exited
    | MemoryEvent
    | LastMomentsEvent
)
GpuEvent: TypeAlias = GpusSampled | GpusUnreadable | GpuErred
Event: TypeAlias = (
    Forked | Executed | Noticed | GroupFormed | OomLogged | ClockStepped | GpuEvent | ProcessEvent
)

# Its name in earlier releases.
RemainsEvent = LastMomentsEvent
