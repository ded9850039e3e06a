"""Reads the kernel's files that hold no process's memory, and so are safe at any time."""

import os
import re
from typing import NamedTuple

from rankwatch.model.memory import HostReading
from rankwatch.model.text import decode

MAX_MOUNT_TABLE = 4 << 20


class Mount(NamedTuple):
    device: int
    root: str
    point: str
    filesystem: str
    options: list[str]


def read_file(path: str, limit: int = 1 << 14) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        return os.read(descriptor, limit)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def mounts(pid: int) -> list[Mount]:
    try:
        with open(f"/proc/{pid}/mountinfo", "rb") as file:
            lines = file.read(MAX_MOUNT_TABLE).split(b"\n")[:-1]
    except OSError:
        return []
    table = []
    for line in lines:
        where, _, what = line.partition(b" - ")
        device, root, point = where.split(b" ")[2:5]
        filesystem, _, options = os.fsdecode(what).split(" ")[:3]
        number = os.makedev(*map(int, device.split(b":")))
        table.append(
            Mount(number, _unescape(root), _unescape(point), filesystem, options.split(","))
        )
    return table


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path))


def as_text(path: str) -> str:
    """A path from the file system, as it may be stored and shown."""
    return decode(os.fsencode(path))


def host_memory() -> HostReading:
    info = b"\n" + (read_file("/proc/meminfo") or b"")
    return HostReading(
        total=kibibytes(info, b"MemTotal"),
        available=kibibytes(info, b"MemAvailable"),
        page_cache=kibibytes(info, b"Active(file)") + kibibytes(info, b"Inactive(file)"),
        swap_used=kibibytes(info, b"SwapTotal") - kibibytes(info, b"SwapFree"),
        swap_total=kibibytes(info, b"SwapTotal"),
        shmem=kibibytes(info, b"Shmem"),
        anon=kibibytes(info, b"AnonPages"),
    )


def field(content: bytes, name: bytes, separator: bytes = b":") -> list[bytes]:
    """The values on the line that starts with `name`; the first line is never found."""
    start = content.find(b"\n" + name + separator)
    if start < 0:
        return []
    return content[start + len(name) + 2 : content.find(b"\n", start + 1)].split()


def kibibytes(content: bytes, name: bytes) -> int:
    values = field(content, name)
    return int(values[0]) << 10 if values else 0
