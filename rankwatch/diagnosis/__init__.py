"""Evidence in, report out. Pure functions: no I/O and no clock."""

from rankwatch.diagnosis.assembly import diagnose
from rankwatch.diagnosis.retrying import with_retry_advice

__all__ = ["diagnose", "with_retry_advice"]
