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
    keep_days: float = 90.0
    user_megabytes: float = 256.0
    store_megabytes: float = 2048.0
    metrics_file: str = ""
    metrics_port: int = 0
    fleet_url: str = ""
    fleet_seconds: float = 15.0
    slow_ranks: bool = True
    pace_seconds: float = 4.0


RANGES = {
    "warning_minutes": (1, 1440),
    "sample_seconds": (0.1, 60),
    "stall_seconds": (1, 86400),
    "probe_hits_per_second": (10, 1000000),
    "keep_days": (1, 36500),
    "user_megabytes": (0.1, 1000000),
    "store_megabytes": (0.1, 1000000),
    "metrics_port": (0, 65535),
    "fleet_seconds": (1, 3600),
    "pace_seconds": (0.5, 600),
}
