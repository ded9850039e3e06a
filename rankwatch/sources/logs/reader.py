"""Streams a log of any size, cleans it, and keeps its last failure's surroundings and its end."""

import codecs
import gzip
import json
import os
import re
import stat
import zlib
from collections import deque
from collections.abc import Iterator
from io import BufferedIOBase, BufferedReader

from rankwatch.model.errors import BadRequest
from rankwatch.sources.encoding import UNICODE_OR_CHINESE, decode_text, guess_encoding
from rankwatch.sources.logs.formats import FORMATS
from rankwatch.sources.logs.lines import GAP, matches

# Each begins with a literal, which keeps the search fast. The escape is often lost or spelled out.
_ESCAPE_SPELLINGS = ("\\x1b[", "\\u001b[", "\\033[", "#033[", "^[[", "\u241b[", "\ufffd[")
_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\(B)")
_BARE_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,6}m(?!s|in)")
_JSON_RECORD = re.compile(
    r'\{"(?:[^\n{]{0,400}?")?(?:log|message|MESSAGE|textPayload)": ?("(?:[^"\\\n]|\\.){0,20000}")'
    r"[^\n]{0,2000}"
)
_PLAIN = {
    "\r\n": "\n",
    "\r": "\n",
    "\0": "",
    "\ufeff": "",
    "\u200b": "",
    "\xa0": " ",
    "\u201c": '"',
    "\u201d": '"',
    "\u2018": "'",
    "\u2019": "'",
    "\u2212": "-",
}

BLOCK = 1 << 20
# A thousand ranks' tracebacks come to a few MiB.
_BLOCKS_BEFORE = 4
_BLOCKS_AT_END = 2
_BLOCKS_TRIED_FIRST = 16
_OVERLAP = 1 << 12
_SNIFFED = 1 << 12
_PIECES = 128
_LANDMARKS = {
    word.encode(): [row for row in FORMATS if row.landmark == word]
    for word in (row.landmark for row in FORMATS)
    if word
}


def clean(raw: bytes) -> str:
    """Returns the text, without what terminals, editors and log collectors have done to it."""
    return _clean_text("".join(map(decode_text, _pieces(raw))))


def _pieces(raw: bytes) -> Iterator[bytes]:
    """Yields runs of whole lines. Programs share a log, and one's torn character spoils a guess."""
    start, size = 0, len(raw) // _PIECES
    while start < len(raw):
        end = raw.find(b"\n", start + size) + 1 or len(raw)
        yield raw[start:end]
        start = end


def _clean_text(text: str) -> str:
    text = _JSON_RECORD.sub(_unwrap, text)
    for spelling in _ESCAPE_SPELLINGS:
        if spelling[0] in text:
            text = text.replace(spelling, "\x1b[")
    text = _BARE_COLOUR.sub("", _CONTROL.sub("", text))
    for odd, plain in _PLAIN.items():
        if odd[0] in text:
            text = text.replace(odd, plain)
    return text


def _unwrap(record: re.Match[str]) -> str:
    try:
        line: str = json.loads(record[1])
    except ValueError:
        return record[0]
    return line.removesuffix("\n").encode(errors="replace").decode()


def read_excerpt(path: str) -> tuple[str, float | None]:
    """The text, and when the file was last written."""
    name = "standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            if file.isatty():
                raise BadRequest(f"{name} is a terminal; pipe the log in, or name its file")
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return _read(file, 0), None
            return _read(file, status.st_size), status.st_mtime
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadRequest(f"cannot read the log {name}: {reason}") from None


def _read(file: BufferedReader, size: int) -> str:
    source: BufferedIOBase = file
    if file.peek(2).startswith(b"\x1f\x8b"):
        source, size = gzip.GzipFile(fileobj=file), 0
    head = source.read(_SNIFFED)
    encoding = guess_encoding(head, [*UNICODE_OR_CHINESE, "utf_16_le", "utf_16_be"])
    # The last failure is nearly always near the end, and then the rest need not be read.
    if (skipped := size // BLOCK - _BLOCKS_TRIED_FIRST) > 0:
        file.seek(skipped * BLOCK)
        # The decoder of UTF-16 needs the byte order mark.
        kept, landmark = _select(_blocks(file, head[:2], encoding))
        if landmark is not None and landmark >= _BLOCKS_BEFORE:
            return _join(kept)
        file.seek(len(head))
    return _join(_select(_blocks(source, head, encoding))[0])


def _blocks(source: BufferedIOBase, head: bytes, encoding: str) -> Iterator[bytes]:
    """Yields the log in blocks. UTF-16 becomes UTF-8, so that ASCII can be searched for."""
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    block = head + source.read(BLOCK - len(head))
    while block:
        yield decoder.decode(block).encode() if encoding.startswith("utf_16") else block
        block = source.read(BLOCK)


def _select(blocks: Iterator[bytes]) -> tuple[dict[int, bytes], int | None]:
    """The blocks to keep by their number, and the number of the last that tells of a death."""
    recent: deque[tuple[int, bytes]] = deque(maxlen=_BLOCKS_BEFORE + 1)
    kept: dict[int, bytes] = {}
    landmark, seam = None, b""
    for number, block in enumerate(blocks):
        recent.append((number, block))
        if _has_landmark(seam + block):
            kept, landmark = dict(recent), number
        elif landmark == number - 1:
            kept[number] = block
        seam = block[-_OVERLAP:]
    return kept | dict(list(recent)[-_BLOCKS_AT_END:]), landmark


def _has_landmark(block: bytes) -> bool:
    text = None
    for word, rows in _LANDMARKS.items():
        # Looking for one byte is ten times faster than for a word, and a log's alphabet is small.
        if all(byte in block for byte in word) and word in block:
            text = _clean_text(decode_text(block)) if text is None else text
            if any(next(matches(row, text), None) for row in rows):
                return True
    return False


def _join(kept: dict[int, bytes]) -> str:
    pieces: list[bytes] = []
    for number in sorted(kept):
        if pieces and number - 1 not in kept:
            pieces.append(f"\n{GAP}\n".encode())
        pieces.append(kept[number])
    return clean(b"".join(pieces))
