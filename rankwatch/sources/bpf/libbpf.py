"""The system's libbpf through ctypes, using only calls that 0.5 and 1.x share."""

import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple, TypeVar

from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf import batches

_RecordCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
_SIGNATURES = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_get_error": (c_long, c_void_p),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__find_map_fd_by_name": (c_int, c_void_p, c_char_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_expected_attach_type": (None, c_void_p, c_int),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__attach": (c_void_p, c_void_p),
    "bpf_program__attach_uprobe": (c_void_p, c_void_p, c_bool, c_int, c_char_p, c_size_t),
    "bpf_map_get_next_key": (c_int, c_int, c_void_p, c_void_p),
    "bpf_link__destroy": (c_int, c_void_p),
    "bpf_map_lookup_elem": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_void_p, c_void_p, c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_void_p),
    "ring_buffer__new": (c_void_p, c_int, _RecordCallback, c_void_p, c_void_p),
    "ring_buffer__epoll_fd": (c_int, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
}
_MAX_RECORDS_AT_ONCE = 4096
_MAX_KEYS = 1 << 16

Data = ctypes.Structure | ctypes.c_uint32
Key = TypeVar("Key", bound=ctypes.Structure)


@cache
def _library() -> ctypes.CDLL:
    for name in ("libbpf.so.1", "libbpf.so.0"):
        try:
            library = ctypes.CDLL(name, use_errno=True)
            for function, (result, *arguments) in _SIGNATURES.items():
                getattr(library, function).restype = result
                getattr(library, function).argtypes = arguments
        except (OSError, AttributeError):
            continue
        if not os.environ.get("RANKWATCH_DEBUG"):
            library.libbpf_set_print(None)
        return library
    raise TierUnavailable("libbpf 0.5 or later is not installed (package libbpf1 or libbpf)")


def _pointer(result: int | None, action: str) -> int:
    """libbpf 0.x returns errors inside the pointer, 1.x in errno."""
    error = _library().libbpf_get_error(result)
    if error or not result:
        raise OSError(-error, f"cannot {action}: {os.strerror(-error)}")
    return result


class Map:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def lookup(self, key: Data, value: Data) -> bool:
        found = _library().bpf_map_lookup_elem(self.descriptor, *map(ctypes.byref, (key, value)))
        return bool(found == 0)

    def update(self, key: Data, value: Data, only_if_new: bool = False) -> bool:
        arguments = map(ctypes.byref, (key, value))
        return bool(_library().bpf_map_update_elem(self.descriptor, *arguments, only_if_new) == 0)

    def delete(self, key: Data) -> None:
        _library().bpf_map_delete_elem(self.descriptor, ctypes.byref(key))

    def keys(self, kind: type[Key]) -> Iterator[Key]:
        """A deletion meanwhile starts it over, so keys can repeat."""
        previous = None
        for _ in range(_MAX_KEYS):
            key = kind()
            if _library().bpf_map_get_next_key(self.descriptor, previous, ctypes.byref(key)):
                return
            yield key
            previous = ctypes.byref(key)


class RingBuffer:
    def __init__(self, ring: Map) -> None:
        self._records: list[bytes] = []
        self._callback: Callable[..., int] = _RecordCallback(self._collect)
        self._ring = _pointer(
            _library().ring_buffer__new(ring.descriptor, self._callback, None, None),
            "map the ring buffer",
        )

    def fileno(self) -> int:
        return int(_library().ring_buffer__epoll_fd(self._ring))

    def read(self) -> list[bytes]:
        _library().ring_buffer__consume(self._ring)
        records, self._records = self._records, []
        return records

    def close(self) -> None:
        _library().ring_buffer__free(self._ring)

    def _collect(self, _context: int, data: int, size: int) -> int:
        self._records.append(ctypes.string_at(data, size))
        # A negative result ends this read, which a storm of events could otherwise prolong.
        return -1 if len(self._records) >= _MAX_RECORDS_AT_ONCE else 0


class Link(NamedTuple):
    handle: int
    is_descriptor: bool = False


class BpfObject:
    """Raises OSError when the kernel refuses something."""

    def __init__(
        self, path: str, without: tuple[str, ...] = (), batched: tuple[str, ...] = ()
    ) -> None:
        self._links: set[Link] = set()
        self._batches_work: bool | None = None
        self._object = _pointer(
            _library().bpf_object__open_file(os.fsencode(path), None), f"open {path}"
        )
        for name in without:
            _library().bpf_program__set_autoload(self._program(name), False)
        for name in batched:
            _library().bpf_program__set_expected_attach_type(
                self._program(name), batches.ATTACH_TYPE
            )
        if _library().bpf_object__load(self._object):
            error = ctypes.get_errno()
            self.close()
            raise OSError(error, f"cannot load the probes: {os.strerror(error)}")
        # Matching the kernel's types took megabytes that are free again. musl has no such call.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def attach(self, name: str) -> Link:
        return self._keep(_library().bpf_program__attach(self._program(name)), name)

    def attach_to_function(self, name: str, path: str, offset: int, pid: int) -> Link:
        arguments = (self._program(name), False, pid, os.fsencode(path), offset)
        return self._keep(_library().bpf_program__attach_uprobe(*arguments), name)

    def attach_to_functions(
        self, single: str, batched: str, path: str, offsets: list[int], pid: int
    ) -> dict[Link, list[int]]:
        """All or none, with either of two like programs. Each link comes with its offsets."""
        program = _library().bpf_program__fd(self._program(batched))
        if self._batches_work is None:
            self._batches_work = batches.batches_work(program)
        if self._batches_work:
            link = Link(batches.attach_batch(program, path, offsets, pid), is_descriptor=True)
            self._links.add(link)
            return {link: offsets}
        links: dict[Link, list[int]] = {}
        try:
            for offset in offsets:
                links[self.attach_to_function(single, path, offset, pid)] = [offset]
        except OSError:
            for link in links:
                self.detach(link)
            raise
        return links

    def detach(self, link: Link) -> None:
        self._links.remove(link)
        if link.is_descriptor:
            os.close(link.handle)
        else:
            _library().bpf_link__destroy(link.handle)

    def map(self, name: str) -> Map:
        return Map(_library().bpf_object__find_map_fd_by_name(self._object, name.encode()))

    def close(self) -> None:
        for link in list(self._links):
            self.detach(link)
        _library().bpf_object__close(self._object)

    def _keep(self, result: int | None, name: str) -> Link:
        link = Link(_pointer(result, f"attach {name}"))
        self._links.add(link)
        return link

    def _program(self, name: str) -> int:
        return int(_library().bpf_object__find_program_by_name(self._object, name.encode()))
