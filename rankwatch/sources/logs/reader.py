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
from itertools import pairwise
from operator import add
from typing import NamedTuple

from rankwatch.model.errors import BadRequest
from rankwatch.model.logs import Wait
from rankwatch.model.messages import msg
from rankwatch.sources.encoding import UNICODE_OR_CHINESE, decode_text, guess_encoding
from rankwatch.sources.logs.formats import FORMATS
from rankwatch.sources.logs.lines import GAP, matches
from rankwatch.sources.logs.own_answers import without_own_answers
from rankwatch.sources.logs.repeats import Skimmed, Skimmer

# Each begins with a literal, which keeps the search fast. The escape is often lost or spelled out.
_ESCAPE_SPELLINGS = ("\\x1b[", "\\u001b[", "\\033[", "#033[", "^[[", "\u241b[", "\ufffd[")
_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\(B)")
_BARE_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,6}m(?!s|in)")
_JSON_RECORD = re.compile(
    r'\{"(?:[^\n{]{0,400}?")?(?:log|message|MESSAGE|textPayload)": ?("(?:[^"\\\n]|\\.){0,20000}")'
    r"[^\n]{0,2000}"
)
# torchrun's own failure, and that of a rank with @record.
_ERROR_FILE = re.compile(
    r'"(?:py_callstack": |message": (?="\w+Error: ))("(?:[^"\\\n]|\\.){0,20000}")'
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
# These count what is left of a block without its repeats.
_BLOCKS_BEFORE = 4
_BLOCKS_AT_END = 2
_BLOCKS_TRIED_FIRST = 16
_BLOCKS_TRIED_NEXT = 256
_BYTES_OF_A_FACT = 16
# Text has next to none of these, and random bytes have a twelfth.
_NOT_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_OVERLAP = 1 << 12
_SNIFFED = 1 << 12
_PIECES = 128
_NEW_LINE = re.compile(
    r'\[rank\d|  File "|Traceback \(|\[?[WEI]\d{3,4} |\[?20\d\d-\d\d-|\w+Error: '
)
_A_WORD = 8
_BROKEN_LINES = 4
_LANDMARKS = {
    word.encode(): [row for row in FORMATS if row.landmark == word]
    for word in (row.landmark for row in FORMATS)
    if word
}


class Excerpt(NamedTuple):
    text: str
    skipped: int  # bytes, as is the next
    repeats: int
    waits: list[set[Wait]]  # for each stretch of repeats
    speakers: set[int]  # the ranks that wrote them
    modified: float | None = None


class _Selection(NamedTuple):
    kept: dict[int, Skimmed]  # blocks by their numbers
    skipped: int
    has_a_death: bool


def clean(raw: bytes) -> str:
    """Returns the text, without what terminals, editors and log collectors have done to it."""
    text = "".join(_clean_text(decode_text(piece)) for piece in _pieces(raw))
    text = without_own_answers(text)
    return _unwrapped(text) if len(text) < BLOCK else text


def _unwrapped(text: str) -> str:
    """Joins the lines of a paste that a terminal broke at its width, in the middle of words."""
    lines = text.split("\n")
    width = max(map(len, lines))
    full = [line for line in lines if len(line) == width]
    nearly_full = sum(len(line) > width - _A_WORD and " " in line for line in lines)
    # Steps, and the same error of several ranks, are all as long too.
    kinds = {re.sub(r"[\W\d]", "", line) for line in full}
    if len(kinds) < _BROKEN_LINES or len(full) < 0.6 * nearly_full:
        return text
    ends = (
        "" if len(line) == width and not _NEW_LINE.match(following) else "\n"
        for line, following in pairwise(lines)
    )
    return "".join(map(add, lines, [*ends, ""]))


def _pieces(raw: bytes) -> Iterator[bytes]:
    """Yields runs of whole lines. Programs share a log, and one's torn character spoils a guess."""
    start, size = 0, len(raw) // _PIECES
    while start < len(raw):
        end = raw.find(b"\n", start + size) + 1 or len(raw)
        yield raw[start:end]
        start = end


def _clean_text(text: str) -> str:
    text = _ERROR_FILE.sub(_unwrap, _JSON_RECORD.sub(_unwrap, text))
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


class UnreadableLog(BadRequest):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(msg("cannot read the log {name}: {reason}", name=name, reason=reason))
        self.reason = reason


def read_excerpt(path: str) -> tuple[str, float | None]:
    """The text, and when the file was last written."""
    excerpt = read_text(path)
    return excerpt.text, excerpt.modified


def read_text(path: str) -> Excerpt:
    name = msg("standard input") if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            if file.isatty():
                raise OSError(msg("it is a terminal; pipe the log in, or name its file"))
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return _read(file, 0)
            return _read(file, status.st_size)._replace(modified=status.st_mtime)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise UnreadableLog(name, reason) from None


def _read(file: BufferedReader, size: int) -> Excerpt:
    source: BufferedIOBase = file
    if file.peek(2).startswith(b"\x1f\x8b"):
        source, size = gzip.GzipFile(fileobj=file), 0
    head = source.read(_SNIFFED)
    controls = len(head) - len(head.translate(None, _NOT_TEXT))
    if controls > max(len(head.replace(b"\0", b"")) // 18, 64):
        raise OSError(msg("it is a binary file"))
    encoding = guess_encoding(head, [*UNICODE_OR_CHINESE, "utf_16_le", "utf_16_be"])
    # The last failure is nearly always near the end, and then the rest need not be read.
    for blocks in (_BLOCKS_TRIED_FIRST, _BLOCKS_TRIED_NEXT):
        if size <= 2 * blocks * BLOCK:
            break
        start = file.seek((size // BLOCK - blocks) * BLOCK)
        # The decoder of UTF-16 needs the byte order mark.
        selection = _select(_blocks(file, head[:2], encoding))
        if selection.has_a_death and 0 not in selection.kept:
            return _join(selection._replace(skipped=selection.skipped + start))
        file.seek(len(head))
        if not selection.has_a_death:
            break
    return _join(_select(_blocks(source, head, encoding)))


def _blocks(source: BufferedIOBase, head: bytes, encoding: str) -> Iterator[bytes]:
    """Yields the log in blocks of whole lines. UTF-16 becomes UTF-8, to be searched as ASCII."""
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    block = head + source.read(BLOCK - len(head))
    while block := block + source.readline(_OVERLAP):
        yield decoder.decode(block).encode() if encoding.startswith("utf_16") else block
        block = source.read(BLOCK)


def _select(blocks: Iterator[bytes]) -> _Selection:
    """Keeps the blocks around the last that tells of a death, and those at the end."""
    skimmer = Skimmer()
    recent: deque[tuple[int, Skimmed]] = deque()
    kept: dict[int, Skimmed] = {}
    total, held, wanted, seam = 0, 0, 0, b""
    for number, raw in enumerate(blocks):
        block = skimmer.skim(raw)
        recent.append((number, block))
        total, held = total + len(raw), held + _weight(block)
        while held - _weight(recent[0][1]) - _weight(block) >= _BLOCKS_BEFORE * BLOCK:
            held -= _weight(recent.popleft()[1])
        if _has_landmark(seam + block.text):
            kept, wanted = dict(recent), BLOCK
        elif wanted > 0:
            kept[number], wanted = block, wanted - _weight(block)
        seam = b"" if raw.endswith(b"\n") else raw[-_OVERLAP:]
    has_a_death, wanted = bool(kept), _BLOCKS_AT_END * BLOCK
    for number, block in reversed(recent):
        kept[number], wanted = block, wanted - max(_weight(block), BLOCK * (not block.left_out))
        if wanted <= 0:
            break
    read = sum(len(block.text) + block.left_out for block in kept.values())
    return _Selection(kept, total - read if len(kept) <= max(kept, default=-1) else 0, has_a_death)


def _weight(block: Skimmed) -> int:
    return len(block.text) + _BYTES_OF_A_FACT * sum(map(len, (block.speakers, *block.waits)))


def _has_landmark(block: bytes) -> bool:
    text = None
    for word, rows in _LANDMARKS.items():
        # Looking for one byte is ten times faster than for a word, and a log's alphabet is small.
        # rfind takes half the time of `in`.
        if all(byte in block for byte in word) and block.rfind(word) >= 0:
            text = _clean_text(decode_text(block)) if text is None else text
            if any(next(matches(row, text), None) for row in rows):
                return True
    return False


def _join(selection: _Selection) -> Excerpt:
    kept = dict(sorted(selection.kept.items()))
    pieces: list[bytes] = []
    for number, block in kept.items():
        if pieces and number - 1 not in kept:
            pieces.append(f"\n{GAP}\n".encode())
        pieces.append(block.text)
    return Excerpt(
        clean(b"".join(pieces)),
        selection.skipped,
        sum(block.left_out for block in kept.values()),
        [stretch for block in kept.values() for stretch in block.waits],
        {rank for block in kept.values() for rank in block.speakers},
    )
