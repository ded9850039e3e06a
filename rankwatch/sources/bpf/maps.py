"""A map of the probes, by its descriptor."""

import ctypes
from collections.abc import Iterator
from ctypes import addressof, c_uint32, c_uint64
from typing import TypeVar

from rankwatch.sources.bpf import syscalls

_MAX_KEYS = 1 << 16
_Request = c_uint64 * 4

Data = ctypes.Structure | c_uint32 | c_uint64
Key = TypeVar("Key", bound=ctypes.Structure)


def create_map(
    kind: int, key_size: int, value_size: int, entries: int, flags: int = 0, name: str = ""
) -> int:
    label = (c_uint32 * 4).from_buffer_copy(name.encode()[:15].ljust(16, b"\0"))
    request = (c_uint32 * 11)(kind, key_size, value_size, entries, flags, 0, 0, *label)
    return syscalls.bpf(syscalls.MAP_CREATE, request)


class Map:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def lookup(self, key: Data, value: Data) -> bool:
        return self._succeeds(syscalls.MAP_LOOKUP, addressof(key), addressof(value))

    def update(self, key: Data, value: Data, only_if_new: bool = False) -> bool:
        return self._succeeds(syscalls.MAP_UPDATE, addressof(key), addressof(value), only_if_new)

    def delete(self, key: Data) -> None:
        self._succeeds(syscalls.MAP_DELETE, addressof(key))

    def keys(self, kind: type[Key]) -> Iterator[Key]:
        """A deletion meanwhile starts it over, so keys can repeat."""
        previous = None
        for _ in range(_MAX_KEYS):
            key, after = kind(), addressof(previous) if previous else 0
            if not self._succeeds(syscalls.MAP_NEXT_KEY, after, addressof(key)):
                return
            yield key
            previous = key

    def _succeeds(self, command: int, *arguments: int) -> bool:
        try:
            syscalls.bpf(command, _Request(self.descriptor, *arguments))
        except OSError:
            return False
        return True
