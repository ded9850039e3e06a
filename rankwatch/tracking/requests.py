"""What the tracker asks the daemon to do."""

from typing import TypeAlias

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.heartbeats import Silence
from rankwatch.model.pace import Profile
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.record import Record
from rankwatch.model.report import MemoryWarning


class Watch(Record):
    key: ProcessKey
    descendants: bool


class Unwatch(Record):
    key: ProcessKey


class Adopt(Record):
    """Answer with Executed events for what it started before its children were followed."""

    key: ProcessKey


class Describe(Record):
    """Answer with a Described event."""

    key: ProcessKey


class InspectFork(Record):
    """Find its interpreter, unless it has inherited its parent's."""

    child: Process
    parent: ProcessKey | None = None


class Inspect(Record):
    """It runs a new program: follow its output, and find its interpreter."""

    job: JobEvidence
    member: Member
    embeds_python: bool = False


class ProbeGroups(Record):
    """Answer with GroupFormed events."""

    key: ProcessKey


class ProbeCollectives(Record):
    """Answer with Beat events."""

    key: ProcessKey
    just_mapped: bool


class ReadLastHeartbeats(Record):
    """The job has begun to fail, perhaps by a timeout. Answer with Beat events and FailureBegan."""

    job: JobEvidence


class ExamineRanks(Record):
    """The job is silent. Answer with RanksExamined, or else ExaminationFailed."""

    job: JobEvidence
    silence: Silence
    in_depth: bool  # also their stacks, locks and network


class ExamineFailingRanks(Record):
    """Answer with FailingRanksExamined events."""

    job: JobEvidence
    silence: Silence
    with_stacks: bool


class ReviewStall(Record):
    """Diagnose the job, and announce a stall that began or cleared. Answer with StallReviewed."""

    job: JobEvidence


class ReviewProfile(Record):
    """Answer with FoundSlow if the profile shows a slowdown, and announce one that is new."""

    job: JobEvidence
    profile: Profile


class AnnounceRecovery(Record):
    """The job is no longer slow."""

    job: JobEvidence


class AnnounceWarning(Record):
    job: JobEvidence
    warning: MemoryWarning


class ReadOutput(Record):
    """Answer with Wrote events."""

    keys: list[ProcessKey]


class NameFaults(Record):
    """Answer with a FaultNamed event for each of the process's last traps."""

    job: JobEvidence
    member: Member


class ListLeftovers(Record):
    """Answer with a LeftoversFound event, if there are any."""

    job: JobEvidence


class NamePod(Record):
    job: JobEvidence


class NameUser(Record):
    """Answer with UserNamed events."""

    job: JobEvidence
    uid: int


class PlaceRank(Record):
    """Give the rank a cgroup of its own, and answer with a Placed event."""

    job: JobEvidence
    rank: Member


class FindEarlierDeaths(Record):
    """Answer with an EarlierDeathsFound event, if the job's command has failed before."""

    job: JobEvidence


class FindMemoryHolders(Record):
    """Something in the job was killed for its memory. Answer with a MemoryHoldersFound event."""

    job: JobEvidence


class Save(Record):
    """The job has changed in a way that can change its verdict."""

    job: JobEvidence


class SaveDetails(Record):
    """Only write the job to the store: nothing that waits for its verdict has to know."""

    job: JobEvidence


class Discard(Record):
    """What looked like a job was only the start of another."""

    job: JobEvidence


Request: TypeAlias = (
    Watch
    | Unwatch
    | Adopt
    | Describe
    | Inspect
    | InspectFork
    | ProbeGroups
    | ProbeCollectives
    | ReadLastHeartbeats
    | ExamineRanks
    | ExamineFailingRanks
    | ReviewStall
    | ReviewProfile
    | AnnounceRecovery
    | AnnounceWarning
    | ReadOutput
    | NameFaults
    | ListLeftovers
    | NamePod
    | NameUser
    | PlaceRank
    | FindEarlierDeaths
    | FindMemoryHolders
    | Save
    | SaveDetails
    | Discard
)


# Names of earlier releases.
LookAtRanks = ReadLastHeartbeats
Place = PlaceRank
Recall = FindEarlierDeaths
TakeCensus = FindMemoryHolders
