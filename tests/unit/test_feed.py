"""The stream of events where there are too many to make happen, and its place in the store."""

import asyncio
import sqlite3
import zlib

import msgpack
import pytest

from rankwatch.daemon import feed
from rankwatch.daemon.api.events import read_feed
from rankwatch.daemon.notify import Announcer
from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.listings import EventRow
from rankwatch.model.lookup import Caller
from rankwatch.model.report import MemoryWarning
from rankwatch.model.requests import FollowEvents
from rankwatch.sources.node import this_node
from rankwatch.store import Store, schema
from support.logs import explain, sample

ALICE, BOB, ROOT = 1000, 1001, 0


def job_of(uid):
    return JobEvidence(f"{uid:016x}", this_node(None), uid, None, 0)


def event(number):
    return EventRow("memory_warning", "", "a", "", str(number))


def add(archive, numbers):
    """The even ones are Alice's."""
    jobs = [job_of(ALICE), job_of(BOB)]
    return [archive.add_event(jobs[each % 2], event(each)).cursor for each in numbers]


async def read(archive, uid, cursor="0-0"):
    seen = []
    while (page := await read_feed(archive, Caller(uid, 1, None), FollowEvents(cursor))).events:
        seen += [each.kind if each.kind == "gap" else int(each.summary) for each in page.events]
        cursor = page.cursor
    return seen


def test_slow_reader_gets_all_from_the_store_although_the_clock_went_back(tmp_path, monkeypatch):
    async def play():
        first = StoreWriter(Store(tmp_path, create=True))
        cursors = add(first, range(503))
        await first.flush()
        monkeypatch.setattr(feed.time, "time_ns", lambda: 5)
        second = StoreWriter(Store(tmp_path, create=True))
        add(second, range(503, 700))
        await second.flush()
        add(second, [700])
        assert len(second.feed.entries) <= feed.KEPT_OF_THE_SAVED
        assert await read(second, ROOT) == list(range(701))
        assert await read(second, ALICE, cursors[100]) == list(range(102, 701, 2))

    asyncio.run(play())


def test_without_a_store_memory_is_bounded_and_a_loss_is_told():
    async def play():
        archive = StoreWriter(None)
        cursors = add(archive, range(feed.MAX_UNSAVED + 1))
        assert len(archive.feed.entries) == feed.MAX_UNSAVED
        assert await read(archive, ALICE) == ["gap", *range(2, feed.MAX_UNSAVED + 1, 2)]
        assert "gap" not in await read(archive, ALICE, cursors[0]) + await read(archive, BOB)

    asyncio.run(play())


def test_failing_store_takes_the_events_later_and_leaves_a_cursor_good(tmp_path):
    async def play():
        archive = StoreWriter(Store(tmp_path, create=True))
        add(archive, range(100))
        await archive.flush()
        database = sqlite3.connect(tmp_path / "rankwatch.db", isolation_level=None)
        database.execute("ALTER TABLE events RENAME TO hidden")
        cursors = add(archive, range(100, 300))
        await archive.flush()
        assert await read(archive, ROOT, cursors[0]) == list(range(101, 300))
        with pytest.raises(Unreachable, match="cannot read the store"):
            await read(archive, ROOT)
        database.execute("ALTER TABLE hidden RENAME TO events")
        await archive.flush()
        assert await read(StoreWriter(Store(tmp_path, create=True)), ROOT) == list(range(300))

    asyncio.run(play())


def test_events_of_the_first_format_are_streamed(tmp_path):
    with sqlite3.connect(tmp_path / "rankwatch.db") as database:
        for statement in schema.MIGRATIONS[0]:
            database.execute(statement)
        database.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
        database.execute("PRAGMA user_version = 1")
        for number in range(3):
            old = {"kind": "death", "time": "", "job": "a", "user": "", "summary": str(number)}
            packed = zlib.compress(msgpack.packb(old))
            database.execute("INSERT INTO events (uid, event) VALUES (0, ?)", [packed])

    async def play():
        store = Store(tmp_path, create=False)
        archive = StoreWriter(store)
        add(archive, [3])
        assert await read(archive, ROOT, store.events(None, 9)[0].cursor) == [1, 2, 3]

    asyncio.run(play())


def test_subscribers_get_each_event_once_although_the_daemon_crashed(tmp_path):
    report, heard = explain(tmp_path, sample("lightning")), []

    async def play():
        for _ in range(2):
            archive = StoreWriter(Store(tmp_path, create=True))
            announcer = Announcer(archive, to_journal=False)
            announcer.subscribe(lambda uid, event: 1 / 0)
            announcer.subscribe(lambda uid, event: heard.append((uid, event)))
            announcer.verdict(job_of(ALICE), report)
            await archive.flush()
        announcer.warning(job_of(BOB), MemoryWarning("", "", None, 1, None, 1.0))

    asyncio.run(play())
    assert [(uid, each.kind) for uid, each in heard] == [(ALICE, "death"), (BOB, "memory_warning")]
    assert all(each.cursor and each.host for _, each in heard)
