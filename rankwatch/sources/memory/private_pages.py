"""Estimates how much of a process's anonymous memory it shares with no other. Can block.

smaps_rollup has the figure, but locks the address space for 11 ms a GiB. So a large process's
page table is sampled instead, which locks it for microseconds at a time.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator

from rankwatch.sources import proc

LARGEST_TO_WALK = 128 << 20
_PLACES = 256
_PAGES_AT_A_PLACE = 64
_MAX_MAPS = 4 << 20
_PRIVATE_AND_WRITABLE = re.compile(rb"^(\w+)-(\w+) rw.p ", re.M)
# An entry of pagemap has 8 bytes. These are flags in the most significant one.
_ENTRY = 8
_FLAGS_AT = _ENTRY - 1 if sys.byteorder == "little" else 0
_PRESENT, _FILE, _EXCLUSIVE = 0x80, 0x20, 0x01
_GOLDEN_RATIO = 0.6180339887


def private_share(pid: int) -> float:
    """Returns the share, from 0 to 1. Raises OSError."""
    memory = proc.memory(pid)
    if not memory or memory.rss + memory.swap > LARGEST_TO_WALK:
        return _sampled_share(pid)
    rollup = proc.read_whole(f"/proc/{pid}/smaps_rollup", _MAX_MAPS)
    private, anonymous = (proc.kibibytes(rollup, name) for name in (b"Private_Dirty", b"Anonymous"))
    return min(private / max(anonymous, 1), 1)


def _sampled_share(pid: int) -> float:
    maps = proc.read_whole(f"/proc/{pid}/maps", _MAX_MAPS)
    ranges = [
        range(int(start, 16) // proc.PAGE, int(end, 16) // proc.PAGE)
        for start, end in _PRIVATE_AND_WRITABLE.findall(maps)
    ]
    flags: Counter[int] = Counter()
    with proc.open_file(f"/proc/{pid}/pagemap") as table:
        for pages in _places(ranges):
            entries = proc.read_at(pid, table.fileno(), len(pages) * _ENTRY, pages[0] * _ENTRY)
            flags.update(entries[_FLAGS_AT::_ENTRY])
    anonymous = {
        each: count for each, count in flags.items() if each & (_PRESENT | _FILE) == _PRESENT
    }
    private = sum(count for each, count in anonymous.items() if each & _EXCLUSIVE)
    return private / max(sum(anonymous.values()), 1)


def _places(ranges: list[range]) -> Iterator[range]:
    """Yields runs of pages, spread over the ranges so that each page is as likely as any other."""
    stride = max(sum(map(len, ranges)) // _PLACES, _PAGES_AT_A_PLACE)
    before = 0
    for pages in ranges:
        for number in range(before // stride, (before + len(pages)) // stride + 1):
            # Not at even distances, which could match those of the process's own arrays.
            within = int(number * _GOLDEN_RATIO % 1 * (stride - _PAGES_AT_A_PLACE))
            start = number * stride + within - before
            if run := pages[max(start, 0) : max(start + _PAGES_AT_A_PLACE, 0)]:
                yield run
        before += len(pages)
