"""Keeps a thread for each job of several ranks, which samples how they spend their time."""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Collection
from queue import SimpleQueue

from rankwatch.diagnosis.activity import phase_of
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import Apply, PaceSampled
from rankwatch.model.pace import Interval, Profile
from rankwatch.model.process import ProcessKey
from rankwatch.model.redaction import is_closed
from rankwatch.model.report import Frame
from rankwatch.model.settings import Settings
from rankwatch.sources.pace.sampler import Order, PaceSampler

# A job can block its thread for ever, so each has its own, and counts against these until it ends.
MAX_JOBS, MAX_JOBS_OF_A_USER = 32, 8
MAX_RANKS = 64


class PaceCollector:
    def __init__(
        self, settings: Settings, apply: Apply, profile_of: Callable[[str], Profile | None]
    ) -> None:
        self._settings, self._apply, self._profile_of = settings, apply, profile_of
        self._threads: dict[str, tuple[int, threading.Thread]] = {}  # by job, with its owner

    def on_tick(self, jobs: Collection[JobEvidence]) -> None:
        self._threads = {job: each for job, each in self._threads.items() if each[1].is_alive()}
        for job in jobs if self._settings.slow_ranks else ():
            if job.id in self._threads or not (keys := _ranks_to_sample(job)):
                continue
            owners = Counter(owner for owner, _ in self._threads.values())
            if owners.total() < MAX_JOBS and owners[job.owner] < MAX_JOBS_OF_A_USER:
                arguments = asyncio.get_running_loop(), job, keys, self._order(job)
                thread = threading.Thread(None, self._sample, "pace", arguments, daemon=True)
                thread.start()
                self._threads[job.id] = job.owner, thread

    def _sample(
        self,
        loop: asyncio.AbstractEventLoop,
        job: JobEvidence,
        keys: dict[int, ProcessKey],
        order: Order | None,
    ) -> None:
        """Run in the job's thread, which leaves the evidence to the event loop."""
        orders: SimpleQueue[Order | None] = SimpleQueue()

        def hand_over(interval: Interval | None) -> None:
            goes_on = _ranks_to_sample(job) == keys
            self._apply([PaceSampled(job, keys, interval)] if goes_on else [])
            orders.put(self._order(job) if goes_on else None)

        with contextlib.closing(PaceSampler(keys, self._settings.pace_seconds, _phase)) as sampler:
            while order:
                interval = sampler.take(order)
                try:
                    loop.call_soon_threadsafe(hand_over, interval)
                except RuntimeError:  # the daemon is stopping
                    return
                order = orders.get()

    def _order(self, job: JobEvidence) -> Order:
        ranks = {rank.seat.values.rank: rank for rank in job.living_ranks if rank.seat}
        order = Order({n: rank.heartbeat.caller for n, rank in ranks.items() if rank.heartbeat})
        if profile := self._profile_of(job.id):
            order.profiled = [n for n in (profile.ranks[0], profile.peer) if n is not None]
            order.pids = [key.pid for key, member in job.members.items() if member.alive]
            for number in ranks.keys() & order.profiled:
                order.workers[number] = [
                    each.key
                    for each in job.seated(ranks[number].seat)
                    if each.role == "worker" and each.alive and not is_closed(job, each.process)
                ]
        return order


def _ranks_to_sample(job: JobEvidence) -> dict[int, ProcessKey]:
    """Return all of the job's ranks here, or none: they are compared only while all run."""
    if job.tentative or job.ended or job.discarded or not job.launcher:
        return {}
    ranks = job.current_ranks
    communicates = "torch" in job.frameworks or any(rank.heartbeat for rank in ranks)
    if not communicates or len(ranks) > MAX_RANKS or (len(ranks) < 2 and not job.spans_nodes):
        return {}
    if any(not rank.alive or rank.doomed_at or is_closed(job, rank.process) for rank in ranks):
        return {}
    return {rank.seat.values.rank: rank.key for rank in ranks if rank.seat}


def _phase(stack: list[Frame]) -> str | None:
    phase = phase_of(stack)
    return phase.name if phase else None
