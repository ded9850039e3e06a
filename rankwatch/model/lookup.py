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

    def may_see(self, uid: int) -> bool:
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
