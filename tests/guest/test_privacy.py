"""Two users of the real service: every reading command, the store and the journal."""

import json
import re

import pytest

from support.reports import functions, root_cause

# One process for all, since each start of Python takes the guest seconds.
EVERY_COMMAND = """
import sys
from rankwatch.cli import main
pid, job = sys.argv[1:]
sys.stderr = sys.stdout
for command in ("ps", "jobs", "events"):
    main([command]), main([command, "--json"])
for subject in ([], [pid], ["--job", job]):
    main(["why", *subject]), main(["why", *subject, "--json"]), main(["stacks", *subject])
    main(["bundle", *subject, "-o", "-"])
"""
STORED = """
import sqlite3, sys, zlib
path, job = "/var/lib/rankwatch/rankwatch.db", sys.argv[1]
query = "SELECT report, evidence FROM jobs WHERE id = ? AND final"
while not (row := sqlite3.connect(path).execute(query, [job]).fetchone()):
    pass
events = [each for (each,) in sqlite3.connect(path).execute("SELECT event FROM events")]
print([zlib.decompress(each) for each in (*row, *events)], b"Zq8x" in open(path, "rb").read())
"""


def everything_for(guest, user, pid, job):
    python = "/opt/rankwatch/bin/python"
    return guest.run(python, "-c", EVERY_COMMAND, pid, job, user=user).stdout


@pytest.fixture
def with_yama(guest):
    """As on Ubuntu, where py-spy needs more than the rights of the job's user."""
    guest.run("sysctl", "-q", "kernel.yama.ptrace_scope=1")
    yield
    guest.run("sysctl", "-q", "kernel.yama.ptrace_scope=0")


@pytest.mark.usefixtures("with_yama")
def test_each_user_sees_their_own_and_no_secret_is_kept(guest):
    command = guest.toy_job("segfault", "--wait-to-be-stopped", "--hf-token", "Zq8x-option")
    job = guest.start(*command, user="alice", env={"UNLISTED": "Zq8x-variable", "NO_TEARDOWN": 1})
    pids = job.ready()
    (stacks,) = guest.ask("stacks", pids[1], user="alice")
    job_id = stacks["job"]
    assert stacks["unread"] == []
    for_bob = everything_for(guest, "bob", pids[1], job_id)

    guest.run("kill", "-USR1", pids[1], user="alice")
    guest.await_true(f"! test -e /proc/{pids[1]}")
    guest.run("sh", "-c", f"kill -9 {pids[0]}", "classified", "--password", "Zq8x-sender")
    job.wait()
    stored = guest.run("/usr/bin/python3", "-c", STORED, job_id).stdout
    assert ("classified" in stored, "Zq8x" in stored, stored.split()[-1]) == (True, False, "False")

    for_alice = everything_for(guest, "alice", pids[1], job_id)
    assert "--hf-token '***'" in for_alice
    assert "killed by sh (pid" in for_alice
    assert not re.search("classified|Zq8x", for_alice)

    for_bob += everything_for(guest, "bob", pids[1], job_id)
    refusals = rf"rankwatch: no (record of|job).*({pids[1]}|{job_id}).*"
    assert len(re.findall(refusals, for_bob)) == 2 * 2 * 4
    assert not re.search(f"alice|{job_id}|--hf-token", re.sub(refusals, "", for_bob))

    journal = json.dumps(guest.journal(f"RANKWATCH_JOB={job_id}"))
    assert "segfault" in journal
    assert not re.search("classified|Zq8x", journal + guest.shell("journalctl -qu rankwatch"))

    # She can pass it on, and the symbol shows that the service can open a library as her.
    shared = guest.shell(
        f"cd $(mktemp -d); chmod 711 .; rankwatch bundle {pids[1]} -o b.gz >/dev/null;"
        "test $(stat -c %a b.gz) = 600; chmod a+r b.gz; realpath b.gz",
        user="alice",
    )
    root = root_cause(guest.ask("why", "--bundle", shared, user="bob"), "segfault", pids[1])
    assert (root["fault"]["offset"] > 0, functions(root)[0]) == (True, "string_at")
