"""The copy of a kernel's BTF for a libbpf before 1.0."""

import struct

import pytest

from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf.old_libbpf import with_older_kinds

STRINGS = b"\0a\0"
TASK = [1, 4 << 24 | 1, 8, 1, 2, 0]  # a struct with one member


def btf(*words):
    types = struct.pack(f"={len(words)}I", *words)
    header = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(STRINGS))
    return header + types + STRINGS


@pytest.mark.parametrize(
    ("newer", "older"),
    [
        ([1, 16 << 24, 8], [0, 4 << 24, 8]),
        ([1, 1 << 31 | 17 << 24, 1, 0xFFFFFFFF], [0, 1 << 24, 1, 8]),
        ([1, 18 << 24, 1], [0, 10 << 24, 1]),
        ([1, 1 << 31 | 19 << 24 | 2, 8, 1, 5, 6, 1, 7, 8], [0, 5 << 24 | 2, 8, 1, 0, 0, 1, 0, 0]),
    ],
    ids=["float", "decl_tag", "type_tag", "enum64"],
)
def test_a_newer_kind_is_replaced_and_its_neighbours_stay(newer, older):
    assert with_older_kinds(btf(*TASK, *newer, *TASK)) == btf(*TASK, *older, *TASK)


def test_a_kind_of_unknown_length_is_refused_with_the_cure():
    with pytest.raises(TierUnavailable, match=r"too old for the kernel's BTF.*deb, rpm"):
        with_older_kinds(btf(*TASK, 1, 20 << 24, 0))
