"""One blocking connection to a daemon."""

from __future__ import annotations

import socket

from rankwatch.client import protocol
from rankwatch.model.errors import BadRequest, Unreachable
from rankwatch.model.record import Malformed, Record, from_plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")


class NoDaemon(Unreachable):
    """Nothing listens on the socket."""


class Connection:
    def __init__(self, channel: socket.socket, timeout: float) -> None:
        self._channel = channel
        channel.settimeout(timeout)

    @classmethod
    def open(cls, path: str, timeout: float) -> Connection:
        connection = cls(socket.socket(socket.AF_UNIX), timeout)
        try:
            connection._channel.connect(path)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise NoDaemon(f"no daemon is listening on {path}") from None
            raise Unreachable(f"cannot connect to {path}: {error.strerror or error}") from None
        return connection

    def ask(self, request: Record, result_type: type[T]) -> T:
        self.send(request)
        return self.receive(result_type)

    def send(self, request: Record) -> None:
        try:
            self._channel.sendall(protocol.encode_request(request), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise Unreachable(f"lost the daemon: {error.strerror or error}") from None

    def receive(self, result_type: type[T]) -> T:
        try:
            size = protocol.body_size(self._read(protocol.HEADER_SIZE), protocol.MAX_REPLY)
        except BadRequest:
            raise Unreachable("what answers on the socket is not a rankwatch daemon") from None
        try:
            return from_plain(result_type, protocol.decode_reply(self._read(size)))
        except Malformed as error:
            raise Unreachable(f"the daemon's reply cannot be read: {error}") from None

    def set_timeout(self, timeout: float) -> None:
        self._channel.settimeout(timeout)

    def close(self) -> None:
        self._channel.close()

    def _read(self, size: int) -> bytes:
        received = bytearray()
        try:
            while len(received) < size:
                if not (chunk := self._channel.recv(min(size - len(received), 1 << 20))):
                    raise Unreachable("the daemon closed the connection")
                received += chunk
        except TimeoutError:
            seconds = self._channel.gettimeout()
            raise Unreachable(f"the daemon did not answer within {seconds:g} s") from None
        except OSError as error:
            raise Unreachable(f"lost the daemon: {error.strerror}") from None
        return bytes(received)
