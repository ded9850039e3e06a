"""`events --follow`."""

import json
import os
import subprocess

import pytest

FOLLOW = ["rankwatch", "events", "--follow"]
# With a tier, `run` does without the daemon.
ALONE = ["--tier", "procfs"]


def fail(host, status, *options):
    host.run("rankwatch", "run", *options, "--", "sh", "-c", f"exit {status}", check=False)


@pytest.mark.full
def test_none_is_doubled_or_lost_as_daemons_come_and_go(host):
    def expect_status(number):
        while (line := follower.read_line()).startswith("rankwatch: "):
            notes.append(line)
        assert f"status {number}" in json.loads(line)["summary"]

    notes = []
    fail(host, 3, *ALONE)
    fail(host, 4, *ALONE)
    follower = host.start(*FOLLOW, "--json", "--limit", 1, stderr=subprocess.STDOUT)
    expect_status(4)
    assert "no daemon is listening" in notes[0]
    fail(host, 5, *ALONE)
    expect_status(5)

    for status in (6, 7):
        daemon = host.start_daemon("--tier", "procfs")
        fail(host, status)
        expect_status(status)
        daemon.process.terminate()
        daemon.wait()


def test_recent_events_come_first_and_it_ends_with_its_reader(host):
    host.start_daemon("--tier", "procfs")
    fail(host, 3)
    listed = host.run("rankwatch", "events").stdout.splitlines(keepends=True)
    follower = host.start(*FOLLOW)
    assert [follower.read_line() for _ in listed] == listed
    fail(host, 4)
    assert "status 4" in follower.read_line()
    follower.process.stdout.close()
    fail(host, 5)
    assert (follower.wait(), follower.stderr) == (0, "")


def test_no_daemon_and_no_store(host):
    result = host.run(*FOLLOW, check=False)
    assert (result.returncode, "rankwatch run -- COMMAND" in result.stderr) == (3, True)


@pytest.mark.full
def test_long_absence_of_the_daemon_and_a_reader_that_leaves_in_silence(host):
    daemon = host.start_daemon("--tier", "procfs")
    reader, writer = os.pipe()
    follower = host.start(*FOLLOW, "--json", stderr=writer)
    os.close(writer)
    with open(reader) as notes:
        assert "no events so far" in notes.readline()
        daemon.process.kill()
        assert "until the daemon is back" in notes.readline()
        fail(host, 3)
        assert "status 3" in follower.read_line()
        host.start_daemon("--tier", "procfs")
        assert "following the daemon" in notes.readline()
        fail(host, 4)
        assert "status 4" in follower.read_line()
        fail(host, 5, *ALONE)
        assert "status 5" in follower.read_line()
        follower.process.stdout.close()
        assert follower.wait() == 0
