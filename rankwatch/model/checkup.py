"""What `rankwatch doctor` finds."""

from rankwatch.model.record import Record


class Piece(Record):
    name: str
    present: bool
    adds: str
    problem: str | None = None
    command: str | None = None  # that adds it


class DaemonStatus(Record):
    version: str
    tier: str
    tier_reason: str | None  # why the best tier does not work
    lost_events: int
    store_problem: str | None
    unsaved_jobs: int = 0
    dropped_jobs: int = 0  # too many were waiting for the store, or it could not take them
    damaged_stores: list[str] = []  # that this daemon has set aside
    refused_requests: int = 0
    undiagnosed_jobs: int = 0  # diagnosis raised; their evidence is kept
    call_probes: str | None = None  # how it sees system calls: fexit, kprobes or tracepoint


class Checkup(Record):
    tier: str  # that `rankwatch run` gets here, from the daemon if there is one
    daemon: DaemonStatus | None
    pieces: list[Piece]
    call_probes: str | None = None
