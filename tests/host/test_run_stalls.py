"""What `run` prints of a stall while its job runs."""

import os
import signal

import pytest

from rankwatch.cli.run.stalls import stall_line
from rankwatch.model.listings import EventRow
from rankwatch.sources.output import step_in
from support.waiting import wait_until


@pytest.mark.parametrize("watcher", ["engine", pytest.param("daemon", marks=pytest.mark.full)])
def test_stall_and_its_clearing_are_told(host, watcher):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    if watcher == "daemon":
        host.start_daemon("--tier", "procfs")
    command = host.toy_job("sleep", program="hanging")
    job = host.watch(*command, tier="procfs" if watcher == "engine" else None)
    pids = job.ready()

    def told(words):
        return [line for line in job.stderr.splitlines() if words in line]

    line = wait_until(lambda: told("See `rankwatch why --job"), "the stall to be told")[0]
    assert line.startswith("rankwatch: ") and "rank 1" in line.lower()
    os.kill(pids[1], signal.SIGUSR1)
    wait_until(lambda: told("rankwatch: The job is no longer stalled."), "its end to be told")


def test_line_is_not_taken_for_progress():
    summary = "Rank 1 has stood at step 40 for 2 min,\nin iteration=7."
    line = stall_line(EventRow("stall", "", "0123abcd", "", summary))
    assert (step_in(line, 0), "\n" in line, "40" in line) == (None, False, True)
