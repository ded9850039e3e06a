"""Keeps the store up to date from a thread of its own, so that a slow disk delays nothing."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from rankwatch.daemon.feed import Feed
from rankwatch.daemon.snapshot import snapshot
from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.listings import EventRow
from rankwatch.model.signature import command_signature
from rankwatch.store import Store

T = TypeVar("T")
log = logging.getLogger(__name__)

# One death brings a burst of events; they are saved together.
SAVE_DELAY = 0.2
RETRY_DELAY = 10.0
MAX_UNSAVED = 1000


class Archive:
    def __init__(self, store: Store | None) -> None:
        self.unsaved: dict[str, JobEvidence] = {}
        self.problem: str | None = None
        self.feed = Feed(store)
        self._store = store
        self._events_written: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "store")
        self._changed: dict[str, None] = {}  # in order, so that a run is saved before the next
        self._to_recall: set[str] = set()
        self._writing = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None

    @property
    def folder(self) -> str | None:
        return os.path.dirname(self._store.path) if self._store else None

    @property
    def is_writing(self) -> bool:
        return self._writing.locked()

    def save(self, job: JobEvidence) -> None:
        if not self._store or job.tentative or job.discarded:
            return
        self.unsaved[job.id] = job
        self._changed[job.id] = None
        if len(self.unsaved) > MAX_UNSAVED and self.problem:
            self._changed.pop(self.unsaved.pop(next(iter(self.unsaved))).id, None)
        self._timer = self._timer or asyncio.create_task(self._save_soon())

    def discard(self, job: JobEvidence) -> None:
        self.unsaved.pop(job.id, None)
        self._to_recall.discard(job.id)
        self._changed.pop(job.id, None)
        if self._store:
            self._thread.submit(self._store.delete, job.id)

    def add_event(self, job: JobEvidence, event: EventRow) -> EventRow:
        """Returns it with its cursor."""
        event = self.feed.add(job, event)
        if self._store:
            # At once, so that a question to the store finds it. The timer is for another try.
            last = self._events_written
            if not last or last.running() or last.done():
                self._events_written = self._thread.submit(self._write_events)
            self._timer = self._timer or asyncio.create_task(self._save_soon())
        return event

    def recall(self, job: JobEvidence) -> None:
        """The job's earlier deaths are looked up before it is next saved."""
        if self._store:
            self._to_recall.add(job.id)

    async def flush(self) -> None:
        async with self._writing:
            await self._flush_events()
            for job_id in list(self._changed):
                if job_id in self._changed:
                    await self._write(self.unsaved[job_id])

    async def consult(self, question: Callable[[Store | None], T], deadline: float) -> T:
        asked = asyncio.get_running_loop().run_in_executor(self._thread, question, self._store)
        try:
            return await asyncio.wait_for(asked, deadline)
        except asyncio.TimeoutError:
            raise Unreachable(f"the store did not answer within {deadline:g} s") from None

    def with_unsaved(self, live: Iterable[JobEvidence]) -> Iterable[JobEvidence]:
        return {**self.unsaved, **{job.id: job for job in live}}.values()

    async def _save_soon(self) -> None:
        try:
            while self._changed or self.feed.unsaved():
                await asyncio.sleep(RETRY_DELAY if self.problem else SAVE_DELAY)
                await self.flush()
        finally:
            self._timer = None

    async def _flush_events(self) -> None:
        if not self._store or not self.feed.unsaved():
            return
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._write_events)
        except Unreachable as error:
            self._note_problem(error)
        else:
            self.problem = None

    def _write_events(self) -> None:
        """In the store's thread."""
        if self._store and (entries := self.feed.unsaved()):
            self._store.add_events(entries)
            for entry in entries:
                entry.saved = True

    def _note_problem(self, error: Unreachable) -> None:
        if str(error) != self.problem:
            log.warning("%s; answering from memory until that changes", error)
        self.problem = str(error)

    async def _write(self, job: JobEvidence) -> None:
        assert self._store
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        self._changed.pop(job.id, None)
        try:
            signature = command_signature(job)
            if signature and job.id in self._to_recall:
                self._to_recall.discard(job.id)
                job.earlier_deaths = await in_thread(self._store.deaths, signature, job.id)
            if not job.discarded:
                job.saved_at = time.time_ns()
                current = snapshot(job)
                await in_thread(
                    self._store.save, current, job.to_dict(), current.processes, signature
                )
        except Unreachable as error:
            self._note_problem(error)
            if job.id in self.unsaved:
                self._changed[job.id] = None
            return
        except Exception:
            log.exception("cannot save job %s", job.id)
        self.problem = None
        if job.id not in self._changed:
            self.unsaved.pop(job.id, None)
