"""Tells a process's size from its OOM score, which is read without holding its memory.

The score counts in steps of up to 0.2% of the host's RAM and swap.
"""

import os
import time
from functools import cache
from typing import NamedTuple

from rankwatch.model.process import ProcessMemory
from rankwatch.sources.kernel_files import host_memory, read_file

NEVER_KILLED = -1000


class Score(NamedTuple):
    """Bounds on what a process has resident and in swap, with its oom_score_adj."""

    least: int
    most: int
    adjustment: int

    def bias(self, limit: int) -> int:
        """Returns what the OOM killer adds to its size at that limit."""
        return self.adjustment * limit // 1000


def score_of(pid: int) -> Score | None:
    """Returns None if it has gone."""
    if not (numbers := _read(pid)):
        return None
    score, adjustment = numbers
    low, high = score, score + 1
    if _is_shifted():
        # The kernel rounds towards zero.
        low, high = (3 * low + 1) // 2 - 1000 - (adjustment < 0), (3 * high + 1) // 2 - 1000
    step = _all_memory() // 1000
    least = (low - adjustment) * step if score else 0
    return Score(max(least, 0), max(high - adjustment, 1) * step, adjustment)


def estimate(pid: int, last: ProcessMemory | None) -> ProcessMemory | None:
    """Returns the last reading, with its anonymous memory changed as far as the score proves."""
    if not (score := score_of(pid)):
        return None
    last = last or ProcessMemory(0, 0, 0, 0, 0, 0)
    anon = max(last.anon, score.least - last.file - last.shmem - last.swap)
    anon = min(anon, score.most) if score.least else anon  # the lowest score has other reasons too
    return last.replace(time=time.monotonic_ns(), anon=anon)


def _read(pid: int) -> tuple[int, int] | None:
    score, adjustment = (read_file(f"/proc/{pid}/oom_score{end}", 16) for end in ("", "_adj"))
    return (int(score), int(adjustment)) if score and adjustment else None


@cache
def _is_shifted() -> bool:
    """Whether a process of no size scores 666, as since Linux 5.9, and not 0."""
    score, adjustment = _read(os.getpid()) or (0, NEVER_KILLED)
    return score >= (1000 + adjustment) * 2 // 3


@cache
def _all_memory() -> int:
    # Not MemTotal, which lxcfs replaces with a container's limit.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + host_memory().swap_total
