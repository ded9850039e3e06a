"""One node's share of a job, seen on the clock of the node that asks."""

from collections.abc import Iterable

from rankwatch.diagnosis.nodes.parts import seconds_of
from rankwatch.model.folding import some_nodes, some_ranks
from rankwatch.model.nodes import Brief, Clock, Heard, Part

# From closing its connections to the exit of a rank, and to its peers' noticing.
SHUTDOWN = 60.0
# How far two clocks may have drifted apart, in each second from an event to their comparison.
_DRIFT = 20e-6
# A clock that was not read is taken to be set, but not well.
_UNREAD_CLOCK = Clock(0.0, 5.0)
# How long a launcher waits for the other nodes, and a rank for its peers, by default at most.
_RENDEZVOUS_TIMEOUT = 900.0
_COLLECTIVE_TIMEOUT = 2100.0


class Share:
    """`speaker` is the node that the part ran on, if that has answered."""

    def __init__(self, part: Part, node: str, speaker: Heard | None, told_at: str) -> None:
        self.part, self.job, self.node = part, part.job, node
        clock = (speaker and speaker.clock) or _UNREAD_CLOCK
        # Clocks that agree as far as can be told are most likely better than the measurement.
        self.ahead = clock.ahead if abs(clock.ahead) > clock.uncertainty else 0.0
        self.attempt = max((each.attempt or 0 for each in part.briefs), default=0)
        self.ranks = [
            each
            for each in part.briefs
            if each.role == "rank" and each.rank is not None and (each.attempt or 0) == self.attempt
        ]
        self.numbers = [each.rank or 0 for each in self.ranks]
        self.root = next((each for each in part.briefs if each.id == part.root_cause), None)
        self.standstill = self.job.stall or self.job.waiting
        # Its node has not answered, and this is only how things stood when it last saved.
        self.is_stale = not speaker and not part.final and not self.root

        self.started = self.when(self.job.started or told_at)
        first_sign = (self.root and self.root.time) or (self.standstill and self.standstill.since)
        self.trouble = self.when(first_sign) if first_sign else None
        now = self.when(told_at)
        self.uncertainty = (
            clock.uncertainty
            + abs(clock.ahead - self.ahead)
            + _DRIFT * max(now - (self.trouble or now), 0)
        )
        self.ended = now
        if self.root and self.root.time and not self.job.stall:
            self.ended = self.when(self.root.time)
        elif self.standstill and self.has_communicated:
            self.ended = self.when(self.standstill.since)
        elif part.final:
            # A restart of the node has no time, but the job's other parts had begun before it.
            unseen = self._last_collective() or self.started + _RENDEZVOUS_TIMEOUT
            self.ended = self._last_exit(part.briefs) or (unseen if self.root else self.started)

    def when(self, time: str) -> float:
        return seconds_of(time) - self.ahead

    @property
    def has_communicated(self) -> bool:
        return any(each.collective for each in self.ranks)

    def went_on_without(self, other: "Share") -> float:
        """For how long after that one's failure it surely still worked, as a peer could not."""
        if other.trouble is None or not other.root:
            return 0.0
        failed = self.trouble and self.trouble - _COLLECTIVE_TIMEOUT
        worked_until = self._last_collective() or failed or self.started
        seconds = worked_until - other.trouble - self.uncertainty - other.uncertainty
        return seconds if seconds > SHUTDOWN else 0.0

    @property
    def restarted(self) -> float | None:
        """When the attempt before its last one was over."""
        if not self.attempt:
            return None
        earlier = (each for each in self.part.briefs if each.attempt not in (None, self.attempt))
        return self._last_exit(earlier)

    def _last_collective(self) -> float | None:
        lasts = (self.when(each.collective.time) for each in self.ranks if each.collective)
        return max(lasts, default=None)

    def _last_exit(self, briefs: Iterable[Brief]) -> float | None:
        exits = (self.when(each.exit.time) for each in briefs if each.exit and each.exit.time)
        return max(exits, default=None)


def shares_in(heard: list[Heard]) -> list[Share]:
    """Each part once, though nodes with one home folder all tell of each other's."""
    speakers = {each.reply.host: each for each in heard if each.reply}
    names = {short_name(each.name): each.name for each in heard}
    shares: dict[str, Share] = {}
    for each in heard:
        for part in each.reply.parts if each.reply else ():
            assert each.reply
            if part.first_hand:
                shares[part.job.id] = Share(part, each.name, each, each.reply.time)
            elif part.job.id not in shares:
                speaker = speakers.get(part.host)
                node = speaker.name if speaker else names.get(short_name(part.host), part.host)
                told_at = ((speaker and speaker.reply) or each.reply).time
                shares[part.job.id] = Share(part, node, speaker, told_at)
    return list(shares.values())


def short_name(name: str) -> str:
    """Without a user or a domain."""
    host = name.rpartition("@")[2].lower()
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def name_ranks(ranks: Iterable[tuple[Share, Brief]]) -> str:
    """'ranks 8-511 on gpu[02-64]'."""
    pairs = list(ranks)
    numbers = some_ranks([brief.rank or 0 for _, brief in pairs])
    return f"{numbers} on {some_nodes(share.node for share, _ in pairs)}"


def with_node(summary: str, pid: int | None, node: str) -> str:
    own = f"pid {pid})"
    if own in summary:
        return summary.replace(own, f"pid {pid} on {node})", 1)
    return f"On {node}: {summary}"
