"""What the tracker asks the daemon to do."""

from typing import TypeAlias

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import ProcessKey
from rankwatch.model.record import Record


class Watch(Record):
    key: ProcessKey
    descendants: bool


class Unwatch(Record):
    key: ProcessKey


class Describe(Record):
    """Answer with a Described event."""

    key: ProcessKey


class NameUser(Record):
    """Enter the name in the job's `user_names`."""

    job: JobEvidence
    uid: int


class Save(Record):
    job: JobEvidence


class Discard(Record):
    """What looked like a job was only the start of another."""

    job: JobEvidence


Request: TypeAlias = Watch | Unwatch | Describe | NameUser | Save | Discard
