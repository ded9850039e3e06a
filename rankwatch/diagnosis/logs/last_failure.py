"""Picks the last failure out of a log that may hold restarts and several runs."""

import re
from bisect import bisect_left
from itertools import accumulate

from rankwatch.diagnosis.logs.clock import same_host, seconds_apart
from rankwatch.diagnosis.logs.errors import nature_of
from rankwatch.model.logs import Clue, Log, LogTraceback

# These start ranks and know them. The others, such as srun or a shell, may have started a launcher.
INNER = ("torchrun", "deepspeed", "mp.spawn", "Lightning", "Ray", "vLLM", "SGLang")
EXITS = ("failed", "blamed", "ended")
_ENDINGS = (*EXITS, "signalled", "crashed", "worker", "timeout", "cancelled", "evicted", "memory")
_PASTED = ("oom_kill", "trap", "watchdog")
# Each tells of a failure once, and then exits or starts over.
_CONCLUSIVE = ("torchrun", "deepspeed", "mp.spawn", "Lightning")
_PLACE_IN_ACCOUNT = {"failed": 1, "signalled": 1, "blamed": 2, "ended": 2}

# In weights of progress: a line counts 2, and a redrawn bar 1.
_SURVIVED = 2
_ANOTHER_RUN = 4
_LINES_OF_A_MESSAGE = 12
_ONE_TEARDOWN = 300
_LONGEST_TIMEOUT = 3600
_AT_EXIT = re.compile(r"wandb:|Warning|warn|^\W*$|^\s|frame #|\[W\d|NCCL|╭|│|╰")


