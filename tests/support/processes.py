"""The processes that a test has started. A watcher's helpers come and go at any moment."""

import contextlib
import os
import select
import signal
from pathlib import Path

from rankwatch.sources import proc
from support.waiting import wait_until


def descendants(pid):
    top = proc.stat(pid).key
    everyone = filter(None, map(proc.stat, proc.pids()))
    return [each for each in everyone if each.key != top and proc.descends_from(each, top)]


def find_started(pid, namespace):
    """By its pid in its own namespace."""
    processes = filter(None, map(proc.process, descendants(os.getpid())))
    return next(
        (each.key for each in processes if (each.ns_pid, each.pid_namespace) == (pid, namespace)),
        None,
    )


def children(pid):
    return [each.key.pid for each in descendants(pid) if each.parent == pid]


def engine_of(run):
    (engine,) = [each for each in children(run) if "embedded" in command_of(each)]
    return engine


def kill_and_await(pidfd):
    """Closes the descriptor too."""
    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    select.select([pidfd], [], [])
    os.close(pidfd)


def command_of(pid):
    return (proc.read_file(f"/proc/{pid}/cmdline") or b"").decode(errors="replace")


def state_of(pid):
    return (proc.read_file(f"/proc/{pid}/stat") or b") X").rpartition(b") ")[2][:1].decode()


def await_open(pid, path):
    def leads_there(descriptor):
        with contextlib.suppress(OSError):
            return os.readlink(descriptor) == str(path)

    descriptors = Path(f"/proc/{pid}/fd")
    wait_until(lambda: any(map(leads_there, descriptors.iterdir())), f"{path} to be opened")
