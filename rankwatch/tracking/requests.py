"""What the tracker asks the daemon to do."""

from typing import TypeAlias

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.record import Record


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


class ExamineRanks(Record):
    """The job has begun to fail, perhaps by a timeout: record where its ranks stand."""

    job: JobEvidence


class ReadOutput(Record):
    """Answer with Wrote events."""

    keys: list[ProcessKey]


class NameFaults(Record):
    """Enter the function and the package in each of its traps."""

    job: JobEvidence
    member: Member


class ListLeftovers(Record):
    """Enter the job's `left_files`."""

    job: JobEvidence


class NameUser(Record):
    """Enter the name in the job's `user_names`."""

    job: JobEvidence
    uid: int


class PlaceRank(Record):
    """Give the rank a cgroup of its own, and enter the outcome in its slot's record."""

    job: JobEvidence
    rank: Member


class FindEarlierDeaths(Record):
    """Enter the earlier deaths of the job's command in its evidence."""

    job: JobEvidence


class FindMemoryHolders(Record):
    """Something in the job was killed for its memory."""

    job: JobEvidence


class Save(Record):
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
    | ExamineRanks
    | ReadOutput
    | NameFaults
    | ListLeftovers
    | NameUser
    | PlaceRank
    | FindEarlierDeaths
    | FindMemoryHolders
    | Save
    | Discard
)


# Names of earlier releases.
LookAtRanks = ExamineRanks
Place = PlaceRank
Recall = FindEarlierDeaths
TakeCensus = FindMemoryHolders
