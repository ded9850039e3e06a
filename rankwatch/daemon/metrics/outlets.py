"""Where the metrics go: a file for node_exporter, or HTTP on the loopback interface."""

import asyncio
import contextlib
import errno
import logging
import os
import socket

from rankwatch.daemon.metrics.collector import Collector
from rankwatch.daemon.threads import Background
from rankwatch.system import manager

log = logging.getLogger(__name__)

WRITE_INTERVAL = 30.0
MAX_CONNECTIONS = 16
REQUEST_DEADLINE = 5.0
_MAX_REQUEST = 8192
# Any user can cause events and send requests; neither may keep the daemon rendering.
_PAUSE_BETWEEN_WRITES = 1.0
_PAUSE_BETWEEN_REPLIES = 0.05
_SANDBOX_ERRORS = (errno.EROFS, errno.EAFNOSUPPORT)


async def write_forever(path: str, collector: Collector, background: Background) -> None:
    problem = None
    while True:
        collector.changed.clear()
        try:
            # With no deadline, so that a mount that hangs takes one thread and no more.
            await background.start(_replace, path, collector.text())
            problem = None
        except OSError as error:
            if _describe(error) != problem:
                problem = _describe(error)
                log.warning("cannot write the metrics to %s: %s", path, problem)
        await asyncio.sleep(_PAUSE_BETWEEN_WRITES)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(collector.changed.wait(), WRITE_INTERVAL)


def _replace(path: str, text: bytes) -> None:
    """Replace the file. Its directory is usually another user's, so no name is followed there."""
    draft = f"{path}.new"
    with contextlib.suppress(FileNotFoundError):
        os.unlink(draft)
    with open(draft, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text)
    os.replace(draft, path)


def serve_on_port(port: int, collector: Collector, background: Background) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        log.warning("cannot serve the metrics on port %d: %s", port, _describe(error))
        return
    background.spawn(_Endpoint(collector).serve_forever(listener))


class _Endpoint:
    """Serves /metrics on the event loop, with a bound on its connections."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._connections: dict[asyncio.StreamWriter, None] = {}
        self._turn = asyncio.Lock()

    async def serve_forever(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._serve, sock=listener, limit=_MAX_REQUEST)
        await server.serve_forever()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            # The oldest, so that idle connections cannot lock a scraper out.
            oldest = next(iter(self._connections))
            del self._connections[oldest]
            oldest.transport.abort()
        self._connections[writer] = None
        try:
            await asyncio.wait_for(self._answer(reader, writer), REQUEST_DEADLINE)
        except (asyncio.TimeoutError, asyncio.LimitOverrunError, EOFError, OSError, RuntimeError):
            writer.transport.abort()
        finally:
            self._connections.pop(writer, None)
            writer.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
        status, body = "404 Not Found", b"GET /metrics\n"
        if method == b"GET" and rest.startswith((b"/metrics ", b"/metrics?")):
            async with self._turn:
                await asyncio.sleep(_PAUSE_BETWEEN_REPLIES)
                if writer.is_closing():
                    return
                status, body = "200 OK", self._collector.text()
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        writer.write(head.encode() + body)
        await writer.drain()


def _describe(error: OSError) -> str:
    reason = os.strerror(error.errno) if error.errno else str(error)
    if error.errno in _SANDBOX_ERRORS and manager.is_supervised():
        return f"{reason}; run `rankwatch install` again, so that the unit allows it"
    return reason
