"""Retention, salvage and upgrades, on real files."""

import contextlib
import os
import random
import sqlite3
import time
from pathlib import Path

import pytest

from rankwatch.model.clusters import owner_of_pod
from rankwatch.model.errors import Unreachable
from rankwatch.model.lookup import Caller, PidEntry
from rankwatch.model.requests import Why
from rankwatch.model.settings import Settings
from rankwatch.query.reports import Queries
from rankwatch.store import Note, Replaced, Store, StoredJob, WholeJob, salvage, schema, unsaved
from support.imagined import imagined_report

DAY = 86400
REPORT = imagined_report(2, seconds=60, killed=1)


@pytest.fixture
def pass_time(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return lambda days: now.append(now.pop() + days * DAY)


def opened(folder, **limits):
    return contextlib.closing(Store(str(folder), create=True, limits=Settings(**limits)))


def whole_job(number, uid=0):
    """One that failed the later, the higher its number."""
    failed = f"2025-01-01T00:00:00.{number:06}+00:00"
    report = REPORT.replace(
        job=REPORT.job.replace(id=f"{number:012x}"),
        root_cause=REPORT.root_cause.replace(time=failed),
        final=True,
    )
    process = PidEntry(report.job.id, "finding", number, 1, number, 1, 1)
    return WholeJob(StoredJob(uid, report), random.Random(number).randbytes(6000), [process], None)


def save(store, numbers, uid=0):
    store.save_all([whole_job(number, uid) for number in numbers])


def latest(store, uid=0):
    return int(Queries(Caller(uid, 1, 1), [], store).why(Why()).job.id, 16)


def kept(store, uid=None):
    return sorted(int(each.report.job.id, 16) for each in store.newest(uid, 1000))


def test_records_expire_with_age(tmp_path, pass_time):
    with opened(tmp_path, keep_days=30) as store:
        for day in range(40):
            save(store, [day])
            pass_time(1)
        assert kept(store) == list(range(9, 40))
        assert (store.processes(8, None), len(store.processes(9, None))) == ([], 1)


@pytest.mark.parametrize("days", [3650, -3650])
def test_wrong_clock_expires_nothing(tmp_path, pass_time, days):
    with opened(tmp_path) as store:
        save(store, [1])
        for step in (days, -days):
            pass_time(step)
            store.prune()
        assert kept(store) == [1]


def test_full_store_takes_from_the_user_who_holds_most(tmp_path):
    with opened(tmp_path, store_megabytes=0.3) as store:
        save(store, range(5), uid=1)
        for number in range(100, 300):
            save(store, [number], uid=2)
        assert kept(store, 1) == list(range(5))
        assert 15 < len(kept(store, 2)) < 30
        assert kept(store, 2)[-1] == 299
    assert os.path.getsize(store.path) < 500_000


def test_latest_job_is_kept_however_large(tmp_path):
    with opened(tmp_path, user_megabytes=0.001) as store:
        save(store, [1, 2])
        assert kept(store) == [2]


@pytest.mark.parametrize("damage", ["cut short", *range(8)])
@pytest.mark.slow
def test_damaged_file_is_kept_and_what_is_copied_is_whole(tmp_path, damage):
    with opened(tmp_path) as store:
        save(store, range(100))
        whole = {number: store.evidence(f"{number:012x}") for number in range(100)}
    content = bytearray(Path(store.path).read_bytes())
    if damage == "cut short":
        del content[len(content) * 9 // 10 :]
    else:
        chance = random.Random(damage)
        start = 4096 * chance.randrange(50, len(content) // 4096 - 3)
        content[start : start + 3 * 4096] = chance.randbytes(3 * 4096)
    Path(store.path).write_bytes(content)

    with opened(tmp_path) as store:
        with contextlib.suppress(Replaced):
            for number in kept(store):
                store.evidence(f"{number:012x}")
        assert len(kept(store)) >= 85
        assert all(store.evidence(f"{each:012x}") == whole[each] for each in kept(store))
        (aside,) = store.set_aside
        assert Path(aside).read_bytes() == content
        save(store, [100])


@pytest.mark.parametrize("version", range(1, schema.VERSION))
def test_earlier_format_opens_whole_and_counts_towards_the_limits(tmp_path, monkeypatch, version):
    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:version])
        earlier.setattr(schema, "VERSION", version)
        with contextlib.closing(Store(str(tmp_path), create=True)) as store:
            save(store, range(20))
            before = store.newest(None, 100)
    with opened(tmp_path) as store:
        store.prune()
        assert store.newest(None, 100) == before
    with opened(tmp_path, user_megabytes=0.1) as store:
        store.prune()
        assert kept(store) == list(range(kept(store)[0], 20))
        assert 5 < len(kept(store)) < 15


def test_slurm_id_of_format_3_is_found_and_a_reader_needs_no_write(tmp_path, monkeypatch):
    whole = whole_job(1)
    report = whole.job.report.replace(job=whole.job.report.job.replace(slurm_job="41"))
    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:3])
        earlier.setattr(schema, "VERSION", 3)
        earlier.setattr(type(report.job), "names", [])
        with opened(tmp_path) as store:
            store.save_all([whole.replace(job=StoredJob(0, report))])

    def ask(job):
        with contextlib.closing(Store(str(tmp_path), create=False, lock_wait=0)) as reader:
            return Queries(Caller(0, 1, 1), [], reader).why(Why(job=job))

    with contextlib.closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")  # no more can be written than on a read-only disk
        assert ask(report.job.id) == report
    assert ask("41") == report


