"""One blocking connection to a daemon, and the parts of it that asyncio's shares."""

from __future__ import annotations

import socket

from rankwatch.client import protocol
from rankwatch.client.locate import connect
from rankwatch.model.errors import BadRequest, LostDaemon, RankwatchError, Unreachable
from rankwatch.model.errors import NoDaemon as NoDaemon
from rankwatch.model.messages import msg
from rankwatch.model.record import Malformed, Record, from_plain, to_plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

LARGEST_READ = 1 << 20


class Connection:
    def __init__(self, channel: socket.socket, timeout: float, messages: bool = True) -> None:
        self._channel = channel
        self._messages = messages
        channel.settimeout(timeout)

    @classmethod
    def open(cls, path: str, timeout: float) -> Connection:
        return cls(connect(path), timeout)

    def ask(self, request: Record, result_type: type[T]) -> T:
        self.send(request)
        return self.receive(result_type)

    def send(self, request: Record) -> None:
        send(self._channel, request, self._messages)

    def receive(self, result_type: type[T]) -> T:
        return result_of(self._read(reply_size(self._read(protocol.HEADER_SIZE))), result_type)

    def set_timeout(self, timeout: float) -> None:
        self._channel.settimeout(timeout)

    def close(self) -> None:
        self._channel.close()

    def _read(self, size: int) -> bytes:
        received = bytearray()
        try:
            while len(received) < size:
                if not (chunk := self._channel.recv(min(size - len(received), LARGEST_READ))):
                    raise lost(None)
                received += chunk
        except TimeoutError:
            raise too_slow(self._channel.gettimeout() or 0) from None
        except OSError as error:
            raise lost(error) from None
        return bytes(received)


def send(channel: socket.socket, request: Record, messages: bool = False) -> None:
    try:
        channel.sendall(protocol.encode_request(request, messages), socket.MSG_NOSIGNAL)
    except OSError as error:
        raise lost(error) from None


def reply_size(header: bytes) -> int:
    try:
        return protocol.body_size(header, protocol.MAX_REPLY)
    except BadRequest:
        raise Unreachable(msg("the program on the socket is not a rankwatch daemon")) from None


def result_of(body: bytes, result_type: type[T]) -> T:
    try:
        return from_plain(result_type, protocol.decode_reply(body))
    except Malformed as error:
        raise protocol.unreadable(error) from None


def make_plain(error: RankwatchError) -> None:
    """Leaves it only plain `str`, which a launcher can serialise in any way."""
    error.args = tuple(to_plain(each) for each in error.args)


def lost(error: OSError | None) -> LostDaemon:
    if not error:
        return LostDaemon(msg("{daemon} closed the connection", daemon=protocol.DAEMON))
    return LostDaemon(
        msg(
            "lost the connection to {daemon}: {reason}",
            daemon=protocol.DAEMON,
            reason=error.strerror or error,
        )
    )


def too_slow(seconds: float) -> Unreachable:
    return Unreachable(
        msg(
            "{daemon} did not answer within {seconds} s",
            daemon=protocol.DAEMON,
            seconds=f"{seconds:g}",
        )
    )
