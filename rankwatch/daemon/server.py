"""Serves the socket protocol to callers whom the kernel identifies."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable

from rankwatch.client import protocol
from rankwatch.client.finding import peer_of
from rankwatch.daemon.bundling import bundle_for
from rankwatch.daemon.callers import while_connected
from rankwatch.daemon.commands import WatchedCommand
from rankwatch.daemon.engine import Engine
from rankwatch.daemon.following import next_events
from rankwatch.daemon.live_stacks import jobs_asked_for, stacks_of
from rankwatch.daemon.queries import Queries, Query, Snapshot
from rankwatch.daemon.registering import register
from rankwatch.daemon.settling import await_verdict
from rankwatch.daemon.snapshot import snapshot
from rankwatch.model.errors import BadRequest, NotFound, RankwatchError, Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.lookup import Caller
from rankwatch.model.record import Record
from rankwatch.model.report import Report
from rankwatch.model.requests import (
    MAX_WAIT,
    AskStatus,
    FinishCommand,
    FollowEvents,
    ListEvents,
    MakeBundle,
    OutputCopied,
    RegisterRank,
    SignalReceived,
    TakeStacks,
    WatchCommand,
    Why,
)
from rankwatch.sources import proc

log = logging.getLogger(__name__)

MAX_CONNECTIONS_OF_A_USER = 256
CLIENT_DEADLINE = 10.0
STORE_DEADLINE = 5.0
# When memory already has the answer, the store could only add to it; a write waits for the disk.
SHORT_STORE_DEADLINE = 0.25
BUSY_STORE_DEADLINE = 0.01


class Server:
    """With `admits` it is a side door: only for those callers, and not for `run`."""

    def __init__(
        self,
        engine: Engine,
        warnings: list[str] | None = None,
        admits: Callable[[Caller], bool] | None = None,
    ) -> None:
        self.engine = engine
        self.warnings = warnings or []
        self.admits = admits
        # A user's costly requests take turns.
        self.stack_turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.scan_turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._connections: Counter[int] = Counter()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pid, uid = peer_of(writer.get_extra_info("socket"))
        caller = Caller(uid, pid, proc.pid_namespace(pid))
        if self.admits and not self.admits(caller):
            writer.close()
            return
        conversation = _Conversation(self, caller, writer)
        self._connections[uid] += 1
        try:
            if self._connections[uid] > MAX_CONNECTIONS_OF_A_USER:
                raise Unreachable(f"you have over {MAX_CONNECTIONS_OF_A_USER} connections open")
            while True:
                body = await _read_message(reader, patient=bool(conversation.command))
                writer.write(await conversation.reply_to(body))
                await asyncio.wait_for(writer.drain(), CLIENT_DEADLINE)
        except RankwatchError as error:  # after this, the next message's start is not known
            writer.write(protocol.encode_error(error))
        except asyncio.TimeoutError:
            writer.transport.abort()
        except (asyncio.IncompleteReadError, OSError, RuntimeError):  # the caller has gone
            pass
        finally:
            self._connections -= Counter([uid])
            writer.close()
            conversation.close()


async def _read_message(reader: asyncio.StreamReader, patient: bool) -> bytes:
    """Only `run` may stay silent for long."""
    header = await asyncio.wait_for(
        reader.readexactly(protocol.HEADER_SIZE), None if patient else CLIENT_DEADLINE
    )
    size = protocol.body_size(header, protocol.MAX_REQUEST)
    return await asyncio.wait_for(reader.readexactly(size), CLIENT_DEADLINE)


class _Conversation:
    def __init__(self, server: Server, caller: Caller, writer: asyncio.StreamWriter) -> None:
        self.command: WatchedCommand | None = None
        self._server = server
        self._engine = server.engine
        self._caller = caller
        self._writer = writer

    async def reply_to(self, body: bytes) -> bytes:
        try:
            request = protocol.decode_request(body)
            if isinstance(request, SignalReceived | OutputCopied):
                if self.command:
                    await self.command.take_note(request)
                return b""
            return protocol.encode_result(await self._answer(request))
        except RankwatchError as error:
            return protocol.encode_error(error)
        except ConnectionError:  # the caller has gone
            raise
        except Exception:
            log.exception("cannot answer uid %d", self._caller.uid)
            return protocol.encode_error(RankwatchError("the daemon failed; its log says how"))

    def close(self) -> None:
        if self.command:
            self.command.close()

    async def _answer(self, request: Record) -> object:
        engine, caller = self._engine, self._caller
        if isinstance(request, Why | FollowEvents) and not 0 <= request.wait <= MAX_WAIT:
            raise BadRequest(f"wait must be from 0 to {MAX_WAIT:g} seconds, not {request.wait:g}")
        if isinstance(request, Why) and request.wait:
            await while_connected(self._writer, await_verdict(engine, caller, request))
        if isinstance(request, Query):
            return await self._query(request)
        if isinstance(request, FollowEvents):
            return await while_connected(self._writer, next_events(engine, caller, request))
        if isinstance(request, RegisterRank):
            async with self._server.scan_turns[caller.uid]:
                return await register(engine, caller, request)
        if isinstance(request, MakeBundle):
            async with self._server.scan_turns[caller.uid]:
                answer = await self._query(Why(request.pid, request.job))
                assert isinstance(answer, Report)
                return await bundle_for(engine, answer)
        if isinstance(request, AskStatus):
            return engine.status()
        if isinstance(request, TakeStacks):
            return await self._take_stacks(request)
        if isinstance(request, WatchCommand) and self._server.admits:
            raise BadRequest("the engine of a `rankwatch run` watches no further command")
        if isinstance(request, WatchCommand) and not self.command:
            self.command = await WatchedCommand.begin(self._engine, self._caller, request)
            return await self.command.watching(self._server.warnings)
        if isinstance(request, FinishCommand) and self.command:
            return await self.command.finish()
        raise BadRequest("a connection takes one watch, and finish only after it")

    async def _take_stacks(self, request: TakeStacks) -> object:
        """A user's requests take turns, since each runs a program for every rank."""
        engine = self._engine
        async with self._server.stack_turns[self._caller.uid]:
            await engine.settle()
            jobs = jobs_asked_for(request, self._caller, engine.tracker.jobs.values())
            return [await stacks_of(engine.background, job) for job in jobs]

    async def _query(self, query: Query) -> object:
        engine, caller = self._engine, self._caller
        await engine.settle()
        if isinstance(query, ListEvents):
            engine.announce_verdicts(only_ended=True)
        for job in list(engine.tracker.jobs.values()):
            if caller.may_see(job.uid) and _concerns(query, job) and not job.ended:
                if isinstance(query, Why):
                    engine.inspecting.glance_at(job)
                if not job.tentative:
                    engine.vigil.listen_to(job)
        recent = [
            snapshot(job)
            for job in engine.archive.with_unsaved(engine.tracker.jobs.values())
            if caller.may_see(job.uid) and _concerns(query, job)
        ]
        deadline = STORE_DEADLINE
        if isinstance(query, Why) and _memory_has_the_answer(query, caller, recent):
            deadline = BUSY_STORE_DEADLINE if engine.archive.is_writing else SHORT_STORE_DEADLINE
        try:
            return await engine.archive.consult(
                lambda store: Queries(caller, recent, store).answer(query), deadline
            )
        except Unreachable as error:
            if not recent:
                raise
            try:
                return Queries(caller, recent, None).answer(query)
            except NotFound:
                raise error from None


def _memory_has_the_answer(query: Why, caller: Caller, recent: list[Snapshot]) -> bool:
    """What is in memory is newer than anything that is only in the store."""
    if query.pid is not None:
        entries = (entry for job in recent for entry in job.processes)
        return any(entry.is_seen_as(query.pid, caller.pid_namespace) for entry in entries)
    if query.job is not None:
        return any(job.report.job.id == query.job for job in recent)
    return False


def _concerns(query: Query, job: JobEvidence) -> bool:
    if isinstance(query, Why) and query.pid is not None:
        return any(query.pid in (key.pid, each.process.ns_pid) for key, each in job.members.items())
    if isinstance(query, Why) and query.job is not None:
        return job.id.startswith(query.job)
    return job.is_listed and not isinstance(query, ListEvents)
