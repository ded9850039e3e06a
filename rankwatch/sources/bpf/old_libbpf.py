"""Lets a libbpf before 1.0 work on a newer kernel, whose BTF has kinds of types that it rejects.

It gets a copy of the BTF in which older kinds of the same length stand in, so every type keeps its
number. libbpf takes such a copy for relocations only, and looks up fentry, fexit and iterator
targets at a fixed path. So the library is loaded anew from memory, with the copy's path in that
place. No file is changed.
"""

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Iterator

from rankwatch import linux
from rankwatch.model.messages import msg
from rankwatch.sources.base import TierUnavailable

CURE = msg("rankwatch's deb, rpm and release wheels include a newer one")
_KERNEL_BTF = b"/sys/kernel/btf/vmlinux"
_INT, _STRUCT, _UNION, _CONST = 1, 4, 5, 10
_FLOAT, _DECL_TAG, _TYPE_TAG, _ENUM64 = 16, 17, 18, 19
# For each kind, the words that follow a type's first three: once, and for each of its members.
_FURTHER_WORDS = {
    **dict.fromkeys((2, 7, 8, 9, _CONST, 11, 12, _FLOAT, _TYPE_TAG), (0, 0)),
    **dict.fromkeys((_INT, 14, _DECL_TAG), (1, 0)),
    **dict.fromkeys((6, 13), (0, 2)),
    **dict.fromkeys((_STRUCT, _UNION, 15, _ENUM64), (0, 3)),
    3: (3, 0),
}


class _LoadArguments(ctypes.Structure):
    _fields_ = [("object", ctypes.c_void_p), ("log_level", ctypes.c_int), ("btf", ctypes.c_char_p)]


def with_older_kinds(btf: bytes) -> bytearray:
    """Returns the BTF with only the kinds that libbpf 0.3 knows. The probes use no others."""
    copy = bytearray(btf)
    header, offset, length = struct.unpack_from("=4xIII", copy)
    words = memoryview(copy)[header + offset : header + offset + length].cast("I")
    at = 0
    while at < len(words):
        kind, members = words[at + 1] >> 24 & 0x7F, words[at + 1] & 0xFFFF
        if kind not in _FURTHER_WORDS:
            raise TierUnavailable(
                msg("this system's libbpf is too old for the kernel's BTF; {fix}", fix=CURE)
            )
        once, each = _FURTHER_WORDS[kind]
        end = at + 3 + once + each * members
        if kind >= _FLOAT:
            words[at] = 0  # without a name, nothing matches it
            if kind == _FLOAT:
                words[at + 1] = _STRUCT << 24
            elif kind == _TYPE_TAG:
                words[at + 1] = _CONST << 24
            elif kind == _DECL_TAG:
                words[at + 1], words[at + 2], words[at + 3] = _INT << 24, 1, 8
            else:
                words[at + 1] = _UNION << 24 | members
                for value in range(at + 4, end, 3):
                    words[value] = words[value + 1] = 0
        at = end
    return copy


def is_old(library: ctypes.CDLL) -> bool:
    """libbpf 1.0 dropped this call, and learnt the last of the kinds."""
    return hasattr(library, "bpf_object__load_xattr")


def rejects_kernel_btf(library: ctypes.CDLL) -> bool:
    if not is_old(library) or not os.path.exists(_KERNEL_BTF):
        return False
    library.libbpf_find_kernel_btf.restype = ctypes.c_void_p
    # libbpf 0.3 closes descriptor 0 when it rejects BTF, and `run`'s engine has its socket there.
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):  # it is not open
            restore.callback(os.close, kept := os.dup(0))
            restore.callback(os.dup2, kept, 0)
        types = ctypes.c_void_p(library.libbpf_find_kernel_btf())
    if library.libbpf_get_error(types) or not types:
        return True
    library.btf__free(types)
    return False


class RedirectedLibrary(ctypes.CDLL):
    """A copy of a loaded libbpf that reads the kernel's BTF from a file in memory."""

    def __init__(self, original: ctypes.CDLL) -> None:
        self._btf, self._lock = linux.memfd_create("btf"), threading.Lock()
        self._btf_path = b"/dev/fd/%d\0" % self._btf
        # Another string may share the old path's end, so that stays.
        path = self._btf_path + _KERNEL_BTF[len(self._btf_path) :]
        with open(_file_of(original), "rb") as file:
            code = file.read().replace(_KERNEL_BTF, path)
        # It stays open, since the loader would take another library of this path for this one.
        copy = linux.memfd_create("libbpf")
        with open(copy, "wb", closefd=False) as file:
            file.write(code)
        super().__init__(f"/proc/self/fd/{copy}", use_errno=True)

    @contextlib.contextmanager
    def with_kernel_btf(self) -> Iterator[None]:
        """Fills the file for as long as probes are loaded, since it takes megabytes."""
        with self._lock, open(_KERNEL_BTF, "rb") as kernel:
            os.pwrite(self._btf, with_older_kinds(kernel.read()), 0)
            try:
                yield
            finally:
                os.ftruncate(self._btf, 0)

    def load(self, probes: int) -> int:
        """Names the file, which keeps libbpf from reading the BTF of modules too."""
        arguments = _LoadArguments(probes, 0, self._btf_path)
        return int(self.bpf_object__load_xattr(ctypes.byref(arguments)))


def _file_of(library: ctypes.CDLL) -> bytes:
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the file's name
    ctypes.CDLL("libdl.so.2").dladdr(library.bpf_object__load, found)
    return found[0] or b""
