"""The parts of a report on a job's pace and its slow ranks. See docs/slow-ranks.md."""

from rankwatch.model.record import Record
from rankwatch.model.verdicts import Confidence


class Slow(Record):
    ranks: list[int]  # empty if no particular rank is to blame
    since: str
    lost_share: float  # of the job's time, from 0 to 1
    summary: str
    advice: list[str]
    reason: str
    confidence: Confidence = "inferred"
    until: str | None = None  # when the job had recovered
    basis: list[str] = []
    missing: list[str] = []


class TimeUse(Record):
    """One thing that a rank spends its time on, other than waiting for its peers."""

    reason: str
    share: float
    doing: str  # completes "it is ..."
    advice: list[str]


class PacePoint(Record):
    time: str  # its end
    seconds: float
    step_seconds: float | None  # of a step or a collective, as `Pace.unit` says
    waiting: list[float]  # each rank's share of the time


class Pace(Record):
    ranks: list[int]
    unit: str | None  # "step" or "collective"
    points: list[PacePoint]
    is_pipeline: bool = False
    uses: list[TimeUse] = []  # of one rank here; only in a job that spans nodes
