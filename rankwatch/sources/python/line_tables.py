"""Turns an instruction's position into a line, by each of CPython's three table formats."""

import struct

_FORMAT_3_9, _FORMAT_3_10 = 0, 1
_NO_LINE_3_10 = -128
_ONE_LINE, _NO_COLUMNS, _NO_LOCATION = 10, 13, 15


def line_at(table: bytes, line_format: int, first_line: int, position: int) -> int | None:
    """`position` is as CPython keeps it: in bytes for 3.9, in instructions since."""
    if position < 0:
        return first_line
    if line_format == _FORMAT_3_9:
        return _line_3_9(table, first_line, position)
    if line_format == _FORMAT_3_10:
        return _line_3_10(table, first_line, 2 * position)
    return _line_3_11(table, first_line, position)


def _line_3_9(table: bytes, line: int, position: int) -> int:
    for size, lines in struct.iter_unpack("Bb", table):
        if (position := position - size) < 0:
            break
        line += lines
    return line


def _line_3_10(table: bytes, line: int, position: int) -> int | None:
    for size, lines in struct.iter_unpack("Bb", table):
        line += 0 if lines == _NO_LINE_3_10 else lines
        if (position := position - size) < 0:
            return None if lines == _NO_LINE_3_10 else line
    return None


def _line_3_11(table: bytes, line: int, position: int) -> int | None:
    for index, byte in enumerate(table):
        if not byte & 0x80:  # only an entry's first byte has that bit
            continue
        code = byte >> 3 & 15
        if _NO_COLUMNS <= code < _NO_LOCATION:
            line += _signed_number(table[index + 1 : index + 7])
        elif _ONE_LINE <= code < _NO_COLUMNS:
            line += code - _ONE_LINE
        if (position := position - (byte & 7) - 1) < 0:
            return None if code == _NO_LOCATION else line
    return None


def _signed_number(data: bytes) -> int:
    number = 0
    for index, byte in enumerate(data):
        number |= (byte & 63) << 6 * index
        if not byte & 64:
            break
    return -(number >> 1) if number & 1 else number >> 1