class Episode:
    """The part of a log that tells of one failure."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._offsets = [each.start for each in log.progress]
        self._totals = [0, *accumulate(each.weight for each in log.progress)]
        self._starts = [each.start for each in log.clues if each.kind == "start"]
        self._hosts = {each.pid: each.host for each in log.clues if each.pid and each.host}
        self._summarised = {each.pid for each in log.clues if each.kind in ("blamed", "ended")}
        self._several_hosts = len({each.host for each in log.clues if each.host}) > 1
        self._certain = [
            each.start for each in log.clues if each.kind in _ENDINGS and not each.survivable
        ]
        self._last_raised = [each for each in log.tracebacks if each.reach != "aside"][-1:]
        self.endings = self._last_endings()
        first, last = (self.endings[0].start, self.endings[-1].end) if self.endings else (0, 0)
        earlier = [each.end for each in log.clues if each.kind in _ENDINGS and each.end <= first]
        self.start = max([0, *earlier[-1:], *(each for each in self._starts if each < first)])
        self.end = _next(self._starts, last, len(log.text))
        self.went_on = self.progress(last, len(log.text)) >= _ANOTHER_RUN
        self.clues = [
            each
            for each in log.clues
            if self.start <= each.start < self.end
            and (each.kind not in _ENDINGS or first <= each.start < last)
        ]
        self.tracebacks = [each for each in log.tracebacks if self.start <= each.start < self.end]

    def progress(self, start: int, end: int) -> int:
        low, high = bisect_left(self._offsets, start), bisect_left(self._offsets, end)
        return max(self._totals[high] - self._totals[low], 0)

    def progress_after(self, position: int) -> int:
        """Until the next death that is beyond doubt, or the end of the run."""
        end = len(self.log.text)
        return self.progress(
            position, min(_next(self._starts, position, end), _next(self._certain, position, end))
        )

    def of_kind(self, *kinds: str) -> list[Clue]:
        return [each for each in self.clues if each.kind in kinds]

    def _last_endings(self) -> list[Clue]:
        endings = [
            each
            for each in self.log.clues
            if each.kind in _ENDINGS
            and not (each.survivable and self.progress_after(each.end) >= _ANOTHER_RUN)
        ]
        endings += [
            Clue("Python", "ended", each.start, each.end, each.exception.type, code=1)
            for each in self._last_raised
            if self._ends_its_run(each)
        ]
        # A pasted kernel log is evidence, unless it is all there is.
        endings = endings or [each for each in self.log.clues if each.kind in _PASTED][-1:]
        endings.sort(key=lambda each: each.start)
        kept: list[Clue] = endings[-1:]
        accounts: dict[tuple[str, str], Clue] = {}
        slots: set[tuple[str, str, int | None]] = set()
        for earlier in reversed(endings[:-1]):
            later = kept[-1]
            accounts[later.source, later.kind] = later
            slots.add((later.source, later.kind, later.rank))
            again = (
                earlier.rank is not None and (earlier.source, earlier.kind, earlier.rank) in slots
            )
            if self._time_passed(earlier, later):
                break
            if (again and earlier.kind in EXITS) or any(
                self._is_another_account(earlier, each) for each in accounts.values()
            ):
                return _without_aftermath(kept[::-1])
            kept.append(earlier)
        return kept[::-1]

    def _ends_its_run(self, traceback: LogTraceback) -> bool:
        """Whether it is a failure even with no launcher's word for it."""
        if traceback.reach == "below" or nature_of(traceback) == "relayed":
            return False
        end = _next(self._starts, traceback.end, len(self.log.text))
        if _next(self._certain, traceback.start, end) < end:
            return False  # the launcher has the last word
        following = self.log.text[traceback.end : min(end, traceback.end + (1 << 16))].split("\n")
        lines = sum(not _AT_EXIT.search(each) for each in following[1:])
        allowed = _LINES_OF_A_MESSAGE if traceback.reach == "top" or traceback.stack else 0
        return lines <= allowed and self.progress(traceback.end, end) < _SURVIVED

    def _time_passed(self, earlier: Clue, later: Clue) -> bool:
        apart = seconds_apart(earlier.stamp, later.stamp)
        if earlier.kind == "cancelled" and apart is not None:
            return apart > _ONE_TEARDOWN  # a job may train on through its grace period
        if _next(self._starts, earlier.end, later.start) < later.start:
            return True
        went_on = self.progress(earlier.end, later.start) >= _ANOTHER_RUN
        return went_on or (apart or 0) > _LONGEST_TIMEOUT

    def _is_another_account(self, earlier: Clue, later: Clue) -> bool:
        """Whether a launcher had finished with one failure before `later` was written."""
        if earlier.kind not in _PLACE_IN_ACCOUNT or later.kind not in _PLACE_IN_ACCOUNT:
            return False
        if earlier.source != later.source:
            if later.source == "Python":
                return earlier.source in _CONCLUSIVE and not self._is_a_consequence(later)
            if _is_a_childs_signal(later):  # a launcher that has told of a failure exits
                return earlier.source in _CONCLUSIVE
            if earlier.source == "shell":  # perhaps a rank's wrapper script
                return later.source in _CONCLUSIVE and earlier.signal != later.signal
            concluded = earlier.source in (*_CONCLUSIVE, "mpirun", "MPICH", "subprocess")
            return concluded and not earlier.survivable and later.source in _CONCLUSIVE
        if earlier.kind == later.kind:
            # torchrun tells of its signal twice, the second time with its pid.
            repeats = earlier.kind != "ended" and not (earlier.kind == "signalled" and later.pid)
        else:
            places = _PLACE_IN_ACCOUNT[earlier.kind], _PLACE_IN_ACCOUNT[later.kind]
            summarised = earlier.kind == "failed" and earlier.pid in self._summarised
            repeats = places[0] > places[1] or places[1] == 1 or (places[0] == 1 and not summarised)
        return repeats and not self._on_different_nodes(earlier, later)

    def _is_a_consequence(self, ending: Clue) -> bool:
        raised = self._last_raised
        return any(each.start == ending.start and nature_of(each) != "own" for each in raised)

    def _on_different_nodes(self, one: Clue, other: Clue) -> bool:
        same = same_host(*(each.host or self._hosts.get(each.pid or 0) for each in (one, other)))
        if same is not None:
            return not same
        at_once = (seconds_apart(one.stamp, other.stamp) or 0) <= _ONE_TEARDOWN
        return (
            self._several_hosts
            and at_once
            and (one.reporter is None or one.reporter != other.reporter)
        )


def _next(positions: list[int], start: int, default: int) -> int:
    index = bisect_left(positions, start)
    return min(positions[index], default) if index < len(positions) else default


def _is_a_childs_signal(clue: Clue) -> bool:
    return clue.source == "subprocess" and clue.code is None


def _without_aftermath(endings: list[Clue]) -> list[Clue]:
    """What srun or a shell wrote right after the previous failure belongs to that one."""
    for index, each in enumerate(endings):
        if each.source not in ("srun", "Slurm", "shell", "subprocess", "pdsh", "mpirun", "MPICH"):
            return endings[index:]
        if "reason" in each.facts or _is_a_childs_signal(each):
            return endings[index:]
    return endings
