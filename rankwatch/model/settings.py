"""The keys of /etc/rankwatch/config.toml. See docs/operating.md."""

from rankwatch.model.record import Record


class Settings(Record):
    placement: bool = True
    journal: bool = True
    lock_memory: bool = True
    system_calls: bool = True
    heartbeats: bool = True
    gpus: bool = True
    memory_warnings: bool = True
    warning_minutes: float = 30.0
    sample_seconds: float = 2.0
    stall_seconds: float = 20.0
    probe_hits_per_second: float = 500.0
    on_event: str = ""


RANGES = {
    "warning_minutes": (1, 1440),
    "sample_seconds": (0.1, 60),
    "stall_seconds": (1, 86400),
    "probe_hits_per_second": (10, 1000000),
}
