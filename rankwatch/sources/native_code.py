"""Names the function and the Python package of an instruction in a library. Can block."""

import contextlib
import os
import re
from functools import partial

from rankwatch.model.process import NativeCode, Place
from rankwatch.model.text import decode
from rankwatch.sources import proc
from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import open_regular

_IN_PACKAGES = re.compile(r"(.*/(?:site|dist)-packages)/(.+)")
_DISTRIBUTION = re.compile(r"([\w.]+)-([\w.+!]+)\.dist-info")
_MAX_DISTRIBUTIONS = 2000
_MAX_RECORD = 8 << 20
_NAME_PART = re.compile(r"L?(\d+)")


def name_code(place: Place, neighbours: list[int]) -> NativeCode | None:
    """The process has gone, so its files are reached through `neighbours` in its namespace."""
    for root in ("", *(f"/proc/{pid}/root" for pid in neighbours)):
        library = open_regular(root + place.path, place.inode)
        if library is None:
            continue
        code = NativeCode()
        try:
            with contextlib.suppress(BadElf, OSError, OverflowError):
                elf = Elf(partial(os.pread, library))
                code.address = elf.address_of(place.offset)
                if symbol := elf.function_at(code.address):
                    code.symbol = demangle(decode(symbol))
        finally:
            os.close(library)
        code.package, code.version = _owner(root, place.path) or (None, None)
        return code
    return None


def demangle(symbol: str) -> str:
    """The qualified name of a C++ function, up to any template arguments; else the symbol."""
    start = re.match(r"_Z(NK?)?(St)?", symbol)
    if not start:
        return symbol
    parts, position = ["std"] if start[2] else [], start.end()
    while length := _NAME_PART.match(symbol, position):
        position = length.end() + int(length[1])
        parts.append(symbol[length.end() : position].replace("_GLOBAL__N_1", "(anonymous)"))
        if not start[1]:
            return "::".join(parts)
    rest = symbol[position:]
    if parts and rest.startswith(("E", "I")):
        return "::".join(parts) + ("<...>" if rest[0] == "I" else "")
    return symbol


def _owner(root: str, path: str) -> tuple[str, str] | None:
    inside = _IN_PACKAGES.fullmatch(path)
    if not inside:
        return None
    folder, listed = root + inside[1], b"\n" + os.fsencode(inside[2]) + b","
    try:
        names = os.listdir(folder)
    except OSError:
        return None
    found = [each for each in map(_DISTRIBUTION.fullmatch, names) if each][:_MAX_DISTRIBUTIONS]
    found.sort(key=lambda each: not inside[2].lower().startswith(each[1].lower()))
    for distribution in found:
        record = open_regular(f"{folder}/{distribution[0]}/RECORD")
        if record is not None:
            with contextlib.suppress(OSError), open(record, "rb") as file:
                if listed in b"\n" + file.read(_MAX_RECORD):
                    return proc.as_text(distribution[1]), proc.as_text(distribution[2])
    return None
