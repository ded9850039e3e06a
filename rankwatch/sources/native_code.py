"""Names the function and the Python package of an instruction in a library. Can block."""

import contextlib
import os
import re
from functools import partial
from itertools import islice

from rankwatch.model.masking import mask_text
from rankwatch.model.process import FileLocation, NativeCode
from rankwatch.model.text import decode
from rankwatch.sources import proc
from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import Rights, open_file, open_folder, rights_of_user

_IN_PACKAGES = re.compile(r"(.*/(?:site|dist)-packages)/(.+)")
_DISTRIBUTION = re.compile(r"([\w.]+)-([\w.+!]+)\.dist-info")
_MAX_DISTRIBUTIONS = 2000
_MAX_ENTRIES = 20_000
_MAX_RECORD = 8 << 20
_MAX_OF_ALL_RECORDS = 64 << 20
_NAME_PART = re.compile(r"L?(\d+)")


def name_code(place: FileLocation, uid: int, neighbours: list[int]) -> NativeCode | None:
    """The process has gone, so its files are reached through `neighbours` in its namespace."""
    rights = rights_of_user(uid, neighbours)
    for pid in (os.getpid(), *neighbours):
        library = open_file(pid, place.path, rights, place.inode)
        if library is None:
            continue
        code = NativeCode()
        try:
            with contextlib.suppress(BadElf, OSError, OverflowError):
                elf = Elf(partial(os.pread, library))
                code.address = elf.address_of(place.offset)
                if symbol := elf.function_at(code.address):
                    code.symbol = mask_text(demangle(decode(symbol)))
        finally:
            os.close(library)
        code.package, code.version = _owner(pid, place.path, rights) or (None, None)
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


def _owner(pid: int, path: str, rights: Rights) -> tuple[str, str] | None:
    inside = _IN_PACKAGES.fullmatch(path)
    if not inside:
        return None
    listed = b"\n" + os.fsencode(inside[2]) + b","
    try:
        with open_folder(pid, inside[1], rights) as folder, os.scandir(folder) as entries:
            names = [entry.name for entry in islice(entries, _MAX_ENTRIES)]
    except OSError:
        return None
    found = [match for match in map(_DISTRIBUTION.fullmatch, names) if match][:_MAX_DISTRIBUTIONS]
    found.sort(key=lambda each: not inside[2].lower().startswith(each[1].lower()))
    allowance = _MAX_OF_ALL_RECORDS
    for distribution in found:
        record = open_file(pid, f"{inside[1]}/{distribution[0]}/RECORD", rights)
        if record is None:
            continue
        with contextlib.suppress(OSError), open(record, "rb", buffering=0) as file:
            # The kernel's own files, some of which never end, have a size of 0.
            size = min(os.fstat(record).st_size, _MAX_RECORD, allowance)
            allowance -= size
            if listed in b"\n" + (file.read(size) or b""):
                return proc.as_text(distribution[1]), proc.as_text(distribution[2])
    return None
