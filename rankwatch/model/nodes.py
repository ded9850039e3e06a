"""What `why --hosts` asks each node, what comes back, and the report that it makes of that."""

from rankwatch.model.record import Record
from rankwatch.model.report import (
    Cause,
    Collective,
    Confidence,
    Exit,
    Job,
    OtherMatch,
    Phase,
    PythonException,
    Report,
    Sender,
)
from rankwatch.model.verdicts import WithReason

# The states of a node; see docs/nodes.md.
IN_JOB = "in_job"
NO_SUCH_JOB = "no_such_job"
NO_RECORDS = "no_records"
NO_RANKWATCH = "no_rankwatch"
BAD_REPLY = "bad_reply"
SSH_FAILED = "ssh_failed"
SILENT = "silent"
BEHIND = "behind"


class FindingSummary(WithReason):
    """As much of a finding as it takes to place it among those of the other nodes."""

    id: str
    name: str
    role: str
    cause: Cause
    confidence: Confidence
    summary: str
    pid: int | None = None
    ns_pid: int | None = None
    rank: int | None = None
    local_rank: int | None = None
    attempt: int | None = None
    time: str | None = None
    exit: Exit | None = None
    signal: str | None = None
    caused_by: str | None = None
    sender: Sender | None = None
    exception: PythonException | None = None
    collective: Collective | None = None
    phase: Phase | None = None
    stack: int | None = None  # an index into its part's stacks
    lacks_evidence: bool = False  # its finding lists something as missing; old nodes go by it
    busy: bool | None = None  # whether it used a processor as its node was asked
    reason: str | None = None


class NodeReport(Record):
    """What one watcher saw of a job.

    `stacks` and `in_full` hold JSON texts, since few of them are ever needed and reading them all
    would take most of a large merge.
    """

    host: str
    job: Job
    briefs: list[FindingSummary]
    tier: str | None = None
    final: bool = False
    root_cause: str | None = None
    subject: str | None = None
    other_matches: list[OtherMatch] = []
    stacks: list[str] = []
    in_full: dict[str, str] = {}  # findings, by id
    first_hand: bool = True  # otherwise another node left it in a store that they share
    addresses: list[str] = []  # of its node, if that is where the ranks meet


class Question(Record):
    """About a pid, a job's id, the other parts of the job `like`, or else the last failure."""

    pid: int | None = None
    job: str | None = None
    like: Job | None = None
    heard: list[str] = []  # the hosts that speak for themselves
    translatable: bool = False  # the asker translates, so old records are diagnosed again


class Reply(Record):
    host: str
    time: str
    user: str | None = None
    parts: list[NodeReport] = []
    error: str | None = None  # the code of a RankwatchError
    message: str | None = None


class Clock(Record):
    """In seconds. Nothing is known of a clock that was not read."""

    ahead: float = 0.0
    uncertainty: float = 86400.0


class NodeResult(Record):
    """From one node: its reply, or else its state and the reason for that."""

    name: str
    reply: Reply | None = None
    clock: Clock | None = None
    state: str | None = None
    reason: str | None = None


class NodeState(Record):
    name: str  # as it was asked for
    state: str
    reason: str | None = None
    host: str | None = None  # as it calls itself
    jobs: list[str] = []
    ranks: list[int] = []
    suspect: bool = False
    clock_offset: float | None = None
    clock_uncertainty: float | None = None
    other_job: str | None = None  # its own answer, where that is about another job


class MergedReport(Report):
    nodes: list[NodeState] = []
    missing_ranks: list[int] = []


# Names of earlier releases.
Part = NodeReport
Brief = FindingSummary
Heard = NodeResult
