"""This node's identity and clocks."""

import os
import time

from rankwatch.model.events import ClockStepped
from rankwatch.model.evidence import Node
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.sources import proc

# Smaller changes are noise from reading two clocks, and would reorder near events.
_CLOCK_STEP = SECOND // 100


def host_name() -> str:
    """A container has a name of its own, and is told that of its node."""
    return proc.as_text(os.environ.get("RANKWATCH_HOST") or os.uname().nodename)


def this_node(tier: str | None, tier_reason: str | None = None) -> Node:
    watcher = proc.stat(os.getpid())
    return Node(
        host=host_name(),
        boot_id=proc.boot_id(),
        tier=tier,
        tier_reason=tier_reason,
        watcher=watcher.key if watcher else ProcessKey(os.getpid(), 0),
        pid_namespace=proc.pid_namespace("self") or 0,
        boot_time=time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME),
        clock_offset=time.time_ns() - time.monotonic_ns(),
    )


def clock_step(node: Node) -> ClockStepped | None:
    """Return an event if the wall clock was set since the node's clocks were read."""
    if abs(time.time_ns() - time.monotonic_ns() - node.clock_offset) <= _CLOCK_STEP:
        return None
    now = this_node(node.tier)
    return ClockStepped(now.boot_time, now.clock_offset)
