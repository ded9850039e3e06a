"""Creates the daemon's socket, and serves the protocol to callers whom the kernel identifies."""

import asyncio
import contextlib
import fcntl
import logging
import os
import socket
import stat
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from rankwatch.client import protocol
from rankwatch.client.locate import peer_of
from rankwatch.daemon.api.callers import UserRequestLimits, identify, while_connected
from rankwatch.daemon.api.clusters import describe_pod, next_changes
from rankwatch.daemon.api.events import next_events
from rankwatch.daemon.api.register import register
from rankwatch.daemon.api.run import WatchedCommand
from rankwatch.daemon.api.why import answer, await_verdict, bundle_for
from rankwatch.daemon.collect.stacks import jobs_asked_for, stacks_of
from rankwatch.daemon.engine import Engine
from rankwatch.model.checkup import DaemonStatus
from rankwatch.model.errors import BadRequest, RankwatchError, Unreachable
from rankwatch.model.lookup import Caller
from rankwatch.model.messages import msg
from rankwatch.model.record import Record
from rankwatch.model.report import Report
from rankwatch.model.requests import (
    MAX_WAIT,
    AskStatus,
    DescribePod,
    FinishCommand,
    FollowEvents,
    FollowJobs,
    MakeBundle,
    OutputCopied,
    RegisterRank,
    SignalReceived,
    TakeStacks,
    WatchCommand,
    Why,
)
from rankwatch.query.reports import Query

log = logging.getLogger(__name__)

CLIENT_DEADLINE = 10.0


