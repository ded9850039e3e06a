"""The requests of the socket protocol. See docs/protocol.md."""

from rankwatch.model.clusters import Pod, PodEnding, Workload
from rankwatch.model.record import Record

MAX_WAIT = 3600.0
# In place of a cursor: only what has changed lately.
RECENT = "recent"


class Why(Record):
    """With neither a pid nor a job: the caller's latest failure."""

    pid: int | None = None
    job: str | None = None
    wait: float = 0.0  # seconds; the reply comes earlier only once the verdict has settled


class ListJobs(Record):
    limit: int = 20


class ListRanks(Record):
    pass


class ListEvents(Record):
    limit: int = 20


class FollowEvents(Record):
    """With neither `after` nor `since`: from now."""

    after: str | None = None  # a cursor
    since: int | None = None  # on the wall clock; for a caller that has no cursor yet
    job: str | None = None
    pid: int | None = None
    wait: float = 0.0  # seconds, for the first event


class FollowJobs(Record):
    """The jobs that have been saved since the cursor, as parts of jobs on many nodes."""

    after: str | None = None
    wait: float = 0.0  # seconds, for the first


class DescribePod(Record):
    """What Kubernetes says of a job's pod. Only for a caller that sees all jobs."""

    job: str
    pod: Pod
    workload: Workload | None = None
    ending: PodEnding | None = None


class RegisterRank(Record):
    """`pid` descends from the caller, which is its launcher."""

    pid: int
    rank: int
    world_size: int
    local_rank: int | None = None
    name: str | None = None
    attempt: int | None = None


class Registered(Record):
    """The reply to RegisterRank."""

    job: str


class AskStatus(Record):
    pass


class TakeStacks(Record):
    """With neither field: of all the caller's running jobs."""

    pid: int | None = None
    job: str | None = None


class MakeBundle(Record):
    """The subject is found as by Why."""

    pid: int | None = None
    job: str | None = None


class WatchCommand(Record):
    """`pid` is a child of the caller that has not yet executed its command."""

    pid: int
    command: list[str]
    hook: bool = False  # the caller offers to load the hook into the command


class Watching(Record):
    """The reply to WatchCommand."""

    tier: str
    job: str  # the id that the command has until it turns out to be a launcher
    warnings: list[str] = []
    # Where this is false, the caller may send OutputCopied.
    sees_output: bool = True
    hook_folder: str | None = None  # for the hook's records; None where they would not be read


class OutputCopied(Record):
    """The caller keeps a copy of its command's output in the memfd `descriptor`. No reply."""

    descriptor: int


class SignalReceived(Record):
    """The caller got this signal for its command. Used where the tier cannot see senders.

    It has no reply, so that the caller never waits while its command runs.
    """

    number: int
    time: int
    sender_pid: int | None
    sender_uid: int | None


class FinishCommand(Record):
    """The caller's command has exited."""

    printed: str | None = None  # the caller's own lines on the stderr that the command shares


OPERATIONS: dict[str, type[Record]] = {
    "why": Why,
    "jobs": ListJobs,
    "ranks": ListRanks,
    "events": ListEvents,
    "follow": FollowEvents,
    "changes": FollowJobs,
    "pod": DescribePod,
    "register": RegisterRank,
    "status": AskStatus,
    "stacks": TakeStacks,
    "bundle": MakeBundle,
    "watch": WatchCommand,
    "signal": SignalReceived,
    "output": OutputCopied,
    "finish": FinishCommand,
}
