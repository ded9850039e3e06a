"""Sizes the probes' maps for the machine. The sources declare what the smallest one needs."""

import re
from functools import cache

from rankwatch.model.messages import msg
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable

_LRU = 9
# Each CPU takes this many entries of an LRU map for itself, if need be by evicting live ones.
_HELD_BY_EACH_CPU = 128
_FOR_EACH_CPU = {
    "watched": 128,
    "interpreters": 128,
    "outputs": 2,
    "heartbeats": 1,
    "call_sites": 1,
}


def entries_for(name: str, kind: int, declared: int) -> int:
    more = _HELD_BY_EACH_CPU if kind == _LRU else _FOR_EACH_CPU.get(name, 0)
    return declared + more * possible_cpus()


@cache
def possible_cpus() -> int:
    listed = re.findall(rb"\d+", proc.read_file("/sys/devices/system/cpu/possible") or b"")
    if not listed:
        raise TierUnavailable(msg("/sys is not mounted"))
    return int(listed[-1]) + 1
