"""The real daemon and `run` with a store that is full, damaged, locked or over its limits."""

import contextlib
import json
import os
import select
import sqlite3
import subprocess
from pathlib import Path

import pytest

import rankwatch
from support import sick_stores
from support.sick_stores import fill
from support.users import ALICE, as_caller, let_users_in
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")


@pytest.fixture(autouse=True)
def remove_notes(host):
    yield
    sick_stores.remove_notes(host.state)


def stop(daemon):
    daemon.process.terminate()
    assert daemon.wait() == 0


def await_line(daemon, text):
    while text not in (line := daemon.read_line()):
        assert "Traceback" not in line
    return line


def assert_all_known(host, pids):
    assert [host.client.why(pid).root_cause.pid for pid in pids] == pids


def small_disk(host):
    """Returns its folder, and what to put before a command that has it as the state folder."""
    host.state.mkdir()
    holder = host.start(*sick_stores.holding_a_disk(host.state))
    holder.read_line()
    return sick_stores.disk_of(holder.pid, host.state)


@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.full
def test_full_disk_is_answered_from_memory_and_saved_later(host, from_the_start):
    disk, inside = small_disk(host)
    if from_the_start:
        fill(disk)
    daemon = host.start_daemon(inside=inside)
    pids = [] if from_the_start else [host.failed_job()]
    assert_all_known(host, pids)
    fill(disk)

    pids += [host.failed_job() for _ in range(3)]
    assert_all_known(host, pids)
    await_line(daemon, "answering from memory")
    assert "full" in host.client.status().store_problem
    assert host.client.why().root_cause.pid == pids[-1]
    stream = host.client.events("0-0")
    assert sorted(next(stream).pid for _ in pids) == sorted(pids)
    assert sorted(each.pid for each in host.client.recent_events()) == sorted(pids)

    (disk / "filler").unlink()
    await_line(daemon, "can be written again")
    wait_until(lambda: not host.client.status().unsaved_jobs, "every job to be saved")
    daemon.process.kill()
    daemon.wait()
    host.start_daemon(inside=inside)
    assert_all_known(host, pids)
    assert len(host.client.recent_events()) == len(pids)


def test_store_that_is_no_database_is_set_aside(host):
    host.state.mkdir()
    garbage = b"not a database" * 100
    (host.state / "rankwatch.db").write_bytes(garbage)
    refused = host.run("rankwatch", "jobs", check=False)
    assert (refused.returncode, "move the damaged file away" in refused.stderr) == (3, True)

    daemon = host.start_daemon()
    (aside,) = host.client.status().damaged_stores
    assert aside in daemon.greeting
    assert Path(aside).read_bytes() == garbage
    assert os.path.basename(aside) in "".join(host.run("rankwatch", "doctor").stdout.split())
    assert_all_known(host, [host.failed_job()])


def test_damage_under_a_running_daemon_costs_only_the_damaged_job(host):
    daemon = host.start_daemon()
    pids = [host.failed_job() for _ in range(5)]
    spoiled = host.client.why(pids.pop(2)).job.id
    wait_until(lambda: all(job.final for job in host.client.jobs()), "every job to be final")
    stop(daemon)
    daemon = host.start_daemon()
    with contextlib.closing(sqlite3.connect(host.state / "rankwatch.db")) as database, database:
        database.execute("UPDATE jobs SET report = substr(report, 1, 99) WHERE id = ?", [spoiled])

    assert len(host.client.jobs()) == 4
    assert "4 of its jobs were copied" in await_line(daemon, "it is kept as")
    assert_all_known(host, [*pids, host.failed_job()])


def test_store_that_is_removed_is_made_again(host):
    daemon = host.start_daemon()
    (host.state / "rankwatch.db").unlink()
    pid = host.failed_job()
    stop(daemon)
    assert host.ask("why", pid)["root_cause"]["pid"] == pid


@pytest.mark.full
def test_store_that_does_not_answer_holds_up_no_answer(host):
    host.start_daemon()
    with contextlib.closing(sqlite3.connect(host.state / "rankwatch.db")) as database:
        database.execute("BEGIN EXCLUSIVE")
        pids = [host.failed_job() for _ in range(3)]
        assert_all_known(host, pids)
        with pytest.raises(rankwatch.Unreachable, match="store"):
            host.client.why(4_000_000)
    wait_until(lambda: not host.client.status().unsaved_jobs, "every job to be saved")
    assert_all_known(host, pids)


def test_flood_of_one_user_removes_only_that_users_oldest_records(host):
    host.configure(user_megabytes=0.1)
    daemon = host.start_daemon()
    others = host.idle_ranks(2, user=12345)
    for rank in others:
        rank.kill()
        rank.wait()
    pids = [host.failed_job() for _ in range(60)]
    assert_all_known(host, pids[-1:])
    stop(daemon)

    host.start_daemon()
    assert_all_known(host, [others[0].pid])
    assert 5 < len(host.client.jobs(100)) < 40
    assert (host.state / "rankwatch.db").stat().st_size < 500_000


def test_store_needs_no_temporary_folder(host):
    """The service may write to none."""
    temporary = host.folder / "temporary"
    temporary.mkdir()
    os.utime(temporary, (0, 0))
    host.environment["SQLITE_TMPDIR"] = str(temporary)
    daemon = host.start_daemon()
    ranks = host.idle_ranks(300)
    host.client.why(ranks[0].pid)
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.wait()
    assert len(host.client.why(ranks[0].pid).findings) >= len(ranks)
    stop(daemon)
    assert temporary.stat().st_mtime == 0


