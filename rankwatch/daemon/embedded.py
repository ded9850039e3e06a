"""The engine of a `rankwatch run` that found no daemon.

It is a process of its own, so that its crash cannot touch the job, and it talks to `run` over the
socket protocol as a daemon would.
"""

import asyncio
import signal
import socket
from typing import NoReturn

from rankwatch.client import protocol
from rankwatch.daemon.archive import Archive
from rankwatch.daemon.engine import Engine
from rankwatch.daemon.runtime import run_and_exit
from rankwatch.daemon.server import Server
from rankwatch.model.errors import BadRequest, Unreachable
from rankwatch.model.settings import Settings
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.config import read_settings
from rankwatch.store import Store

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(descriptor: int, state_folder: str, tier: str | None) -> NoReturn:
    # A scheduler signals every process of a job; that is the moment to be watching.
    for number in (*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    run_and_exit(lambda: _serve(socket.socket(fileno=descriptor), state_folder, tier))


async def _serve(channel: socket.socket, state_folder: str, tier: str | None) -> None:
    warnings = []
    try:
        settings = read_settings()
    except BadRequest as error:
        settings = Settings()
        warnings.append(f"{error}; using the default settings")
    try:
        store = Store(state_folder, create=True)
    except Unreachable as error:
        store = None
        warnings.append(f"{error}; this job's report will not be kept (see RANKWATCH_STATE_DIR)")
    try:
        engine = Engine(Archive(store), settings, whole_node=False, top=None, tier=tier)
    except TierUnavailable as error:
        channel.recv(protocol.MAX_REQUEST)
        channel.sendall(protocol.encode_error(Unreachable(f"eBPF is unavailable: {error}")))
        return
    await Server(engine, warnings).serve(*await asyncio.open_unix_connection(sock=channel))

    # Ranks can outlive `run`, and are watched to their end.
    jobs = engine.tracker.jobs
    lingering = engine.background.spawn(
        engine.until(lambda: all(job.ended or job.discovered for job in jobs.values()))
    )
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, lingering.cancel)
    await asyncio.wait([lingering])
    await engine.stop()
