"""The follower of a job's output in the tiers without probes."""

import contextlib
import os
import subprocess
import time

import pytest

from rankwatch.sources import proc
from rankwatch.sources.streams import copier
from rankwatch.sources.streams.follower import Follower
from rankwatch.sources.streams.tails import Beginning, Copy
from rankwatch.sources.streams.turns import Turns
from rankwatch.sources.streams.waker import shared_waker
from support.waiting import wait_until


def test_process_that_died_before_its_copier_was_announced_keeps_its_stream():
    job = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    source, sink = os.fstat(job.stderr.fileno()), (1, 2)
    ring = os.memfd_create(copier.RING_NAME.format(source.st_dev, source.st_ino, *sink))
    keys = frozenset([proc.stat(job.pid).key])
    follower = Follower(os.getuid(), Beginning(time.time_ns(), True, {}))
    follower.follow(keys, None)
    follower.read(with_statuses=False).result()
    job.communicate()
    follower.follow(keys, Copy(os.getpid(), ring, os.getuid()))
    transcripts, (writer,) = follower.read(with_statuses=False).result()
    follower.close()
    os.close(ring)
    assert writer.stderr == sink
    assert sink in [each.identity for each in transcripts]


@contextlib.contextmanager
def sleeping_follower(script, log):
    """A shell that has printed a line and waits for input, and its follower, which has settled."""
    with (
        log.open("wb") as file,
        subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=file) as job,
        contextlib.closing(Follower(os.getuid(), Beginning(time.time_ns(), True, {}))) as follower,
    ):
        follower.follow(frozenset([proc.stat(job.pid).key]))
        wait_until(lambda: follower.written_at, "the first line to be seen")
        wait_until(lambda: shared_waker()._watches.get(follower._wake), "the follower to sleep")
        yield job, follower


@pytest.fixture
def only_woken(monkeypatch):
    monkeypatch.setattr("rankwatch.sources.streams.follower._QUIET_AFTER", 0)
    monkeypatch.setattr("rankwatch.sources.streams.follower._LONGEST_SLEEP", 3600)


def test_follower_of_a_quiet_job_wakes_when_its_file_is_written(tmp_path, only_woken):
    with sleeping_follower("echo first; read _", tmp_path / "out") as (_, follower):
        before = follower.written_at
        with (tmp_path / "out").open("a") as file:  # as by a worker, which is not followed
            file.write("second\n")
        wait_until(lambda: follower.written_at > before, "the second line to be seen")


def test_follower_of_a_quiet_job_notices_that_it_writes_elsewhere(tmp_path, only_woken):
    script = f"echo first; read _; exec >{tmp_path}/other; echo second; read _"
    with sleeping_follower(script, tmp_path / "out") as (job, follower):
        before = follower.written_at
        job.stdin.write(b"\n")
        job.stdin.flush()
        wait_until(lambda: follower.written_at > before, "the other file to be read")


def test_follower_that_is_stuck_holds_up_the_others_only_briefly():
    turns, polls = Turns(), []
    with turns.take(int, 0.05), turns.take(lambda: polls.append(1), 0.05):
        assert len(polls) > 1
