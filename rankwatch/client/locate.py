"""Finds what answers: the node's daemon, or the engine of a `rankwatch run` around the caller."""

from __future__ import annotations

import os
import socket
import sys

from rankwatch.client.protocol import socket_path
from rankwatch.model.errors import NoDaemon, Unreachable
from rankwatch.model.messages import msg

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_MAX_ANCESTORS = 64


class Finder:
    """Connects to the daemon or an engine. With a path, only to the daemon there."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = os.fspath(path) if path else socket_path()
        self._may_use_engine = not path
        self._engine: str | None = None  # remembered, since an orphan has lost its ancestors

    def connect(self) -> socket.socket:
        """Returns a connected socket. Never waits."""
        try:
            return connect(self.path)
        except NoDaemon:
            for address in self._engine_addresses() if self._may_use_engine else ():
                if channel := _connect_to_engine(address):
                    self._engine = address
                    return channel
            raise

    def _engine_addresses(self) -> Iterator[str]:
        if self._engine:
            yield self._engine
        pid = os.getppid()
        for _ in range(_MAX_ANCESTORS):
            try:
                with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                    fields = file.read().rpartition(b") ")[2].split()
                yield engine_address(pid, int(fields[19]))
            except (OSError, IndexError):
                return
            pid = int(fields[1])


def connect(path: str) -> socket.socket:
    channel = socket.socket(socket.AF_UNIX)
    channel.setblocking(False)
    try:
        channel.connect(path)
    except OSError as error:
        channel.close()
        if isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError):
            raise NoDaemon(msg("no daemon is listening on {path}", path=path)) from None
        raise Unreachable(
            msg("cannot connect to {path}: {reason}", path=path, reason=error.strerror or error)
        ) from None
    return channel


def engine_address(run_pid: int, run_start: int) -> str:
    """Returns an engine's address. It is abstract, so it needs no folder and leaves no file."""
    return f"\0rankwatch/run/{os.stat('/proc/self/ns/pid').st_ino}/{run_pid}/{run_start}"


def peer_of(channel: socket.socket) -> tuple[int, int]:
    """Its pid and uid."""
    credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid = credentials[:4], credentials[4:8]
    return int.from_bytes(pid, sys.byteorder), int.from_bytes(uid, sys.byteorder)


def _connect_to_engine(address: str) -> socket.socket | None:
    try:
        channel = connect(address)
    except Unreachable:
        return None
    # Anyone can take an abstract name.
    if peer_of(channel)[1] in (0, os.geteuid()):
        return channel
    channel.close()
    return None
