"""The words of a verdict."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, TypeAlias

    from rankwatch.model.known_causes import KnownCause

    Confidence: TypeAlias = Literal["observed", "inferred", "unknown"]
    JobState: TypeAlias = Literal["running", "completed", "failed", "unknown"]
    Cause: TypeAlias = KnownCause
else:
    # Plain text at run time, so that a client can read the causes of a newer daemon.
    Cause = Confidence = JobState = str
