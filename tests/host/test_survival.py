"""The real daemon under mass deaths, storms and its own crashes."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rankwatch.model.errors import LostDaemon, NoDaemon
from rankwatch.model.text import seconds_between
from support.reports import MIB, subject
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")

PAUSED_PYTHON = [sys.executable, "-Sc", "import signal; print(flush=True); signal.pause()"]


def kill_all(host, ranks):
    """Returns the sender's pid."""
    killer = host.start("kill", "-9", *(each.pid for each in ranks))
    assert killer.wait() == 0
    assert {each.wait() for each in ranks} == {-signal.SIGKILL}
    return killer.pid


def assert_killed_by(report, ranks, sender):
    found = [
        (each.rank, each.pid, each.cause, each.confidence, each.sender and each.sender.pid)
        for each in report.findings
        if each.role == "rank"
    ]
    expected = [
        (number, rank.pid, "killed_by_process", "observed", sender)
        for number, rank in enumerate(ranks)
    ]
    assert sorted(found) == expected


@pytest.mark.full
@pytest.mark.parametrize(("jobs", "size"), [(1, 1000), (125, 8), (1000, 1)])
def test_a_thousand_ranks_killed_at_once(host, jobs, size):
    host.start_daemon()
    started = [host.idle_ranks(size) for _ in range(jobs)]
    host.client.why(started[-1][-1].pid)
    sender = kill_all(host, [rank for job in started for rank in job])
    for ranks in started:
        assert_killed_by(host.client.why(ranks[0].pid), ranks, sender)


@pytest.mark.full
def test_a_thousand_pythons_killed_while_the_daemon_gets_no_cpu(host):
    daemon = host.start_daemon()
    ranks = host.idle_ranks(1000, PAUSED_PYTHON, stdout=subprocess.PIPE)
    for rank in ranks:
        rank.stdout.readline()
    host.client.why(ranks[-1].pid)
    daemon.process.send_signal(signal.SIGSTOP)
    sender = kill_all(host, ranks)
    daemon.process.send_signal(signal.SIGCONT)
    assert_killed_by(host.client.why(ranks[0].pid), ranks, sender)


