"""A job's evidence as it is handed to others. See docs/bundles.md."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.record import Record

FORMAT = "rankwatch bundle"
# Raised only for a change that an older reader would misread. New fields need no new version.
VERSION = 1
HOLDS = [
    "The job's commands, last lines of output, Python stacks and file paths.",
    "The names of the node, its users and its cgroups, and the addresses of the job's peers.",
    "Histories of memory, the state of the GPUs, signals and exit statuses.",
    "Of other users' processes only the pid, user, name and size.",
    "No environment, apart from what the launcher said of ranks and where they meet.",
    "Secrets are masked if their name or format is known. Others are not: look before you share.",
]
ALSO_OF_ROOT = "The job is root's, so its processes that ran as other users are there in full."


class Bundle(Record):
    format: str
    version: int
    made_by: str  # the release of rankwatch
    made: str
    holds: list[str]
    subject: str | None  # the id of the finding that was asked about
    verdict: str | None  # the summary of the root cause or stall, as that release gave it
    evidence: JobEvidence