def test_changes_come_in_order_of_writing_and_once(tmp_path):
    def after(store, cursor, uid=None):
        found = store.changes(cursor, uid, 10)
        return [int(job, 16) for job in found.jobs], f"{found.store}:{found.number}"

    with opened(tmp_path) as store, opened(tmp_path / "other") as other:
        store.save_all([whole_job(1), whole_job(2, uid=5), whole_job(3)])
        jobs, cursor = after(store, None)
        assert (jobs, after(store, cursor), after(store, None, 5)[0]) == (
            [1, 2, 3],
            ([], cursor),
            [2],
        )
        store.save_all([whole_job(3)])  # SQLite would give the last row's id again
        assert after(store, cursor)[0] == [3]
        other.save_all([whole_job(number) for number in range(4, 9)])
        assert after(other, cursor)[0] == [4, 5, 6, 7, 8]
        for odd in ("", ":", f"{cursor}000", f"{cursor}x", cursor + "9" * 30):
            assert after(store, odd)[0] == [1, 2, 3]


def test_pods_of_one_job_each_keep_to_the_stores_limit(tmp_path):
    with opened(tmp_path, store_megabytes=0.1) as store:
        for number in range(30):
            store.save_all([whole_job(number, uid=owner_of_pod(f"{number:x}"))])
        assert kept(store) == list(range(kept(store)[0], 30)) and len(kept(store)) < 15


def test_newer_format_is_refused_and_left_alone(tmp_path):
    with opened(tmp_path) as store:
        save(store, [1])
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        database.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
    content = Path(store.path).read_bytes()
    with pytest.raises(Unreachable, match="upgrade rankwatch"):
        opened(tmp_path)
    assert Path(store.path).read_bytes() == content


def overwrite(path, old, new):
    content = Path(path).read_bytes()
    at = old if isinstance(old, int) else content.index(old)
    Path(path).write_bytes(content[:at] + new + content[at + len(new) :])


def root_page(path, name):
    with contextlib.closing(sqlite3.connect(path)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        return 4096 * (database.execute(query, [name]).fetchone()[0] - 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(0, b"garbage", id="magic"),
        pytest.param(0, bytes(4096), id="first page"),
        pytest.param(16, b"\x03", id="page size"),
        pytest.param(18, b"\x09", id="write version"),
        pytest.param(47, b"\x09", id="schema format"),
        pytest.param(63, b"\x01", id="lower version"),
        pytest.param(b"CREATE TABLE jobs", b"CREATE T\x82BLE", id="no UTF-8"),
        pytest.param(b"report BLOB", b"rapport", id="column"),
        pytest.param(b"INTO usage", b"INTO usagi", id="trigger"),
        pytest.param("failures_by_user", bytes(4096), id="index"),
    ],
)
def test_damage_outside_the_records_costs_none_of_them(tmp_path, old, new):
    with opened(tmp_path) as store:
        save(store, range(20))
    overwrite(store.path, root_page(store.path, old) if isinstance(old, str) else old, new)
    with opened(tmp_path) as store:
        with contextlib.suppress(Replaced):
            save(store, [0])
            latest(store)
        assert (len(store.set_aside), latest(store)) == (1, 19)
        save(store, [20])
        assert kept(store) == list(range(21))
        assert [len(store.processes(each, None)) for each in range(1, 21)] == [1] * 20


def test_damage_that_only_a_reader_meets_is_mended_and_the_lost_failure_told(tmp_path):
    with opened(tmp_path) as store:
        save(store, [1, 2])
    with contextlib.closing(sqlite3.connect(store.path)) as database, database:
        database.execute("UPDATE jobs SET report = 7 WHERE rowid = 2")
    reader = contextlib.closing(Store(str(tmp_path), create=False))
    with reader as store, pytest.raises(Unreachable, match="will move the damaged file away"):
        latest(store)
    with opened(tmp_path) as store:
        assert kept(store) == [1]
        with pytest.raises(Unreachable, match=r"may have lost a failure .* --job 0+1$"):
            latest(store)
        save(store, [3])
        assert latest(store) == 3


def test_changed_key_in_an_index_does_not_hide_the_latest_failure(tmp_path):
    with opened(tmp_path) as store:
        save(store, [1, 2])
    page = root_page(store.path, "failures_by_user")
    key = Path(store.path).read_bytes().index(b"2025-01-01T00:00:00.000001", page)
    overwrite(store.path, key, b"2029")
    with opened(tmp_path) as store:
        save(store, [3])
        assert latest(store) == 3


def test_salvage_that_was_cut_short_is_finished_by_the_next_writer(tmp_path):
    with opened(tmp_path) as store:
        save(store, range(5))
    salvage.move_aside(store.path)
    with opened(tmp_path) as store:
        save(store, [4, 5])
        store.catch_up()
        assert (kept(store), len(store.processes(4, None))) == (list(range(6)), 1)
    assert not list(tmp_path.glob("*.uncopied"))


def test_job_in_a_note_is_answered_and_then_saved(tmp_path):
    waiting = whole_job(2)
    with opened(tmp_path) as store:
        save(store, [1])
        store.leave_notes([waiting])
        for _ in range(2):
            assert (latest(store), store.evidence(f"{2:012x}")) == (2, waiting.evidence)
            store.catch_up()
        assert (kept(store), store.notes.all()) == ([1, 2], [])


def test_empty_notes_concern_their_user_alone_and_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(unsaved, "MAX_NOTES", 3)
    with opened(tmp_path) as store:
        save(store, [1], uid=1)
        save(store, [2], uid=2)
        store.notes.leave([(Note(1, "abcd", "2025-01-02T03:04:05.000000+00:00"), b"")])
        store.notes.leave([(Note(1, f"{number}", None), b"") for number in range(9)])
        assert (len(store.notes.all()), latest(store, 2)) == (4, 2)
        with pytest.raises(Unreachable, match="job abcd failed at 2025-01-02 03:04:05 UTC"):
            latest(store, 1)