def rss(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


TELLS_ITS_HEAP = """
import gc, signal, sys
def tell(*_): gc.collect(); print("blocks", sys.getallocatedblocks(), flush=True)
signal.signal(signal.SIGUSR2, tell)
"""


def live_blocks(daemon):
    daemon.process.send_signal(signal.SIGUSR2)
    line = daemon.await_line("blocks ")
    return int(line.split()[1])


@pytest.mark.full
def test_storm_neither_hides_a_death_nor_grows_memory(host):
    daemon = host.start_daemon(altered_by=TELLS_ITS_HEAP)
    storm = host.start(*host.job("storm"))
    wait_until(host.client.ranks, "the storm, which is a script, to count as a job")
    for thousands in range(1, 7):
        ranks = host.idle_ranks(2)
        host.client.why(ranks[0].pid)
        storm.expect("stormed", thousands)
        sender = kill_all(host, ranks)
        assert_killed_by(host.client.why(ranks[0].pid), ranks, sender)
        if thousands == 2:
            blocks, size = live_blocks(daemon), rss(daemon.pid)
    # RSS also holds the largest backlog so far, which depends on how much CPU the daemon got.
    assert rss(daemon.pid) - size < 24 * MIB
    # Since then there were 4,000 processes and 84,000 signals. What is in transit goes away.
    storm.process.send_signal(signal.SIGSTOP)
    wait_until(
        lambda: host.client.status() and live_blocks(daemon) - blocks <= 4000, "the heap to shrink"
    )


@pytest.mark.parametrize("variables", [{}, {"RANK": "0", "WORLD_SIZE": "1"}], ids=["other", "rank"])
def test_ranks_that_start_and_die_while_a_storm_is_unread_are_explained(host, variables):
    daemon = host.start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    host.run(*host.job("storm"), 1500, env=variables)
    ranks = host.idle_ranks(2)
    sender = kill_all(host, ranks)
    daemon.process.send_signal(signal.SIGCONT)
    assert_killed_by(host.client.why(ranks[0].pid), ranks, sender)
    assert host.client.status().lost_events > 0


def test_overflow_is_counted_shown_and_repaired_and_spares_the_ranks(host):
    daemon = host.start_daemon()
    known = host.idle_ranks(2)
    host.client.why(known[0].pid)
    daemon.process.send_signal(signal.SIGSTOP)
    # To the probes each of these is a new rank, so they use up that share of the buffer too.
    host.run(*host.job("storm"), 2500, "RANK=none")
    unseen = host.idle_ranks(2)
    sender = kill_all(host, known)
    daemon.process.send_signal(signal.SIGCONT)

    assert_killed_by(host.client.why(known[0].pid), known, sender)
    assert "events were lost" in daemon.read_line()
    assert host.client.status().lost_events > 0
    assert "has lost" in host.run("rankwatch", "doctor").stdout
    host.await_ranks(2)
    sender = kill_all(host, unseen)
    assert_killed_by(host.client.why(unseen[0].pid), unseen, sender)


def test_verdict_admits_what_was_lost_in_an_overflow(host):
    """A worker gets no priority, since a job could storm with those."""
    daemon = host.start_daemon()
    job = host.start(*host.toy_job("--worker", "needed"))
    worker = job.expect("ready", 2)[1]["worker"]
    host.client.why(worker)
    daemon.process.send_signal(signal.SIGSTOP)
    # Their output stays in the kernel's table, and must leave room for the rank's traceback.
    host.run("sh", "-c", "for _ in $(seq 1000); do /bin/echo; done")
    host.run(*host.job("storm"), 2500)
    os.kill(worker, signal.SIGKILL)
    job.wait()
    daemon.process.send_signal(signal.SIGCONT)
    root = host.client.why(job.pid).root_cause
    assert (root.rank, root.cause, root.confidence) == (1, "python_exception", "inferred")
    assert "too many came at once" in " ".join(root.missing)


def essence(report):
    root = report.root_cause
    return report.job.id, root.id, root.pid, root.cause, root.time, root.sender


def saved_history(host, pid):
    report = host.ask("why", pid, env={"RANKWATCH_SOCKET": str(host.folder / "none")})
    return (subject(report)["memory"] or {}).get("history")


def ask_about_a_new_job(host, answers):
    pid = host.failed_job()
    answers[pid] = essence(host.client.why(pid))


def ask_until_it_dies(host, answers):
    try:
        while True:
            ask_about_a_new_job(host, answers)
    except (NoDaemon, LostDaemon):
        pass


@pytest.mark.parametrize("crashes", [3, pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.timeout(900)
def test_daemon_killed_at_random_moments(host, crashes):
    chance, answers = random.Random(crashes), {}
    daemon = host.start_daemon()
    job = host.start(*host.toy_job("--hold", 20))
    pids = job.ready()
    first = host.client.why(pids[0])
    before = wait_until(lambda: saved_history(host, pids[1]), "the history to be saved")
    for _ in range(crashes):
        ask_about_a_new_job(host, answers)
        threading.Timer(chance.uniform(0, 0.5), daemon.process.kill).start()
        ask_until_it_dies(host, answers)
        assert daemon.wait() == -signal.SIGKILL
        assert b"Traceback" not in daemon.process.stdout.read()
        if chance.random() < 0.3:  # also while it starts, and takes up what the last one left
            starting = host.start("rankwatch", "daemon", "--under", os.getpid())
            threading.Timer(chance.uniform(0, 0.8), starting.process.kill).start()
            starting.wait()
        daemon = host.start_daemon()

    assert {pid: essence(host.client.why(pid)) for pid in answers} == answers
    with sqlite3.connect(host.state / "rankwatch.db") as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []
    assert (job.process.poll(), job.stderr) == (None, "")
    host.kill(pids[1])
    last = host.client.why(pids[1])
    assert (last.job.id, last.root_cause.cause) == (first.job.id, "killed_by_process")
    kept = last.root_cause.memory.history[0]
    assert kept.anon == before[0]["anon"]
    assert abs(seconds_between(kept.time, before[0]["time"])) < 0.1


def test_job_that_died_between_two_daemons_is_not_guessed_at(host):
    daemon = host.start_daemon()
    job = host.start(*host.toy_job())
    victim = job.ready()[1]
    host.client.why(victim)
    daemon.process.kill()
    daemon.wait()
    host.kill(victim)
    job.wait()
    host.start_daemon()
    report = host.client.why(victim)
    (finding,) = [each for each in report.findings if each.pid == victim]
    assert (report.job.state, finding.cause, finding.confidence) == ("unknown",) * 3
    assert "rankwatch was not running" in " ".join(finding.missing)


def test_death_is_announced_once_although_the_daemon_crashed_first(host):
    daemon = host.start_daemon()
    job = host.start(*host.toy_job())
    victim = job.ready()[1]
    host.kill(victim)
    job.wait()
    for _ in range(2):
        host.client.why(victim)
        daemon.process.kill()
        daemon.wait()
        daemon = host.start_daemon()
        assert [(each.kind, each.pid) for each in host.client.recent_events()] == [
            ("death", victim)
        ]
