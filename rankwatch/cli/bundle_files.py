"""Bundles as files. One that is read came from anybody, so every part of it is checked."""

import gzip
import json
import math
import sys
import zlib
from typing import BinaryIO

from rankwatch import __version__
from rankwatch.cli.saving import save
from rankwatch.model.bundle import FORMAT, VERSION, Bundle
from rankwatch.model.errors import BadRequest
from rankwatch.model.record import Malformed, Record

MAX_SIZE = 64 << 20  # unpacked
# Parsed, a list or a map takes far more memory than its two brackets.
MAX_CONTAINERS = 2_000_000
_GZIP = b"\x1f\x8b"
_MAX_INTEGER = 1 << 64


def encode(bundle: Bundle) -> str:
    text = _laid_out(bundle.to_dict(), "\n")
    if _is_too_large(text.encode()):
        raise BadRequest(f"the evidence of job {bundle.evidence.id} is too large for a bundle")
    return text


def write(text: str, path: str) -> int:
    """Returns the size."""
    data = f"{text}\n".encode()
    data = gzip.compress(data, 6) if path.endswith(".gz") else data
    save(data, path)
    return len(data)


def read(path: str) -> Bundle:
    try:
        with _opened(path) as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise BadRequest(f"cannot read {path}: {error.strerror or error}") from None
    try:
        return _decode(_unpacked(data))
    except BadRequest as problem:
        raise BadRequest(f"{'the input' if path == '-' else path} {problem}") from None


def _opened(path: str) -> BinaryIO:
    if path == "-" and (not sys.stdin or sys.stdin.isatty()):
        raise OSError("nothing is piped in")
    return open(0 if path == "-" else path, "rb", closefd=path != "-")


def _laid_out(value: object, line_start: str) -> str:
    """A line for each field, but only one for a list of numbers: most of a bundle is samples."""
    inner = f"{line_start} "
    if isinstance(value, dict) and value:
        fields = (f"{json.dumps(name)}: {_laid_out(each, inner)}" for name, each in value.items())
        return f"{{{inner}{f',{inner}'.join(fields)}{line_start}}}"
    if isinstance(value, list) and any(isinstance(each, list | dict | str) for each in value):
        return f"[{inner}{f',{inner}'.join(_laid_out(each, inner) for each in value)}{line_start}]"
    return json.dumps(value, separators=(",", ":"))


def _unpacked(data: bytes) -> bytes:
    if not data.startswith(_GZIP):
        return data
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        unpacked = unpacker.decompress(data, MAX_SIZE + 1)
    except zlib.error:
        raise BadRequest("is damaged: it cannot be unpacked") from None
    if not unpacker.eof and max(len(data), len(unpacked)) <= MAX_SIZE:
        raise BadRequest("is damaged: it is cut short")
    return unpacked if unpacker.eof else max(data, unpacked, key=len)


def _is_too_large(data: bytes) -> bool:
    return len(data) > MAX_SIZE or data.count(b"[") + data.count(b"{") > MAX_CONTAINERS


def _decode(data: bytes) -> Bundle:
    if _is_too_large(data):
        raise BadRequest(
            f"is too large for a bundle, which has at most {MAX_SIZE >> 20} MiB unpacked "
            f"and {MAX_CONTAINERS:,} entries"
        )
    foreign = BadRequest("is not a rankwatch bundle; `rankwatch bundle` makes one")
    try:
        plain = json.loads(data)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() not in data[:100]:
            raise foreign from None
        raise BadRequest(f"is damaged or cut short: {error!s:.200}") from None
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise foreign
    version = plain.get("version")
    if type(version) is not int or version < 1:
        raise BadRequest("is damaged: it has no version")
    if version > VERSION:
        raise BadRequest(
            f"is in version {version!s:.20} of the format, and rankwatch {__version__} reads only "
            f"up to {VERSION}; upgrade it"
        )
    try:
        bundle = Bundle.from_dict(plain)
        _check(bundle)
    except Malformed as error:
        raise BadRequest(f"is damaged: {error}") from None
    except (TypeError, ValueError, OverflowError):
        raise BadRequest("is damaged: an entry of its evidence has the wrong shape") from None
    return bundle


def _check(value: object) -> None:
    """What a record takes on trust from the store: its tuples, and the range of its numbers."""
    if isinstance(value, int | float):
        if abs(value) >= _MAX_INTEGER or not math.isfinite(value):
            raise Malformed("a number is out of range")
    elif isinstance(value, Record | dict):
        fields = vars(value) if isinstance(value, Record) else value
        _check([*fields, *fields.values()])
    elif isinstance(value, list):
        for each in value:
            _check(each)
    elif isinstance(value, tuple):
        for each, (name, kind) in zip(value, type(value).__annotations__.items(), strict=True):
            if not isinstance(each, kind):
                raise Malformed(f"{name}: unexpected {type(each).__name__}")
            _check(each)
