"""After an overflow of the probes' buffer, the daemon's picture of a job is put right."""

import contextlib
import signal
import subprocess
import sys

import pytest

from rankwatch.model.events import Wrote
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf.source import BpfSource
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")

# The seven workers start after more events than one read takes, and end when the buffer is full.
FORKS_ON_REQUEST = """
import os, signal, subprocess, sys
print(flush=True)
sys.stdin.readline()
def fork(work):
    return os.fork() or work() or os._exit(0)
for _ in range(2500):
    os.waitpid(fork(int), 0)
workers = [fork(lambda: signal.alarm(300) or signal.pause()) for _ in range(7)]
subprocess.run([sys.executable, *sys.argv[1:]], capture_output=True, env={}, check=True)
for pid in workers:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
print(flush=True)
sys.stdin.readline()
raise ValueError("its own")
"""


@pytest.mark.full
@pytest.mark.parametrize("fails", ["before the repair", "after the repair"])
def test_workers_whose_exits_were_lost_are_not_left_running(host, fails):
    daemon = host.start_daemon()
    command = [sys.executable, "-Sc", FORKS_ON_REQUEST, host.jobs / "storm.py", "2500"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    rank, _ = host.idle_ranks(2, command, bufsize=0, **pipes)
    rank.stdout.readline()
    host.client.why(rank.pid)
    daemon.process.send_signal(signal.SIGSTOP)
    rank.stdin.write(b"\n")
    rank.stdout.readline()
    if fails == "after the repair":
        daemon.process.send_signal(signal.SIGCONT)
        daemon.await_line("events were lost")
        wait_until(lambda: not any(row.workers for row in host.client.ranks()), "the repair")
    rank.stdin.write(b"\n")
    rank.wait()
    daemon.process.send_signal(signal.SIGCONT)

    report = host.client.why(rank.pid)
    assert (report.root_cause.pid, report.job.leftovers) == (rank.pid, None)
    assert "too many came at once" in " ".join(report.root_cause.missing)


def test_repair_keeps_the_output_of_a_process_whose_exit_is_still_unread(host):
    with contextlib.closing(BpfSource(WatchFilter(frozenset(), frozenset(), False))) as source:
        writer = host.start(
            "sh", "-c", "read _; echo last words >&2; exit 1", stdin=subprocess.PIPE
        )
        source.watch(proc.stat(writer.pid).key, descendants=False)
        source.inspector.follow_system_calls(True)
        writer.process.communicate(b"\n")
        source.inspector.forget_dead_writers()
        written = [each.output.lines for each in source.read() if isinstance(each, Wrote)]
    assert written == [["last words"]]
