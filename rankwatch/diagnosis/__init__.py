"""Evidence in, report out. Pure functions: no I/O and no clock."""

from rankwatch.diagnosis.assembly import diagnose

__all__ = ["diagnose"]
