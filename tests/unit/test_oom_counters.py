"""Without eBPF, a rise of a cgroup's count of OOM kills is tied to the process that is dying."""

import itertools
import subprocess
from types import SimpleNamespace

import pytest

from rankwatch.model.process import SECOND
from rankwatch.sources import proc
from rankwatch.sources.memory import cgroups


@pytest.mark.parametrize("polled", [True, False], ids=["polled", "read at the exit"])
def test_watcher_that_is_held_up_still_finds_the_victim(tmp_path, monkeypatch, polled):
    """It shares the job's limits, so each of its steps can take a second."""
    hierarchy = cgroups.MemoryHierarchy(str(tmp_path), "/", True)
    monkeypatch.setattr(hierarchy, "path_in", lambda _: "/")
    monkeypatch.setattr(cgroups.MemoryHierarchy, "find", lambda: hierarchy)
    clock = SimpleNamespace(monotonic_ns=itertools.count(60 * SECOND, SECOND).__next__)
    monkeypatch.setattr(cgroups, "time", clock)
    events, counters = tmp_path / "memory.events", cgroups.OomCounters()
    events.write_text("oom_kill 0\n")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as victim:
        key = proc.stat(victim.pid).key
        counters.follow(key)
        events.write_text("oom_kill 1\n")
        victim.kill()
    if polled:
        counters.read()
    kill, kills = counters.at_exit(key)
    assert (kill and kill.kills, kills) == (1, 1)