def failing(host, status, before=(), tier="procfs"):
    """Starts a job that exits with `status` at the end of its input."""
    options = ["--tier", tier] if tier else []
    command = ["rankwatch", "run", *options, "--", "sh", "-c", f"echo; read line; exit {status}"]
    job = host.start(*before, *command, stdin=subprocess.PIPE)
    job.read_line()
    return job


def end(job):
    """Returns what `run` said of the store, once its engine has gone too."""
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    exits = [os.pidfd_open(int(pid)) for pid in children]
    job.process.stdin.close()
    job.wait()
    for each in exits:
        select.select([each], [], [])
        os.close(each)
    return "\n".join(line for line in job.stderr.splitlines() if "the store" in line)


def latest_status(host, before=()):
    done = host.run(*before, "rankwatch", "why", "--json", check=False)
    return done.stderr or json.loads(done.stdout)["root_cause"]["exit"]["code"]


def stored(host):
    with contextlib.closing(sqlite3.connect(host.state / "rankwatch.db")) as database:
        return database.execute("SELECT count(*), total(final) FROM jobs").fetchone()


@pytest.mark.full
def test_run_tries_a_store_again_that_was_locked_at_the_start(host):
    end(failing(host, 11))
    with sick_stores.locked(host.state):
        job = failing(host, 12)
    wait_until(lambda: stored(host) == (2, 1), "the running job to be saved")
    assert "is locked; if this continues" in end(job)
    assert (stored(host), latest_status(host)) == ((2, 2), 12)


@pytest.mark.parametrize(
    ("tier", "uid"),
    [
        ("procfs", 0),
        pytest.param("libbpf", 0, marks=pytest.mark.full),
        pytest.param(None, ALICE, marks=pytest.mark.full),
    ],
)
def test_report_waits_beside_a_store_that_is_locked_at_the_end(host, tier, uid):
    user = as_caller(uid) if uid else []
    if uid:
        host.state = let_users_in(host) / "state"
        host.environment["RANKWATCH_STATE_DIR"] = str(host.state)
    job = failing(host, 12, user, tier)
    wait_until(lambda: stored(host) == (1, 0), "the running job to be saved")
    with sick_stores.locked(host.state):
        assert "is locked; this job's report is saved next to the store" in end(job)
    assert (stored(host), latest_status(host, user)) == ((1, 0), 12)
    assert not end(failing(host, 0, user, tier))
    assert (stored(host), latest_status(host, user)) == ((2, 2), 12)
    assert not list(host.state.glob("unsaved*"))


@pytest.mark.parametrize(
    "trouble",
    ["full", *(pytest.param(each, marks=pytest.mark.full) for each in ["no inodes", "read-only"])],
)
def test_why_says_that_a_later_failure_could_not_be_stored(host, trouble):
    disk, inside = small_disk(host)
    end(failing(host, 11, inside))
    with sick_stores.OF_A_DISK[trouble](disk, inside):
        assert "the store" in end(failing(host, 12, inside))
    said = latest_status(host, inside)
    assert "its report could not be saved in the store" in said
    earlier = host.run(*inside, *said.rpartition(": ")[2].split()).stdout
    assert "11" in earlier
    end(failing(host, 13, inside))
    assert latest_status(host, inside) == 13


@pytest.mark.full
def test_success_whose_end_was_not_stored_is_not_taken_for_a_failure(host):
    disk, inside = small_disk(host)
    end(failing(host, 11, inside))
    job = failing(host, 0, inside)

    def listed():
        return len(json.loads(host.run(*inside, "rankwatch", "jobs", "--json").stdout))

    wait_until(lambda: listed() == 2, "the running job to be saved")
    fill(disk)
    assert "is not kept" in end(job)
    assert latest_status(host, inside) == 11


@pytest.mark.full
def test_runs_that_share_a_store_and_end_at_once_lose_nothing(host):
    jobs = [failing(host, status) for status in range(10, 18)]
    for job in jobs:
        job.process.stdin.close()
    assert [job.wait() for job in jobs] == list(range(10, 18))
    assert len(host.ask("jobs")) == 8
    wait_until(lambda: stored(host) == (8, 8), "every job to be saved")


@pytest.mark.full
def test_run_does_not_wait_for_a_store_that_hangs(host):
    end(failing(host, 11))
    with sick_stores.hanging(host.state):
        job = failing(host, 12)
        job.process.stdin.close()
        assert job.wait() == 12
        assert list(host.state.glob("unsaved*"))
    assert latest_status(host) == 12
    wait_until(lambda: stored(host) == (2, 2), "the engine to save the job after all")


@pytest.mark.full
def test_run_tells_of_damage_and_of_a_newer_store(host):
    end(failing(host, 11))
    with sick_stores.damaged(host.state):
        assert "1 of its jobs were copied" in end(failing(host, 12))
    with sick_stores.newer(host.state):
        assert "upgrade rankwatch" in end(failing(host, 13))
        assert "upgrade rankwatch" in latest_status(host)
    assert (stored(host), latest_status(host)) == ((2, 2), 13)


@pytest.mark.full
def test_daemon_starts_on_a_locked_store_and_its_crash_loses_no_failure(host):
    end(failing(host, 11))
    with sick_stores.locked(host.state):
        daemon = host.start_daemon()
        assert "is locked" in end(failing(host, 12, tier=None))
        assert latest_status(host) == 12
        wait_until(lambda: list(host.state.glob("unsaved*")), "a note on the job")
        daemon.process.kill()
        daemon.wait()
    host.start_daemon()
    assert latest_status(host) == 12
    assert stored(host) == (2, 2)
