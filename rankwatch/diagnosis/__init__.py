"""Evidence in, report out. Pure functions: no I/O and no clock."""

from rankwatch.diagnosis.report import diagnose
from rankwatch.diagnosis.retry import with_retry_advice

__all__ = ["diagnose", "with_retry_advice"]
