"""libbpf through ctypes: the one that a package carries, or the system's from 0.3 on."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_uint32, c_void_p
from functools import cache

from rankwatch.model.messages import msg
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf import backup_probes, old_libbpf, syscalls
from rankwatch.sources.bpf.loader import MAX_RECORDS_AT_ONCE, Link, Probes
from rankwatch.sources.bpf.map_sizes import entries_for
from rankwatch.sources.bpf.old_libbpf import CURE
from rankwatch.sources.bpf.syscalls import Map

CARRIED = os.path.join(os.path.dirname(__file__), "lib", "libbpf.so.1")
_RecordCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
_SIGNATURES = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_get_error": (c_long, c_void_p),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__find_map_fd_by_name": (c_int, c_void_p, c_char_p),
    "bpf_map__name": (c_char_p, c_void_p),
    "bpf_map__type": (c_int, c_void_p),
    "bpf_map__max_entries": (c_uint32, c_void_p),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_program__set_attach_target": (c_int, c_void_p, c_int, c_char_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_expected_attach_type": (None, c_void_p, c_int),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__attach": (c_void_p, c_void_p),
    "bpf_program__attach_uprobe": (c_void_p, c_void_p, c_bool, c_int, c_char_p, c_size_t),
    "bpf_link__destroy": (c_int, c_void_p),
    "ring_buffer__new": (c_void_p, c_int, _RecordCallback, c_void_p, c_void_p),
    "ring_buffer__epoll_fd": (c_int, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
}
# What libbpf and the kernel mean by these, which is not what strerror says.
_MEANINGS = {
    errno.ESRCH: msg("libbpf cannot find a type or a function in this kernel's BTF"),
    errno.ENOENT: msg("this kernel lacks a function or a tracepoint that is needed"),
    errno.EINVAL: msg("this kernel or libbpf lacks a feature that is needed"),
    errno.EACCES: msg("the kernel's verifier or a security module rejected it"),
    errno.E2BIG: msg("a probe is too large for this kernel's verifier"),
    errno.EOPNOTSUPP: msg("this kernel or libbpf lacks a feature that is needed"),
    524: msg("this kernel lacks a feature that is needed"),  # its own ENOTSUPP
}


@cache
def library() -> ctypes.CDLL:
    for name in (CARRIED, "libbpf.so.1", "libbpf.so.0"):
        try:
            found = _prepare(ctypes.CDLL(name, use_errno=True))
        except (OSError, AttributeError):
            continue
        if not old_libbpf.rejects_kernel_btf(found):
            return found
        try:
            return _prepare(old_libbpf.RedirectedLibrary(found))
        except OSError:
            raise TierUnavailable(
                msg("{library} is too old for this kernel; {fix}", library=name, fix=CURE)
            ) from None
    raise TierUnavailable(msg("libbpf 0.3 or later is not installed (package libbpf1 or libbpf)"))


def _prepare(found: ctypes.CDLL) -> ctypes.CDLL:
    for function, (result, *arguments) in _SIGNATURES.items():
        getattr(found, function).restype = result
        getattr(found, function).argtypes = arguments
    if not os.environ.get("RANKWATCH_DEBUG"):
        found.libbpf_set_print(None)
    return found


def _failure(problem: str, number: int) -> OSError:
    # libbpf's own numbers begin at 4000.
    meaning = _MEANINGS.get(number) or (
        msg("libbpf failed with an internal error") if number >= 4000 else None
    )
    if meaning and old_libbpf.is_old(library()):
        meaning = msg(
            "{reason}. This system's libbpf is older than 1.0; {fix}", reason=meaning, fix=CURE
        )
    return OSError(
        number, msg("{problem}: {reason}", problem=problem, reason=meaning or os.strerror(number))
    )


def _pointer(result: int | None, problem: str) -> int:
    """Checks a returned pointer. libbpf 0.x returns errors inside it, and 1.x in errno."""
    error = library().libbpf_get_error(result)
    if error or not result:
        raise _failure(problem, -error)
    return result


def _next_map(probes: int, previous: int | None) -> int | None:
    """libbpf 0.6 renamed the call, and swapped its arguments."""
    is_new = hasattr(library(), "bpf_object__next_map")
    call = library()["bpf_object__next_map" if is_new else "bpf_map__next"]
    call.restype, call.argtypes = c_void_p, (c_void_p, c_void_p)
    found: int | None = call(probes, previous) if is_new else call(previous, probes)
    return found


class RingBuffer:
    dropped = 0

    def __init__(self, ring: Map) -> None:
        self._records: list[bytes] = []
        self._callback: Callable[..., int] = _RecordCallback(self._collect)
        self._ring = _pointer(
            library().ring_buffer__new(ring.descriptor, self._callback, None, None),
            msg("cannot map the ring buffer"),
        )

    def fileno(self) -> int:
        return int(library().ring_buffer__epoll_fd(self._ring))

    def read(self) -> list[bytes]:
        library().ring_buffer__consume(self._ring)
        records, self._records = self._records, []
        return records

    def close(self) -> None:
        library().ring_buffer__free(self._ring)

    def _collect(self, _context: int, data: int, size: int) -> int:
        self._records.append(ctypes.string_at(data, size))
        # A negative result ends this read.
        return -1 if len(self._records) >= MAX_RECORDS_AT_ONCE else 0


class BpfObject(Probes):
    def __init__(
        self,
        path: str,
        without: tuple[str, ...] = (),
        batched: tuple[str, ...] = (),
        targets: Mapping[str, str] | None = None,
    ) -> None:
        """`targets` are programs' kernel functions. One that the kernel lacks is left out."""
        super().__init__()
        if not os.access(path, os.R_OK):
            raise OSError(
                errno.ENOENT, msg("cannot read {path}; install rankwatch again", path=path)
            )
        self._object = _pointer(
            library().bpf_object__open_file(os.fsencode(path), None),
            msg("cannot open {path}", path=path),
        )
        self.has_backup_probes = backup_probes.probes_can_be_preempted()
        for name in without if self.has_backup_probes else (*without, *backup_probes.BACKUP_PROBES):
            library().bpf_program__set_autoload(self._program(name), False)
        self._size_maps()
        for name in batched:
            library().bpf_program__set_expected_attach_type(
                self._program(name), syscalls.ATTACH_TYPE
            )
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._load(targets or {})
            undo.pop_all()
        # Matching the kernel's types took megabytes that are free again. musl has no such call.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def attach(self, name: str) -> Link:
        link = library().bpf_program__attach(self._program(name))
        return self._keep(Link(_pointer(link, msg("cannot attach {probe}", probe=name))))

    def attach_to_function(self, name: str, path: str, offset: int, pid: int) -> Link:
        arguments = (self._program(name), False, pid, os.fsencode(path), offset)
        link = library().bpf_program__attach_uprobe(*arguments)
        return self._keep(Link(_pointer(link, msg("cannot attach {probe}", probe=name))))

    def map(self, name: str) -> Map:
        return Map(library().bpf_object__find_map_fd_by_name(self._object, name.encode()))

    def open_events(self) -> RingBuffer:
        return RingBuffer(self.map("events"))

    def close(self) -> None:
        super().close()
        library().bpf_object__close(self._object)

    def _load(self, targets: Mapping[str, str]) -> None:
        libbpf = library()
        with contextlib.ExitStack() as stack:
            load: Callable[[int], int] = libbpf.bpf_object__load
            if isinstance(libbpf, old_libbpf.RedirectedLibrary):
                stack.enter_context(libbpf.with_kernel_btf())
                load = libbpf.load
            for name, function in targets.items():
                if libbpf.bpf_program__set_attach_target(self._program(name), 0, function.encode()):
                    libbpf.bpf_program__set_autoload(self._program(name), False)
            if error := load(self._object):
                raise _failure(msg("cannot load the probes"), -error)

    def _size_maps(self) -> None:
        table = None
        while table := _next_map(self._object, table):
            name, declared = (
                library().bpf_map__name(table).decode(),
                library().bpf_map__max_entries(table),
            )
            self.entries[name] = entries_for(name, library().bpf_map__type(table), declared)
            library().bpf_map__set_max_entries(table, self.entries[name])

    def _descriptor_of(self, program: str) -> int:
        return int(library().bpf_program__fd(self._program(program)))

    def _destroy(self, link: Link) -> None:
        if link.is_descriptor:
            super()._destroy(link)
        else:
            library().bpf_link__destroy(link.handle)

    def _program(self, name: str) -> int:
        return int(library().bpf_object__find_program_by_name(self._object, name.encode()))
