"""What the engine needs of an evidence tier."""

from typing import Literal, Protocol

from rankwatch.model.events import Beat, Event, Progressed, Wrote
from rankwatch.model.process import ProcessKey, ProcessMemory
from rankwatch.model.record import Record

# How the probes see system calls, the cheapest first.
CallProbeKind = Literal["fexit", "kprobes", "tracepoint"]


class TierUnavailable(Exception):
    """The message says why, and completes 'the tier is unavailable: ...'."""


class WatchFilter(Record):
    """What a source looks for."""

    variables: frozenset[str]  # the only ones that are kept
    rank_markers: frozenset[str]  # a process with one of these may be a rank
    whole_node: bool  # otherwise only the trees given to `watch`
    hits_per_second: float = 500.0  # on one rank's collectives, in the long run


class ProcessInspector(Protocol):
    """What only probes can see of a process."""

    @property
    def call_probe_kind(self) -> CallProbeKind: ...

    def follow_system_calls(self, wanted: bool) -> None:
        """Starts or stops seeing output and failed calls, at a small cost to other processes."""

    def memory(self) -> dict[ProcessKey, ProcessMemory] | None:
        """Returns the memory of each watched process, and of any other with 4 MiB of its own.

        It holds no address space. None if the kernel has no iterator for it.
        """

    def give_priority(self, key: ProcessKey) -> None:
        """Keeps a storm of other processes from crowding out its events and its output."""

    def output(self, key: ProcessKey) -> Wrote | None:
        """Returns a living process's output. That of a dead one comes with its exit."""

    def peek(self, key: ProcessKey, for_progress: bool) -> Wrote | Progressed | None:
        """Cheaply returns its progress, or its output if it may have raised and be stuck."""

    def forget_dead_writers(self) -> None:
        """Has the next reads report, and free, the writers whose exit events were lost."""

    def prepare_stacks(self, key: ProcessKey) -> bool:
        """Whether it runs a Python whose stacks the probes can now read. Can block."""

    def reads_stacks_of(self, key: ProcessKey) -> bool: ...

    def inherit_stacks(self, parent: ProcessKey, fork: ProcessKey) -> bool:
        """Gives a fork the interpreter of its parent, if that has been found. Never blocks."""

    def probe_groups(self, key: ProcessKey) -> None:
        """Attaches the probes that yield GroupFormed. Can block."""

    def probe_collectives(self, key: ProcessKey, just_mapped: bool) -> None:
        """Attaches probes to whatever NCCL and gloo it has mapped by now. Can block."""

    def heartbeat(self, key: ProcessKey) -> Beat | None:
        """Returns a living process's heartbeat. That of a dead one comes with its exit."""

    def watch_polls(
        self, for_files: list[ProcessKey], for_nccl: list[ProcessKey], seconds: float
    ) -> dict[ProcessKey, str]:
        """The file that each keeps asking about; NCCL's backlog goes into its heartbeat. Blocks."""

    def resume_heartbeats(self, keys: list[ProcessKey]) -> None:
        """Puts back the probes that were taken off these ranks for being too fast. Blocks."""


class Source(Protocol):
    tier: str
    has_backlog: bool  # the last read stopped at its limit

    @property
    def inspector(self) -> ProcessInspector | None: ...

    def fileno(self) -> int:
        """Returns a descriptor that is readable while events wait."""

    def read(self) -> list[Event]:
        """Returns the waiting events. Never blocks."""

    def watch(self, key: ProcessKey, descendants: bool) -> None:
        """A process that has already gone yields an Exited event."""

    def unwatch(self, key: ProcessKey) -> None:
        """Has no effect on a process that is watched with its descendants."""

    def lost(self) -> int:
        """How many events have been dropped so far."""

    def close(self) -> None: ...


# Names of earlier releases.
Insight = ProcessInspector
Interest = WatchFilter
