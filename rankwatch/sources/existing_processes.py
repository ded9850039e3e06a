"""Finds the processes that were already running, as if each had just executed."""

from collections import defaultdict

from rankwatch.model.events import Executed
from rankwatch.model.process import ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter


def as_executed(found: proc.Stat, variables: dict[str, str]) -> Executed | None:
    process = proc.process(found)
    if not process:
        return None
    event = Executed(process, proc.ancestors(found), proc.command(found.key.pid), variables)
    event.only_forked = found.only_forked
    # All of it was read by pid, which may meanwhile have passed to another process. And what the
    # guard declined would pass for an empty command or environment.
    after = proc.stat(found.key.pid)
    is_whole = after and after.key == found.key and after.is_current and found.is_current
    return event if after and is_whole and not after.exited else None


def running_trees(watch_filter: WatchFilter, roots: set[ProcessKey]) -> list[Executed]:
    """The trees below `roots` and, on a whole node, below any rank, and any Python.

    Parents come first. Nothing but /proc/PID/stat is read of a process that is out of scope.
    Can block.
    """
    living = {process.key.pid: process for process in map(proc.stat, proc.pids()) if process}
    children = defaultdict(list)
    for process in sorted(living.values(), key=lambda each: (each.key.start, each.key.pid)):
        if not process.exited:
            children[process.parent if process.parent in living else None].append(process)

    events = []
    waiting = [(process, False) for process in reversed(children[None])]
    while waiting:
        found, wanted = waiting.pop()
        wanted = wanted or found.key in roots
        if wanted or watch_filter.whole_node:
            variables = proc.variables(found.key.pid, watch_filter.variables)
            wanted = wanted or not watch_filter.rank_markers.isdisjoint(variables)
            if (wanted or runs_python(found)) and (event := as_executed(found, variables)):
                events.append(event)
        waiting += [(child, wanted) for child in reversed(children[found.key.pid])]
    return events


def runs_python(found: proc.Stat) -> bool:
    return (proc.executable(found.key.pid) or "").rpartition("/")[2].startswith("python")