class Server:
    """Serves the protocol. With `admits` only to those callers, and not for `run`."""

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
        self.stack_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.scan_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.limits = UserRequestLimits()

    def status(self) -> DaemonStatus:
        return self.engine.status().replace(refused_requests=self.limits.refused)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the requests of one connection until it closes."""
        caller = identify(self.engine.node, *peer_of(writer.get_extra_info("socket")))
        uid = caller.owner
        if self.admits and not self.admits(caller):
            writer.close()
            return
        writer.transport.set_write_buffer_limits(0)  # so that drain() waits for all of a reply
        conversation = _Conversation(self, caller, writer)
        try:
            with self.limits.connection(uid):
                with self.engine.writer.answering():
                    body = await _read_message(reader, may_idle=False)
                while True:
                    await self._send(await conversation.reply_to(body), writer, uid)
                    body = await _read_message(reader, may_idle=bool(conversation.command))
        except RankwatchError as error:  # after this, the next message's start is not known
            writer.write(protocol.encode_error(error))
        except asyncio.TimeoutError:
            writer.transport.abort()
        except (asyncio.IncompleteReadError, OSError, RuntimeError):  # the caller has gone
            pass
        finally:
            if writer.transport.get_write_buffer_size():
                writer.transport.abort()  # closing would wait for it to be read
            writer.close()
            conversation.close()

    async def _send(self, reply: bytes, writer: asyncio.StreamWriter, uid: int) -> None:
        with self.limits.unread(uid, len(reply)):
            writer.write(reply)
            await asyncio.wait_for(writer.drain(), CLIENT_DEADLINE)
        # Requests that were sent ahead would otherwise be answered with no turn for anyone else.
        await asyncio.sleep(0)


async def _read_message(reader: asyncio.StreamReader, may_idle: bool) -> bytes:
    """Read one request. Only `run` may stay silent for long."""
    header = await asyncio.wait_for(
        reader.readexactly(protocol.HEADER_SIZE), None if may_idle else CLIENT_DEADLINE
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
        """Return the encoded result or error of one request, or nothing for a mere note."""
        messages = False
        try:
            fields = protocol.unpack(body)
            messages = fields.get("messages") is True
            request = protocol.request_in(fields)
            if isinstance(request, SignalReceived | OutputCopied):
                if self.command:
                    await self.command.take_note(request)
                return b""
            return await self._reply(request, messages)
        except RankwatchError as error:
            return protocol.encode_error(error, messages)
        except ConnectionError:  # the caller has gone
            raise
        except Exception:
            log.exception("cannot answer uid %d", self._caller.uid)
            return protocol.encode_error(
                RankwatchError(msg("the daemon had an internal error; see its log"))
            )

    def close(self) -> None:
        if self.command:
            self.command.close()

    async def _reply(self, request: Record, messages: bool) -> bytes:
        encode = partial(protocol.encode_result, messages=messages)
        engine, caller = self._engine, self._caller
        turn = partial(self._server.limits.turn, caller.owner)
        if (
            isinstance(request, Why | FollowEvents | FollowJobs)
            and not 0 <= request.wait <= MAX_WAIT
        ):
            raise BadRequest(f"wait must be from 0 to {MAX_WAIT:g} seconds, not {request.wait:g}")
        if isinstance(request, Why) and request.wait:
            await while_connected(self._writer, await_verdict(engine, caller, request, turn))
        if isinstance(request, Query):
            with engine.writer.answering():
                async with turn():
                    if self._writer.is_closing():
                        raise ConnectionResetError
                    return encode(await answer(engine, caller, request))
        if isinstance(request, FollowEvents):
            following = next_events(engine, caller, request, turn)
            return encode(await while_connected(self._writer, following))
        if isinstance(request, FollowJobs):
            changes = next_changes(engine, caller, request, turn)
            return encode(await while_connected(self._writer, changes))
        return encode(await self._carry_out(request))

    async def _carry_out(self, request: Record) -> object:
        engine, caller = self._engine, self._caller
        if isinstance(request, RegisterRank):
            async with self._server.scan_locks[caller.owner]:
                return await register(engine, caller, request)
        if isinstance(request, MakeBundle):
            async with self._server.limits.turn(caller.owner):
                report = await answer(engine, caller, Why(request.pid, request.job))
                assert isinstance(report, Report)
                return await bundle_for(engine, report)
        if isinstance(request, DescribePod):
            await describe_pod(engine, caller, request)
            return None
        if isinstance(request, AskStatus):
            return self._server.status()
        if isinstance(request, TakeStacks):
            return await self._take_stacks(request)
        if isinstance(request, WatchCommand) and self._server.admits:
            raise BadRequest("the engine of a `rankwatch run` watches no further command")
        if isinstance(request, WatchCommand) and not self.command:
            self.command = await WatchedCommand.begin(self._engine, self._caller, request)
            return await self.command.watching(self._server.warnings)
        if isinstance(request, FinishCommand) and self.command:
            return await self.command.finish(request.printed)
        raise BadRequest("a connection takes one watch, and finish only after it")

    async def _take_stacks(self, request: TakeStacks) -> object:
        """Sample stacks for one request of a user at a time: each runs a program for every rank."""
        engine = self._engine
        async with self._server.stack_locks[self._caller.owner]:
            await engine.settle()
            jobs = jobs_asked_for(request, self._caller, engine.tracker.jobs.values())
            return [await stacks_of(engine.background, job) for job in jobs]


class Listener:
    """Claims the path at once, and creates the socket only when the daemon can answer."""

    def __init__(self, path: str) -> None:
        self.path = path
        previous_mask = os.umask(0o022)
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(FileNotFoundError):
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise OSError(msg("a file that is not a socket is at that path"))
                os.unlink(path)
        except BlockingIOError:
            raise Unreachable(msg("another daemon is already using {path}", path=path)) from None
        except OSError as error:
            raise self._unusable(error) from None
        finally:
            os.umask(previous_mask)

    def bind(self) -> socket.socket:
        listening = socket.socket(socket.AF_UNIX)
        # Open to all users: each sees only their own jobs.
        previous_mask = os.umask(0o111)
        try:
            listening.bind(self.path)
            listening.listen(socket.SOMAXCONN)
        except OSError as error:
            raise self._unusable(error) from None
        finally:
            os.umask(previous_mask)
        return listening

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def _unusable(self, error: OSError) -> Unreachable:
        reason = error.strerror or error
        return Unreachable(
            msg(
                "cannot listen on {path}: {reason}; set RANKWATCH_SOCKET",
                path=self.path,
                reason=reason,
            )
        )
