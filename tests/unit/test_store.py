"""Retention, salvage and upgrades, on real files."""

import contextlib
import os
import random
import sqlite3
import time
from pathlib import Path

import pytest

from rankwatch.model.errors import Unreachable
from rankwatch.model.lookup import PidEntry
from rankwatch.model.settings import Settings
from rankwatch.store import Replaced, Store, StoredJob, WholeJob, schema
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


def save(store, numbers, uid=0):
    jobs = []
    for number in numbers:
        report = REPORT.replace(job=REPORT.job.replace(id=f"{number:012x}"))
        process = PidEntry(report.job.id, "finding", number, 1, number, 1, 1)
        evidence = random.Random(number).randbytes(6000)
        jobs.append(WholeJob(StoredJob(uid, report), evidence, [process], None))
    store.save_all(jobs)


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


def test_newer_format_is_refused_and_left_alone(tmp_path):
    with opened(tmp_path) as store:
        save(store, [1])
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        database.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
    content = Path(store.path).read_bytes()
    with pytest.raises(Unreachable, match="upgrade rankwatch"):
        opened(tmp_path)
    assert Path(store.path).read_bytes() == content
