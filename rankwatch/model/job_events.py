"""What the daemon tells the tracker about one job, mostly in answer to a request.

Each carries its job, since an answer can arrive after the tracker has let go of an ended job.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from rankwatch.model.clusters import Pod, PodEnding, Workload
from rankwatch.model.dumps import Dump
from rankwatch.model.events import Event
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.heartbeats import Network, RankView, Silence
from rankwatch.model.last_moments import Progress, ThreadStack, Traceback
from rankwatch.model.lookup import PastDeath
from rankwatch.model.memory import MemoryHolders
from rankwatch.model.pace import Interval, Profile
from rankwatch.model.process import NativeCode, ProcessKey, Trap
from rankwatch.model.record import Record
from rankwatch.model.report import LeftFile, Placement
from rankwatch.model.streams import Transcript, Writer


class JobEvent(Record):
    job: JobEvidence


class FaultNamed(JobEvent):
    """The function and the package in which a process crashed."""

    trap: Trap
    code: NativeCode | None


class PodDescribed(JobEvent):
    pod: Pod
    workload: Workload | None = None
    ending: PodEnding | None = None


class LeftoversFound(JobEvent):
    files: list[LeftFile]


class SharedMemorySeen(JobEvent):
    """The job's /dev/shm."""

    device: int
    is_full: bool = False


class LinkDownsRead(JobEvent):
    """How often each port of an InfiniBand adapter that the job has opened has ever gone down."""

    time: int
    counts: dict[str, int]


class MemoryHoldersFound(JobEvent):
    holders: MemoryHolders
    after_kill: bool


class OutputFollowed(JobEvent):
    """Without probes: when the job last wrote anything, and the step that it printed."""

    written_at: int | None
    progress: Progress | None
    writers: list[Writer] = []  # as they were when that step was found


class OutputRead(JobEvent):
    """Without probes: the ends of the job's streams, and how much each process had written."""

    transcripts: list[Transcript]
    writers: list[Writer]


class HookRecordsRead(JobEvent):
    """All that `run --hook` has recorded in one process so far."""

    key: ProcessKey
    exceptions: list[Traceback]
    crash: list[ThreadStack]


class DumpsRead(JobEvent):
    """Without probes: the Flight Recorder dumps that ranks have written."""

    dumps: dict[ProcessKey, Dump]


class Placed(JobEvent):
    """A rank was moved into a cgroup of its own, or has to stay."""

    rank: Member
    placement: Placement | None  # None if the rank ended first


class UserNamed(JobEvent):
    uid: int
    name: str


class EarlierDeathsFound(JobEvent):
    deaths: list[PastDeath]


class Announced(JobEvent):
    verdict: str  # identifies the root cause


class Saved(JobEvent):
    time: int  # on the wall clock


class WatcherLeft(JobEvent):
    """The watcher is stopping in an orderly way."""


class ActivityRead(JobEvent):
    """The job's heartbeats are up to date, so its silence can be measured."""

    time: int
    main_cpu: dict[ProcessKey, int] | None = None  # of each living rank; only without probes
    may_examine: bool = False  # it was read on a tick, not for an answer


class RanksExamined(JobEvent):
    """What each living rank was doing during a silence."""

    silence: Silence
    views: dict[ProcessKey, RankView]
    network: Network | None
    activity: ActivityRead  # from afterwards, since the job may have gone on meanwhile


class ExaminationFailed(JobEvent):
    silence: Silence


class FailureBegan(JobEvent):
    """A rank has failed, and the heartbeats of the others are up to date."""

    time: int


class FailingRanksExamined(JobEvent):
    """What is known so far of the ranks that were alive as the failure began."""

    silence: Silence
    views: dict[ProcessKey, RankView] = {}
    network: Network | None = None
    is_complete: bool = False  # with their stacks and the network


class StallReviewed(JobEvent):
    """What diagnosis made of the job's silence."""

    stalled_by: list[int] | None  # pids; None without a stall
    is_held_up: bool  # by a stall, or by a wait that has a good reason


class StallAnnounced(JobEvent):
    stall: str | None  # identifies it; None once it has cleared


class PaceSampled(JobEvent):
    keys: dict[int, ProcessKey]  # by rank
    interval: Interval | None  # None if a rank could not be read


class FoundSlow(JobEvent):
    """Diagnosis has found a slowdown in the profile."""

    profile: Profile


SilenceEvent: TypeAlias = (
    ActivityRead
    | RanksExamined
    | ExaminationFailed
    | FailureBegan
    | FailingRanksExamined
    | StallReviewed
)
# How a collector hands its events to the tracker.
Apply: TypeAlias = Callable[[Iterable[Event | JobEvent]], None]
