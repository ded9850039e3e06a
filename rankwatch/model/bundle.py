"""A job's evidence as it is handed to others. See docs/bundles.md."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg
from rankwatch.model.record import Record

FORMAT = "rankwatch bundle"
# Raised only for a change that an older reader would misread. New fields need no new version.
VERSION = 1
HOLDS: list[str] = [
    msg("The job's commands, last lines of output, Python stacks and file paths."),
    msg(
        "The names of the node, its users and its cgroups, and the addresses that the job "
        "connected to."
    ),
    msg("Histories of memory, the state of the GPUs, signals and exit statuses."),
    msg("For other users' processes, only the pid, user, name and size."),
    msg("No environment variables, except the launcher's for the ranks and the rendezvous."),
    msg("Only secrets with a known name or format are masked. Check the file before you share it."),
]
ALSO_OF_ROOT = msg(
    "The job belongs to root, so its processes that ran as other users are included in full."
)


class Bundle(Record):
    format: str
    version: int
    made_by: str  # the release of rankwatch
    made: str
    holds: list[str]
    subject: str | None  # the id of the finding that was asked about
    verdict: str | None  # the summary of the root cause or stall, as that release gave it
    evidence: JobEvidence
