"""The framing of the socket protocol: a 4-byte big-endian length, then one msgpack map."""

import os

import msgpack

from rankwatch.model.errors import BadRequest, NotFound, RankwatchError, Unreachable
from rankwatch.model.record import Malformed, Record, to_plain
from rankwatch.model.requests import OPERATIONS

VERSION = 1
HEADER_SIZE = 4
MAX_REQUEST = 64 << 10
MAX_REPLY = 256 << 20
DEFAULT_SOCKET = "/run/rankwatch/rankwatch.sock"
_ERRORS = {error.code: error for error in (BadRequest, NotFound, Unreachable)}


def socket_path() -> str:
    return os.environ.get("RANKWATCH_SOCKET") or DEFAULT_SOCKET


def body_size(header: bytes, limit: int) -> int:
    size = int.from_bytes(header, "big")
    if size > limit:
        raise BadRequest(f"a message of {size} bytes is over the limit of {limit}")
    return size


def encode_request(request: Record) -> bytes:
    operation = next(name for name, kind in OPERATIONS.items() if kind is type(request))
    try:
        message = _frame({"version": VERSION, "op": operation, **request.to_dict()})
    except (OverflowError, UnicodeError) as error:
        raise BadRequest(f"cannot send that request: {error}") from None
    except TypeError:
        raise BadRequest(f"{operation} takes plain numbers and text: {request!r:.200}") from None
    body_size(message[:HEADER_SIZE], MAX_REQUEST)
    return message


def decode_request(body: bytes) -> Record:
    message = _unpack(body)
    version, operation = message.get("version"), message.get("op")
    if version != VERSION:
        raise BadRequest(f"this daemon speaks protocol version {VERSION}, not {version!r:.40}")
    if not isinstance(operation, str) or operation not in OPERATIONS:
        raise BadRequest(f"unknown op {operation!r:.40}; known are {', '.join(OPERATIONS)}")
    try:
        return OPERATIONS[operation].from_dict(message)
    except Malformed as error:
        raise BadRequest(f"bad {operation} request: {error}") from None


def encode_result(result: object) -> bytes:
    return _frame({"result": to_plain(result)})


def encode_error(error: RankwatchError) -> bytes:
    return _frame({"error": {"code": error.code, "message": str(error)}})


def decode_reply(body: bytes) -> object:
    """The result; raises the error that the daemon sent instead."""
    try:
        message = _unpack(body)
    except BadRequest as error:
        raise Unreachable(f"the daemon's reply cannot be read: {error}") from None
    problem = message.get("error")
    if isinstance(problem, dict):
        raise _ERRORS.get(str(problem.get("code")), RankwatchError)(problem.get("message"))
    return message.get("result")


def _frame(message: dict[str, object]) -> bytes:
    body: bytes = msgpack.packb(message)
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def _unpack(body: bytes) -> dict[str, object]:
    try:
        message = msgpack.unpackb(body)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise BadRequest("the message is not valid msgpack") from None
    if not isinstance(message, dict):
        raise BadRequest("the message is not a msgpack map")
    return message
