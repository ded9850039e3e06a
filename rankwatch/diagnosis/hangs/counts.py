"""A rank's last collectives, as its finding shows them."""

from collections.abc import Callable

from rankwatch.model.heartbeats import Heartbeat
from rankwatch.model.report import Collective


def collectives_of(heartbeat: Heartbeat | None, when: Callable[[int], str]) -> list[Collective]:
    """One for each communicator, the latest last."""
    return [
        Collective(
            op=each.last.op,
            count=each.count + each.transfers,
            time=when(each.time),
            size=each.last.size,
            library=each.library,
            communicator=each.identity or f"{each.address:#x}",
            group_size=each.size,
            finished=each.finished if heartbeat.is_current(each) else None,
            exact=heartbeat.is_exact(each),
        )
        for each in (heartbeat.communicators if heartbeat else [])
        if heartbeat and each.last
    ]
