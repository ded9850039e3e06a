"""Answers `follow`: the next page of a caller's events."""

import asyncio
import contextlib
import time

from rankwatch.daemon.api.callers import Turn
from rankwatch.daemon.engine import Engine
from rankwatch.daemon.feed import has_pid
from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.model.errors import BadRequest
from rankwatch.model.feed import FeedEntry, Position
from rankwatch.model.listings import EventPage, EventRow
from rankwatch.model.lookup import MAX_PID, Caller
from rankwatch.model.messages import msg
from rankwatch.model.requests import FollowEvents
from rankwatch.model.text import timestamp

PAGE = 100
STORE_DEADLINE = 5.0
_GAP = msg("Some events were dropped here: too many arrived while the store could not be written.")


async def next_events(
    engine: Engine, caller: Caller, request: FollowEvents, turn: Turn = contextlib.nullcontext
) -> EventPage:
    """Check the request, and return the next page of the caller's events."""
    if request.pid is not None and not 0 < request.pid <= MAX_PID:
        raise BadRequest(f"{request.pid} cannot be a pid")
    if request.job is not None and not (request.job.isascii() and request.job.isalnum()):
        raise BadRequest(f"{request.job!r:.60} cannot be the id of a job")
    if request.after is None and request.since is None:
        await engine.settle()
        engine.announce_verdicts(only_ended=True)
    return await read_feed(engine.writer, caller, request, turn)


async def read_feed(
    writer: StoreWriter, caller: Caller, request: FollowEvents, turn: Turn = contextlib.nullcontext
) -> EventPage:
    """Return the events after the cursor, and wait for one as long as the request allows."""
    feed = writer.feed
    if request.after is None:
        position = feed.position_at(request.since)
    else:
        position = feed.within_reach(Position.of_cursor(request.after))
    deadline = time.monotonic() + request.wait
    while True:
        if position < feed.floor:
            async with turn():
                events, position = await _from_store(writer, caller, request, position)
        elif entries := _from_memory(writer, caller, position):
            events, position = _wanted(entries, caller, request), entries[-1].position
        elif (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(feed.grown.wait(), left)
            continue
        else:
            return EventPage([], position.cursor)
        if events:
            return EventPage(events, position.cursor)


def _from_memory(writer: StoreWriter, caller: Caller, position: Position) -> list[FeedEntry]:
    later = (entry for entry in writer.feed.entries if entry.position > position)
    return [entry for entry in later if caller.may_see(entry.uid)][:PAGE]


async def _from_store(
    writer: StoreWriter, caller: Caller, request: FollowEvents, position: Position
) -> tuple[list[EventRow], Position]:
    """Read a page from the store. If that raises, the caller's cursor stays good for later."""
    floor, uid = writer.feed.floor, caller.only
    dropped = [last for owner, last in writer.feed.dropped.items() if caller.may_see(owner)]
    stored = await writer.ask_store(
        lambda store: store.feed_after(position, uid, PAGE) if store else [], STORE_DEADLINE
    )
    entries = [entry for entry in stored if entry.position <= floor]
    events = _wanted(entries, caller, request)
    reached = entries[-1].position if len(entries) == PAGE else floor
    if any(position < last <= reached for last in dropped):
        events.append(
            EventRow("gap", timestamp(time.time_ns()), "", "", _GAP, cursor=reached.cursor)
        )
    return events, reached


def _wanted(entries: list[FeedEntry], caller: Caller, request: FollowEvents) -> list[EventRow]:
    return [
        entry.event
        for entry in entries
        if entry.event.job.startswith(request.job or "")
        and (request.pid is None or has_pid(entry, request.pid, caller.pid_namespace))
    ]
