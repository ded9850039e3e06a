"""The keys of /etc/rankwatch/config.toml. See docs/operating.md."""

from rankwatch.model.record import Record


class Settings(Record):
    placement: bool = True
    journal: bool = True
    lock_memory: bool = True
    system_calls: bool = True
    memory_warnings: bool = True
    warning_minutes: float = 30.0
    sample_seconds: float = 2.0


RANGES = {"warning_minutes": (1, 1440), "sample_seconds": (0.1, 60)}
