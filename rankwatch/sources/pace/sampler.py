"""Samples all ranks of a job at random moments, for one interval after another. Blocks."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING

from rankwatch.model.pace import (
    COLLECTING,
    RUNNING,
    WAITING,
    Activity,
    CpuUse,
    Details,
    Interval,
    RankTime,
)
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.record import Record
from rankwatch.model.report import Frame
from rankwatch.model.text import is_library
from rankwatch.sources.pace.states import ProcessStates

if TYPE_CHECKING:
    from rankwatch.sources.pace.cpu import CpuMeter

ROUNDS, ROUNDS_IN_A_PROFILE = 32, 100
# Seconds of CPU that an interval's rounds may take, for up to 8 ranks. A slow machine gets fewer.
_COST, _COST_IN_A_PROFILE = 0.004, 0.08
_ROUNDS_A_BUFFER = 40
_ROUNDS_A_WORKER = 3
_WORKERS = 4
_OUTER_FRAMES = 4
_MOST_INTERVALS_OPEN = 64
_DELAYED = 0.05
_TRANSFER = re.compile(
    r"/(pipelining|runtime/pipe|pipeline_parallel)/"
    r"|distributed_c10d\.py (i?send|i?recv|batch_isend)"
)


class Order(Record):
    """What to sample in the next interval."""

    callers: dict[int, int]  # each rank's thread that calls collectives, if that is known
    profiled: list[int] = []  # ranks
    workers: dict[int, list[ProcessKey]] = {}
    pids: list[int] = []  # of the whole job


class PaceSampler:
    def __init__(
        self,
        keys: dict[int, ProcessKey],
        seconds: float,
        phase_of: Callable[[list[Frame]], str | None],
    ) -> None:
        self._keys, self._seconds, self._phase_of = keys, seconds, phase_of
        self._ranks: dict[int, ProcessStates] = {}
        self._workers: dict[ProcessKey, ProcessStates] = {}
        self._taken = self._reopen_at = 0
        self._last_use: CpuUse | None = None

    def take(self, order: Order) -> Interval | None:
        """Returns the next interval. None if a rank could not be read."""
        start = time.monotonic()
        try:
            # Libraries and threads come late in a start-up, and seldom after it.
            if self._taken >= self._reopen_at:
                for rank, key in self._keys.items():
                    caller = order.callers.get(rank, 0)
                    if rank not in self._ranks or not self._ranks[rank].is_current(caller):
                        self._reopen(rank, ProcessStates(key, caller))
                self._reopen_at = self._taken + min(2 * self._taken + 2, _MOST_INTERVALS_OPEN)
            self._taken += 1
            return self._sample(order)
        except OSError:
            self.close()
            self._reopen_at = 0
            time.sleep(max(start + self._seconds - time.monotonic(), 0))
            return None

    def close(self) -> None:
        for each in (*self._ranks.values(), *self._workers.values()):
            each.close()
        self._ranks, self._workers = {}, {}

    def _reopen(self, rank: int, new: ProcessStates) -> None:
        if old := self._ranks.get(rank):
            old, new = (new, old) if old.is_whole and not new.is_whole else (old, new)
            old.close()
        self._ranks[rank] = new

    def _sample(self, order: Order) -> Interval:
        wanted = ROUNDS_IN_A_PROFILE if order.profiled else ROUNDS
        cost = (_COST_IN_A_PROFILE if order.profiled else _COST) * max(len(self._ranks) / 8, 1)
        profiler = _Profiler(self._phase_of, self._ranks, self._open_workers(order), order)
        meters = {rank: self._meter(rank, order) for rank in order.profiled}
        for each in self._ranks.values():
            each.begin(wanted / self._seconds)
        counts: Counter[tuple[int, str]] = Counter()
        start, used, rounds, all_asleep = time.monotonic_ns(), time.thread_time(), 0, 0
        while time.monotonic_ns() - start < self._seconds * SECOND:
            states = {rank: each.sample(rank in meters) for rank, each in self._ranks.items()}
            profiler.add(states)
            counts.update(states.items())
            rounds, all_asleep = rounds + 1, all_asleep + (set(states.values()) == {WAITING})
            for each in () if rounds % _ROUNDS_A_BUFFER else self._ranks.values():
                each.collect_spins()
            # The first round is the dearest, so a single one says little.
            affordable = cost * max(rounds, wanted // 4) / max(time.thread_time() - used, 1e-9)
            # At random, since even moments could keep in step with the job.
            jitter = 0.2 + 1.6 * os.urandom(1)[0] / 255  # `random` would take 0.2 MB
            time.sleep(jitter * self._seconds / max(min(wanted, affordable), wanted / 4))
        times = {}
        for rank, each in self._ranks.items():
            asleep, running = counts[rank, WAITING] / rounds, counts[rank, RUNNING] / rounds
            waiting = asleep + running * each.spinning_share()
            times[rank] = RankTime(round(waiting, 3), round(asleep, 3))
        interval = Interval(start, time.monotonic_ns(), rounds, times, all_asleep / rounds)
        interval.is_rough = any(each.has_guessed for each in self._ranks.values())
        uses = {rank: use for rank, meter in meters.items() if (use := meter.finish(order.pids))}
        self._last_use = uses.get(order.profiled[0]) if order.profiled else None
        return interval.replace(details=profiler.details(uses)) if order.profiled else interval

    def _open_workers(self, order: Order) -> list[ProcessStates]:
        """Returns some workers of the first profiled rank, and lets go of all others."""
        keys = order.workers.get(order.profiled[0], [])[-_WORKERS:] if order.profiled else []
        for key in self._workers.keys() - keys:
            self._workers.pop(key).close()
        for key in set(keys) - self._workers.keys():
            with contextlib.suppress(OSError):
                self._workers[key] = ProcessStates(key)
        return list(self._workers.values())

    def _meter(self, rank: int, order: Order) -> "CpuMeter":
        from rankwatch.sources.pace.cpu import CpuMeter  # late, since psutil takes memory

        last = self._last_use if rank == order.profiled[0] else None
        seek_rival = bool(last and last.delayed >= _DELAYED and not last.rival)
        workers = [key.pid for key in order.workers.get(rank, [])]
        return CpuMeter(self._keys[rank].pid, self._ranks[rank].threads, workers, seek_rival)


class _Profiler:
    """Adds Python stacks to the samples of the profiled ranks, and samples their workers."""

    def __init__(
        self,
        phase_of: Callable[[list[Frame]], str | None],
        ranks: dict[int, ProcessStates],
        workers: list[ProcessStates],
        order: Order,
    ) -> None:
        self._phase_of, self._ranks, self._workers = phase_of, ranks, cycle(workers)
        self._samples: dict[int, list[int]] = {rank: [] for rank in order.profiled}
        self._of_workers: list[int] = []
        self._activities: list[Activity] = []
        self._by_stack: dict[tuple[object, ...], int] = {}
        self._rounds = 0

    def add(self, states: dict[int, str]) -> None:
        for rank, samples in self._samples.items():
            samples.append(self._number(self._ranks[rank], states[rank]))
        self._rounds += 1
        if not self._rounds % _ROUNDS_A_WORKER and (worker := next(self._workers, None)):
            with contextlib.suppress(OSError):  # workers end with each epoch
                self._of_workers.append(self._number(worker, worker.sample(in_detail=True)))

    def details(self, cpu: dict[int, CpuUse]) -> Details:
        return Details(self._activities, self._samples, self._of_workers, cpu)

    def _number(self, process: ProcessStates, state: str) -> int:
        stacks = process.stacks
        if stacks and state != WAITING and stacks.is_collecting():
            state = COLLECTING
        stack = stacks.frames() if stacks else []
        key = state, *((each.file, each.line) for each in stack)
        if key not in self._by_stack:
            is_transfer = any(_TRANSFER.search(f"{at.file} {at.function}") for at in stack)
            activity = Activity(state, self._phase_of(stack), _telling(stack), is_transfer)
            if activity not in self._activities:
                self._activities.append(activity)
            self._by_stack[key] = self._activities.index(activity)
        return self._by_stack[key]


def _telling(stack: list[Frame]) -> list[Frame]:
    """Returns the user's frames. A framework's own command has none, except for its entry point."""
    own = [each for each in stack if not is_library(each.file) and each.file.endswith(".py")]
    return own[:1] + own[1:][-_OUTER_FRAMES:] if own else stack[:1]
