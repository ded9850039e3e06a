"""The engine of a `rankwatch run` that found no daemon.

It is a process of its own, so that its crash cannot touch the job, and it talks to `run` over the
socket protocol as a daemon would. Clients inside the job reach it on a socket of its own.
"""

import asyncio
import os
import signal
import socket
from typing import NoReturn

from rankwatch.client import protocol
from rankwatch.client.locate import engine_address, peer_of
from rankwatch.daemon.api.server import Server
from rankwatch.daemon.engine import Engine
from rankwatch.daemon.runtime import run_and_exit
from rankwatch.daemon.store_writer import JOB_WAIT, LOCK_WAIT, StoreWriter
from rankwatch.model.errors import BadRequest, Unreachable
from rankwatch.model.lookup import Caller
from rankwatch.model.messages import msg
from rankwatch.model.settings import Settings
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.config import read_settings
from rankwatch.sources.python.memory_access import open_through

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# `run` does not wait for it. Copying a large damaged store takes that long.
_CLOSE_DEADLINE = 120.0


def main(
    descriptor: int, state_folder: str, tier: str | None, memory_channel: int | None = None
) -> NoReturn:
    """`descriptor` leads to `run`, as does `memory_channel`, over which that opens memory."""
    if memory_channel is not None:
        open_through(socket.socket(fileno=memory_channel))
    # A scheduler signals every process of a job; that is the moment to be watching.
    for number in (*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    run_and_exit(lambda: _serve(socket.socket(fileno=descriptor), state_folder, tier))


async def _serve(channel: socket.socket, state_folder: str, tier: str | None) -> None:
    warnings: list[str] = []
    limits: Settings | None
    try:
        settings = limits = read_settings()
    except BadRequest as error:
        settings, limits = Settings(), None  # the file may allow more than the defaults
        warnings.append(msg("{problem}; using the default settings", problem=error))
    writer = StoreWriter.for_folder(state_folder, limits)
    await writer.open(JOB_WAIT + LOCK_WAIT, JOB_WAIT)
    try:
        engine = Engine(writer, settings, whole_node=False, top=None, tier=tier, is_embedded=True)
    except TierUnavailable as error:
        channel.recv(protocol.MAX_REQUEST)
        channel.sendall(
            protocol.encode_error(
                Unreachable(
                    msg("the {tier} tier is unavailable: {reason}", tier=tier, reason=error)
                )
            )
        )
        return
    # Held in a name, since uvloop closes a server that is collected.
    clients = await _serve_clients(engine, peer_of(channel)[0])
    await Server(engine, warnings).serve(*await asyncio.open_unix_connection(sock=channel))

    # Ranks can outlive `run`, and are watched to their end.
    jobs = engine.tracker.jobs
    lingering = engine.background.spawn(
        engine.until(lambda: all(job.ended or job.discovered for job in jobs.values()))
    )
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, lingering.cancel)
    await asyncio.wait([lingering])
    if clients:
        clients.close()
    await engine.stop()
    await writer.close(_CLOSE_DEADLINE)
    os.close(1)  # for which `run` waits


async def _serve_clients(engine: Engine, run_pid: int) -> asyncio.Server | None:
    """Listen for clients inside the job. None if that fails; the job is watched all the same."""
    run = proc.stat(run_pid)
    if not run:
        return None

    def admits(caller: Caller) -> bool:
        # An abstract socket has no permissions. The job itself may have changed its user.
        return caller.uid in (0, os.geteuid()) or proc.descends_from(proc.stat(caller.pid), run.key)

    try:
        listening = socket.socket(socket.AF_UNIX)
        listening.bind(engine_address(*run.key))
        server = Server(engine, admits=admits)
        return await asyncio.start_unix_server(server.serve, sock=listening, backlog=1024)
    except OSError:
        return None
