"""The follower of a job's output in the tiers without probes."""

import os
import subprocess
import time

from rankwatch.sources import proc
from rankwatch.sources.streams import copier
from rankwatch.sources.streams.follower import Follower
from rankwatch.sources.streams.tails import Beginning, Copy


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
