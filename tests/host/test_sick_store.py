"""The real daemon with a store that is full, damaged, locked or over its limits."""

import contextlib
import os
import sqlite3
from pathlib import Path

import pytest

import rankwatch
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")


def stop(daemon):
    daemon.process.terminate()
    assert daemon.wait() == 0


def await_line(daemon, text):
    while text not in (line := daemon.read_line()):
        assert "Traceback" not in line
    return line


def assert_all_known(host, pids):
    assert [host.client.why(pid).root_cause.pid for pid in pids] == pids


def fill(folder):
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.full
def test_full_disk_is_answered_from_memory_and_saved_later(host, from_the_start):
    host.state.mkdir()
    mount = f"mount -t tmpfs -o size=1m,mode=700 none {host.state}; echo; exec sleep 600"
    holder = host.start("unshare", "--mount", "sh", "-ec", mount)
    holder.read_line()
    disk, inside = (
        Path(f"/proc/{holder.pid}/root{host.state}"),
        ["nsenter", "--mount", "--target", holder.pid],
    )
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
    assert (refused.returncode, "sets it aside" in refused.stderr) == (3, True)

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
