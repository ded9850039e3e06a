"""Feeds the sources' events to the tracker, and carries out the tracker's requests."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rankwatch.daemon.archive import Archive
from rankwatch.model.events import Described, Event
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.adoption import running_trees
from rankwatch.sources.base import Interest
from rankwatch.sources.kernel_log import KernelLog
from rankwatch.sources.node import follow_clock_steps, this_node
from rankwatch.sources.sampler import Sampler
from rankwatch.sources.tiers import open_source
from rankwatch.tracking.launchers import KEPT_VARIABLES, RANK_MARKERS
from rankwatch.tracking.requests import Describe, Discard, NameUser, Request, Save, Unwatch, Watch
from rankwatch.tracking.tracker import Tracker

T = TypeVar("T")
log = logging.getLogger(__name__)

SAMPLE_INTERVAL = 1.0
CHECKPOINT_INTERVAL = 60.0
READ_DEADLINE = 5.0
ADOPTION_DEADLINE = 30.0
# How long an answer waits for a user's name or a launcher's command line.
SETTLE_DEADLINE = 0.25
MAX_READS_TO_SETTLE = 8


class Engine:
    """Watches the whole node, or only `top` and the commands that it is handed."""

    def __init__(
        self, archive: Archive, *, whole_node: bool, top: ProcessKey | None, tier: str | None
    ) -> None:
        self.archive = archive
        self.top = top
        self._interest = Interest(KEPT_VARIABLES, RANK_MARKERS, whole_node)
        self._source, reason = open_source(self._interest, tier)
        self.node = this_node(self._source.tier, reason)
        self.tracker = Tracker(self.node, top)
        self._sampler = Sampler()
        self._kernel_log = None
        with contextlib.suppress(OSError):
            self._kernel_log = KernelLog()

        self._threads = ThreadPoolExecutor(8, "reader")
        self._tasks: set[asyncio.Task[None]] = set()
        self._lookups: set[asyncio.Task[None]] = set()
        self._user_names: dict[int, asyncio.Future[str]] = {}
        self._unmeasured: set[ProcessKey] = set()
        self._has_jobs = asyncio.Event()
        self._progress = asyncio.Event()
        self._lost = 0

        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source.fileno(), self.pump)
        if self._kernel_log:
            self._loop.add_reader(self._kernel_log.fileno(), self.pump)
        self.spawn(self._sample_forever())

    def pump(self) -> bool:
        """Whether there were events."""
        events = self._source.read() + (self._kernel_log.read() if self._kernel_log else [])
        if events:
            follow_clock_steps(self.node)
            self.apply(events)
        return bool(events)

    def apply(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                self.carry_out(self.tracker.apply(event))
            except Exception:
                log.exception("dropped a %s event", type(event).__name__)

    def carry_out(self, requests: list[Request]) -> None:
        for request in requests:
            match request:
                case Watch():
                    self._watch(request)
                case Unwatch():
                    self._source.unwatch(request.key)
                case Describe():
                    self._look_up(self._describe(request.key))
                case NameUser() if request.uid not in request.job.user_names:
                    self._name_user(request.job, request.uid)
                case Save():
                    self.archive.save(request.job)
                    self._progress.set()
                case Discard():
                    self.archive.discard(request.job)
                    self._progress.set()
        if self.tracker.jobs:
            self._has_jobs.set()

    async def settle(self) -> None:
        """Takes in everything that has happened so far."""
        for _ in range(MAX_READS_TO_SETTLE):
            if not self.pump():
                break
        if self._lookups:
            await asyncio.wait(self._lookups, timeout=SETTLE_DEADLINE)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Checked whenever a job changes."""
        while not condition():
            self._progress.clear()
            await self._progress.wait()

    async def adopt(self) -> None:
        roots = {self.top} if self.top else set()
        if self.top:
            self._source.watch(self.top, descendants=True)
        # The second scan finds what was forked before the first one's processes were watched.
        for _ in range(2):
            self.pump()
            members = {key for job in self.tracker.jobs.values() for key in job.members}
            roots |= {key for key in members if self.tracker.follows(key)}
            found = await self.off_loop(ADOPTION_DEADLINE, running_trees, self._interest, roots)
            self.pump()
            for event in found or []:
                if self.top:
                    self._source.watch(event.process.key, descendants=True)
                if proc.is_alive(event.process.key):
                    self.apply([event])

    async def off_loop(
        self, deadline: float, read: Callable[..., T], *arguments: object
    ) -> T | None:
        """None when it did not return in time."""
        try:
            return await asyncio.wait_for(
                self._loop.run_in_executor(self._threads, read, *arguments), deadline
            )
        except asyncio.TimeoutError:
            log.warning("%s did not return within %g s", read.__name__, deadline)
            return None

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop(self) -> None:
        await self.settle()
        for job in self.tracker.jobs.values():
            if not job.ended:
                self.archive.save(job)
        await asyncio.wait([self.spawn(self.archive.flush())], timeout=READ_DEADLINE)

    def _watch(self, request: Watch) -> None:
        self._source.watch(request.key, request.descendants)
        self._loop.call_soon(self.pump)
        # A rank can die within its first second, and its finding should have a cgroup too.
        if not self._unmeasured:
            self._look_up(self._measure_newcomers())
        self._unmeasured.add(request.key)

    def _look_up(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.spawn(work)
        self._lookups.add(task)
        task.add_done_callback(self._lookups.discard)

    async def _describe(self, key: ProcessKey) -> None:
        command = await self.off_loop(READ_DEADLINE, proc.command, key.pid)
        if command and proc.is_alive(key):
            self.apply([Described(key, command)])

    def _name_user(self, job: JobEvidence, uid: int) -> None:
        if uid not in self._user_names:
            self._user_names[uid] = self._loop.run_in_executor(self._threads, proc.user_name, uid)
        name = self._user_names[uid]
        job.user_names[uid] = name.result() if name.done() else str(uid)

        async def enter_name() -> None:
            job.user_names[uid] = await name
            if job.id in self.tracker.jobs:
                self.archive.save(job)

        if not name.done():
            self._look_up(enter_name())

    async def _measure_newcomers(self) -> None:
        keys, self._unmeasured = list(self._unmeasured), set()
        self.apply(await self.off_loop(READ_DEADLINE, self._sampler.sample, keys) or [])

    async def _sample_forever(self) -> None:
        checkpoint = time.monotonic()
        while await self._has_jobs.wait():
            await asyncio.sleep(SAMPLE_INTERVAL)
            try:
                await self._sample()
                await self._repair_losses()
            except Exception:
                log.exception("a round of sampling failed")
            self.carry_out(self.tracker.advance(time.monotonic_ns()))
            if time.monotonic() - checkpoint > CHECKPOINT_INTERVAL:
                checkpoint = time.monotonic()
                self.carry_out([Save(job) for job in self.tracker.jobs.values() if not job.ended])
            if not self.tracker.jobs:
                self._has_jobs.clear()

    async def _sample(self) -> None:
        keys = {
            member.key
            for job in self.tracker.jobs.values()
            for member in job.with_role("rank", "wrapper", "launcher")
            if member.alive
        }
        measured = await self.off_loop(READ_DEADLINE, self._sampler.sample, list(keys))
        self.apply(measured or [])
        # If one of the rest has gone and its exit was missed, this yields the exit.
        for key in keys - {event.key for event in measured or []}:
            if not proc.is_alive(key):
                self._source.watch(key, descendants=False)
                self._loop.call_soon(self.pump)

    async def _repair_losses(self) -> None:
        lost = self._source.lost()
        if lost > self._lost:
            log.warning("%d events were lost; reading /proc again", lost - self._lost)
            self._lost = lost
            for job in self.tracker.jobs.values():
                for member in job.with_role("worker"):
                    if member.alive:
                        self._source.watch(member.key, descendants=True)
            await self.adopt()
