"""The client for asyncio. Only those who use it pay for that import."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rankwatch.client import calls, connection, protocol
from rankwatch.client.locate import Finder
from rankwatch.model.bundle import Bundle
from rankwatch.model.checkup import DaemonStatus
from rankwatch.model.errors import RankwatchError, Unreachable
from rankwatch.model.listings import EventRow, JobRow, JobStacks, RankRow
from rankwatch.model.record import Record
from rankwatch.model.report import Report
from rankwatch.model.requests import (
    AskStatus,
    ListEvents,
    ListJobs,
    ListRanks,
    MakeBundle,
    Registered,
    RegisterRank,
    TakeStacks,
)

T = TypeVar("T")


class AsyncClient:
    """Client's methods, to be awaited. Any of them can be cancelled."""

    def __init__(self, socket: str | os.PathLike[str] | None = None, timeout: float = 10.0) -> None:
        self._finder = Finder(socket)
        self.socket = self._finder.path
        self.timeout = timeout

    async def why(
        self, pid: int | None = None, *, job: str | None = None, wait: float = 0
    ) -> Report:
        return await self._execute(calls.why(pid, job, wait))

    async def jobs(self, limit: int = 20) -> list[JobRow]:
        return await self._ask(ListJobs(limit), list[JobRow])

    async def ranks(self) -> list[RankRow]:
        return await self._ask(ListRanks(), list[RankRow])

    def events(
        self,
        after: str | None = None,
        *,
        job: str | None = None,
        pid: int | None = None,
        timeout: float | None = None,
    ) -> AsyncEventStream:
        """Returns a stream for `async for`. It begins at this call, but asks the daemon later."""
        reader = calls.Reader(after, job, pid, timeout)
        reader.begin_later()
        return AsyncEventStream(reader, self._execute)

    async def recent_events(self, limit: int = 20) -> list[EventRow]:
        return await self._ask(ListEvents(limit), list[EventRow])

    async def stacks(self, pid: int | None = None, *, job: str | None = None) -> list[JobStacks]:
        return await self._ask(TakeStacks(pid, job), list[JobStacks])

    async def bundle(self, pid: int | None = None, *, job: str | None = None) -> Bundle:
        return await self._ask(MakeBundle(pid, job), Bundle)

    async def status(self) -> DaemonStatus:
        """The daemon's release, tier and health."""
        return await self._ask(AskStatus(), DaemonStatus)

    async def register(
        self,
        pid: int,
        rank: int,
        world_size: int,
        *,
        local_rank: int | None = None,
        name: str | None = None,
        attempt: int | None = None,
    ) -> str:
        request = RegisterRank(pid, rank, world_size, local_rank, name, attempt)
        return (await self._ask(request, Registered)).job

    async def _ask(self, request: Record, result_type: type[T], wait: float = 0) -> T:
        try:
            with self._finder.connect() as channel:
                connection.send(channel, request)  # it fits into the buffer of a new socket
                try:
                    body = await asyncio.wait_for(_read_reply(channel), self.timeout + wait)
                except asyncio.TimeoutError:
                    raise connection.too_slow(self.timeout + wait) from None
            return connection.result_of(body, result_type)
        except RankwatchError as error:
            connection.make_plain(error)
            raise

    async def _execute(self, plan: calls.Plan[T]) -> T:
        try:
            step = next(plan)
            while True:
                if not isinstance(step, tuple):
                    await asyncio.sleep(step)
                    step = next(plan)
                    continue
                try:
                    outcome: object = await self._ask(*step, step[0].wait)
                except Unreachable as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(outcome)
        except StopIteration as done:
            result: T = done.value
            return result


class AsyncEventStream:
    """An EventStream for one task at a time. A read that is cancelled loses nothing."""

    def __init__(
        self,
        reader: calls.Reader,
        execute: Callable[[calls.Plan[EventRow | None]], Awaitable[EventRow | None]],
    ) -> None:
        self._reader = reader
        self._execute = execute

    @property
    def cursor(self) -> str | None:
        """Where another stream would go on from; None until it has first been read."""
        return self._reader.cursor

    def __aiter__(self) -> AsyncEventStream:
        return self

    async def __anext__(self) -> EventRow:
        if event := await self._execute(self._reader.next()):
            return event
        raise StopAsyncIteration


async def _read_reply(channel: socket.socket) -> bytes:
    return await _read(channel, connection.reply_size(await _read(channel, protocol.HEADER_SIZE)))


async def _read(channel: socket.socket, size: int) -> bytes:
    loop, received = asyncio.get_running_loop(), bytearray()
    while missing := size - len(received):
        try:
            chunk = await loop.sock_recv(channel, min(missing, connection.LARGEST_READ))
        except OSError as error:
            raise connection.lost(error) from None
        if not chunk:
            raise connection.lost(None)
        received += chunk
    return bytes(received)
