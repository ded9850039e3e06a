"""What a node ships to the fleet, and what `fleet nodes` makes of it. See docs/fleet.md."""

from rankwatch.model.nodes import NodeReport
from rankwatch.model.record import Record


class NodeFault(Record):
    """A root cause that was the node's own fault."""

    reason: str
    summary: str
    gpu: str | None = None  # its UUID, or else its PCI address


class Change(Record):
    """A job as it was last saved."""

    part: NodeReport
    fault: NodeFault | None = None


class ChangePage(Record):
    """The reply to FollowJobs."""

    changes: list[Change]
    cursor: str  # begins with the store's id and a colon
    # On the last page, the jobs that have not ended. Any other has ended or was no job after all.
    unfinished: list[str] | None = None


class FaultRow(Record):
    time: str
    job: str
    owner: str
    reason: str
    summary: str
    gpu: str | None = None
    follows_the_program: bool = False  # it met the same on other nodes, so this does not count


class GpuRow(Record):
    id: str
    faults: int
    users: int


class NodeRow(Record):
    host: str
    state: str  # "bad", "suspect", "silent" or "ok"
    faults: int  # those that came together count once
    users: int
    jobs: int
    score: float  # a lower bound on its faults for each job
    last_report: str | None = None
    gpus: list[GpuRow] = []
    evidence: list[FaultRow] = []  # the latest
