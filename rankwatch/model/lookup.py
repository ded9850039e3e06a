"""How jobs are found: by pid, by id and by recency, in memory and on disk alike."""

from rankwatch.model.record import Record
from rankwatch.model.report import Cause

MAX_PID = 1 << 22
# Nanoseconds by which a time may lie ahead without a step of the clock.
CLOCK_SLACK = 5 * 10**9
# The `launcher` of a job whose ranks were named through the socket.
REGISTERED = "registered"


class Caller(Record):
    uid: int
    pid: int
    pid_namespace: int | None
    pod: int | None = None  # its pod as an owner, if it is in one
    reads_node: bool = False  # it is the shipper, or another container of the daemon's pod

    @property
    def owner(self) -> int:
        """Whose jobs are its own."""
        return self.pod or self.uid

    @property
    def only(self) -> int | None:
        """The one owner whose jobs it may see, or None if it may see all."""
        return None if self.reads_node or self.owner == 0 else self.owner

    def may_see(self, uid: int) -> bool:
        """`uid` is a job's owner."""
        return self.only in (None, uid)

    def may_watch(self, uid: int) -> bool:
        """`uid` is that of a process which the caller can name."""
        return self.uid in (0, uid)


class PidEntry(Record):
    """One process under both of its pids."""

    job: str
    finding: str  # its own, or else its rank's
    pid: int
    watcher_namespace: int
    ns_pid: int | None
    own_namespace: int | None
    started: int  # on the wall clock

    def is_seen_as(self, pid: int, namespace: int | None) -> bool:
        views = ((self.pid, self.watcher_namespace), (self.ns_pid, self.own_namespace))
        return (pid, namespace) in views


MAX_PAST_DEATHS = 99  # that are looked up for a command


class PastDeath(Record):
    cause: Cause
    seconds: float  # into the run
    step: int | None = None


def deaths_of_others(deaths: dict[str, PastDeath], job: str) -> list[PastDeath]:
    """Return the latest of a command's deaths, which are by job and oldest first."""
    return [death for other, death in deaths.items() if other != job][-MAX_PAST_DEATHS:]
