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
    # All of it was read by pid, which may meanwhile have passed to another process.
    return event if proc.is_alive(found.key) else None


def running_trees(interest: WatchFilter, roots: set[ProcessKey]) -> list[Executed]:
    """The trees below `roots` and, on a whole node, below any rank, and any Python.

    Parents come first. Nothing but /proc/PID/stat is read of a process that is out of scope.
    Can block.
    """
    living = {each.key.pid: each for each in map(proc.stat, proc.pids()) if each}
    children = defaultdict(list)
    for each in sorted(living.values(), key=lambda each: (each.key.start, each.key.pid)):
        if not each.exited:
            children[each.parent if each.parent in living else None].append(each)

    events = []
    waiting = [(each, False) for each in reversed(children[None])]
    while waiting:
        found, wanted = waiting.pop()
        wanted = wanted or found.key in roots
        if wanted or interest.whole_node:
            variables = proc.variables(found.key.pid, interest.variables)
            wanted = wanted or not interest.rank_markers.isdisjoint(variables)
            if (wanted or runs_python(found)) and (event := as_executed(found, variables)):
                events.append(event)
        waiting += [(child, wanted) for child in reversed(children[found.key.pid])]
    return events


def runs_python(found: proc.Stat) -> bool:
    return (proc.executable(found.key.pid) or "").rpartition("/")[2].startswith("python")
