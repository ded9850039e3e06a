"""The parts of a report on collectives and hangs. See docs/report.md."""

from rankwatch.model.record import Record
from rankwatch.model.verdicts import Cause, Confidence, WithReason


class Collective(Record):
    """The last call on one communicator."""

    op: str
    count: int
    time: str
    size: int | None = None
    library: str | None = None  # "nccl" or "gloo"
    communicator: str | None = None
    group_size: int | None = None
    finished: bool | None = None
    exact: bool = True  # otherwise `count` is a lower bound


class Link(Record):
    name: str
    kind: str  # "network" or "infiniband"
    up: bool
    state: str
    errors: int | None = None  # since it was set up, as are the others
    dropped: int | None = None
    times_down: int | None = None


class Stall(WithReason):
    since: str
    seconds: float = 0.0  # how long it had lasted when it was last looked at
    cause: Cause | None = None  # None for a wait that has a good reason
    confidence: Confidence = "inferred"
    summary: str = ""
    ranks: list[int] = []  # those that hold the job up
    waiting: list[int] = []
    advice: list[str] = []
    basis: list[str] = []
    missing: list[str] = []
    links: list[Link] = []
    reason: str | None = None  # an id finer than `cause`
