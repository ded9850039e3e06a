"""The framing of the socket protocol: a 4-byte big-endian length, then one msgpack map."""

import os

import msgpack

from rankwatch.model.errors import BadRequest, NotFound, RankwatchError, Unreachable
from rankwatch.model.messages import msg
from rankwatch.model.record import Malformed, Record, to_plain
from rankwatch.model.requests import OPERATIONS

VERSION = 1
HEADER_SIZE = 4
MAX_REQUEST = 64 << 10
MAX_REPLY = 256 << 20
DEFAULT_SOCKET = "/run/rankwatch/rankwatch.sock"
# A value in the errors about it, since `run` puts its own engine there.
DAEMON = msg("the daemon")
_ERRORS = {error.code: error for error in (BadRequest, NotFound, Unreachable)}


class _Problem(Record):
    code: str = ""
    message: str | None = None


def socket_path() -> str:
    return os.environ.get("RANKWATCH_SOCKET") or DEFAULT_SOCKET


def body_size(header: bytes, limit: int) -> int:
    size = int.from_bytes(header, "big")
    if size > limit:
        raise BadRequest(f"a message of {size} bytes is over the limit of {limit}")
    return size


def encode_request(request: Record, messages: bool = False) -> bytes:
    """With `messages`, the reply is to keep its sentences translatable."""
    operation = next(name for name, kind in OPERATIONS.items() if kind is type(request))
    try:
        wishes = {"messages": True} if messages else {}
        message = _frame({"version": VERSION, "op": operation, **request.to_dict(), **wishes})
    except (OverflowError, UnicodeError) as error:
        raise BadRequest(f"cannot send that request: {error}") from None
    except TypeError:
        raise BadRequest(f"{operation} takes plain numbers and text: {request!r:.200}") from None
    body_size(message[:HEADER_SIZE], MAX_REQUEST)
    return message


def decode_request(body: bytes) -> Record:
    return request_in(unpack(body))


def request_in(message: dict[str, object]) -> Record:
    version, operation = message.get("version"), message.get("op")
    if version != VERSION:
        raise BadRequest(
            msg(
                "this daemon speaks protocol version {version}, not {other}",
                version=VERSION,
                other=f"{version!r:.40}",
            )
        )
    if not isinstance(operation, str) or operation not in OPERATIONS:
        raise BadRequest(f"unknown op {operation!r:.40}; known are {', '.join(OPERATIONS)}")
    try:
        return OPERATIONS[operation].from_dict(message)
    except Malformed as error:
        raise BadRequest(f"bad {operation} request: {error}") from None


def encode_result(result: object, messages: bool = False) -> bytes:
    return _frame({"result": to_plain(result, messages)})


def encode_error(error: RankwatchError, messages: bool = False) -> bytes:
    return _frame({"error": _Problem(error.code, str(error)).to_dict(messages)})


def decode_reply(body: bytes) -> object:
    """The result; raises the error that the daemon sent instead."""
    try:
        message = unpack(body)
    except BadRequest as error:
        raise unreadable(error) from None
    if isinstance(message.get("error"), dict):
        problem = _Problem.from_dict(message["error"])
        raise _ERRORS.get(problem.code, RankwatchError)(problem.message)
    return message.get("result")


def unreadable(error: Exception) -> Unreachable:
    return Unreachable(
        msg("the reply of {daemon} cannot be read: {reason}", daemon=DAEMON, reason=error)
    )


def _frame(message: dict[str, object]) -> bytes:
    body: bytes = msgpack.packb(message)
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def unpack(body: bytes) -> dict[str, object]:
    try:
        message = msgpack.unpackb(body)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise BadRequest("the message is not valid msgpack") from None
    if not isinstance(message, dict):
        raise BadRequest("the message is not a msgpack map")
    return message
