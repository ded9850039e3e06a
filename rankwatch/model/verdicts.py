"""What the records that hold a verdict share. Apart from the table of causes, to import fast."""

from rankwatch.model.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, TypeAlias

    from typing_extensions import Self

    Confidence: TypeAlias = Literal["observed", "inferred", "unknown"]
    JobState: TypeAlias = Literal["running", "completed", "failed", "unknown"]
else:
    Confidence = JobState = str

# Plain text, so that a client can read the causes of a newer daemon.
Cause = str


class WithReason(Record):
    """A record with a cause and a reason. One that was written without a reason gets it here."""

    @classmethod
    def from_dict(cls, data: object) -> "Self":
        record: Any = super().from_dict(data)
        if isinstance(data, dict) and "reason" not in data:
            from rankwatch.model.legacy import reason_of

            record.reason = reason_of(record)
        return record  # type: ignore[no-any-return]
