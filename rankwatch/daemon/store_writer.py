"""Saves jobs and events from one thread, and holds them in memory while the store fails."""

import asyncio
import contextlib
import logging
import os
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from rankwatch.daemon.earlier_deaths import EarlierDeaths, read_deaths
from rankwatch.daemon.feed import Feed
from rankwatch.daemon.note_writer import NoteWriter
from rankwatch.daemon.timed_thread import StoreThread
from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.feed import Position
from rankwatch.model.job_events import Apply, Saved
from rankwatch.model.listings import EventRow
from rankwatch.model.report import Report
from rankwatch.model.settings import Settings
from rankwatch.model.signature import command_signature
from rankwatch.query import safe_diagnosis
from rankwatch.query.reports import Snapshot
from rankwatch.query.snapshot import snapshot
from rankwatch.store import Locked, Replaced, Store, WholeJob

T = TypeVar("T")

log = logging.getLogger(__name__)

# One death brings a burst of events; they are saved together.
SAVE_DELAY = 0.2
# A write that failed is tried again after the first; if tries are costly, after up to the second.
FIRST_RETRY_DELAY = 1.0
RETRY_DELAY = 10.0
PAUSE_PER_SECOND_FAILED = 50
# The store's share of a job's start, and again of `run`'s exit. A lock is known as one sooner.
JOB_WAIT = 0.4
LOCK_WAIT = 0.12
LAST_LOCK_WAIT = 3.0
NOTE_WAIT = 0.2
_POLL_INTERVAL = 0.02
# A large job takes long to diagnose, and changes all the time while it starts or ends.
PAUSE_PER_SECOND_SPENT = 4
JOBS_IN_A_TRANSACTION = 32
# At a stretch; then events and questions get their turn.
SECONDS_TO_PREPARE_A_TRANSACTION = 0.001
_WAITING_PER_GROWTH = 8
# Each waits for the answers under way, but not for ever on a node where people poll.
WAIT_FOR_ANSWERS = 0.05
MAX_UNSAVED = 1000
MAX_UNSAVED_IN_A_BURST = 5000
STUCK_AFTER = 5.0
PRUNE_INTERVAL = 3600.0


class StoreWriter:
    """Writes changed jobs and new events to the store in batches.

    With `open_later` it does not touch the store until `open` is called.
    """

    def __init__(self, store: Store | None, open_later: bool = False) -> None:
        self.unsaved: dict[str, JobEvidence] = {}
        self.dropped_jobs = 0
        self.recoveries = 0
        self.replacements: list[str] = []  # what was said of each damaged store
        self.notes = NoteWriter(store)
        self.feed = _feed_from_now() if open_later else Feed(store)
        self.apply: Apply = lambda events: None  # the engine puts its own here
        self.written = asyncio.Event()  # replaced each time, so that nobody has to clear it
        self._store = store
        self._failure: str | None = None
        self._is_locked = False
        self._events_written: Future[None] | None = None
        self._thread = StoreThread()
        self._changed: dict[str, None] = {}  # a set that keeps its order
        self._to_note: set[str] = set()  # unsaved, and changed since their notes were left
        self._prepared: dict[str, WholeJob] = {}  # for the next transaction
        self._reports: dict[str, Report] = {}  # on ended jobs, until they change or are let go
        self._last_write: dict[str, asyncio.Future[None]] = {}  # by job, while it is under way
        self._deaths = EarlierDeaths()
        self._writing = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None
        self._seconds_spent = 0.0
        self._answers: set[asyncio.Future[None]] = set()  # under way

    @classmethod
    def for_folder(cls, folder: str, limits: Settings | None) -> "StoreWriter":
        """Return the writer of a watcher. Its store is still to be opened."""
        store = Store(folder, create=True, limits=limits, open_later=True, lock_wait=LOCK_WAIT)
        return cls(store, open_later=True)

    async def open(self, deadline: float, lock_deadline: float) -> BaseException | None:
        """Open the store, and return what kept it from that. Every later use tries again."""
        opening = self._thread.start(self._open, time.monotonic() + lock_deadline)
        opening.add_done_callback(self._after_open)
        await asyncio.wait([opening], timeout=deadline)
        if not opening.done():
            return None
        if error := opening.exception():
            return error
        self.feed = opening.result()
        return None

    @property
    def folder(self) -> str | None:
        """None while it has not answered, since a use of it could block."""
        is_known = self._store and self._store.was_reached
        return os.path.dirname(self._store.path) if self._store and is_known else None

    @property
    def set_aside(self) -> list[str]:
        return list(self._store.set_aside) if self._store else []

    @property
    def is_writing(self) -> bool:
        return bool(self._last_write)

    @property
    def problem(self) -> str | None:
        if self._store and (seconds := self._thread.seconds_held) > STUCK_AFTER:
            return f"the store {self._store.path} has not answered for {seconds:.0f} s"
        return self._failure

    def report_on(self, job: JobEvidence, afresh: bool = False) -> Report:
        """Return the job's report. Unless `afresh`, an ended job is diagnosed once per change."""
        self.apply(self._deaths.take(job))
        if not afresh and job.id in self._reports:
            return self._reports[job.id]
        report = safe_diagnosis.report_on(job)
        if not job.tentative and not job.discarded:
            self._deaths.add(job, report)
        if job.ended:
            if job.id not in self._reports:
                weakref.finalize(job, self._reports.pop, job.id, None).atexit = False
            self._reports[job.id] = report
        return report

    def save(self, job: JobEvidence) -> None:
        self._reports.pop(job.id, None)
        if not self._store or job.tentative or job.discarded:
            return
        self.unsaved[job.id] = job
        self._changed[job.id] = None
        self._to_note.add(job.id)
        if len(self.unsaved) > (MAX_UNSAVED if self.problem else MAX_UNSAVED_IN_A_BURST):
            self._drop_one()
        self._write_soon()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Hold back the saving of other jobs, behind which each step of an answer would queue."""
        given = asyncio.get_running_loop().create_future()
        self._answers.add(given)
        try:
            yield
        finally:
            self._answers.remove(given)
            given.set_result(None)

    async def save_answered(
        self, answered: list[tuple[JobEvidence, Snapshot]], deadline: float
    ) -> None:
        """Save jobs before their answer is given, unless the store is in trouble."""
        if self.problem or self._thread.seconds_held >= deadline:
            return
        changed = [pair for pair in answered if self._is_waiting(pair[0].id)]
        if changed:
            self._write([self._as_saved(job, current) for job, current in changed])
        writes = {self._last_write[job.id] for job, _ in answered if job.id in self._last_write}
        if writes:
            await asyncio.wait(writes, timeout=deadline)

    async def save_or_note(self, store_seconds: float, deadline: float) -> float | None:
        """Save all, and leave notes on what the store does not take within `store_seconds`.

        Return what is left of those, or None if it has not taken all. The time for diagnosis
        counts only towards `deadline`.
        """
        used_up, end = self._thread.seconds_busy + store_seconds, time.monotonic() + deadline
        flushing = asyncio.ensure_future(self._flush_despite_a_lock(store_seconds))
        while not flushing.done() and self._thread.seconds_busy < used_up:
            await asyncio.wait([flushing], timeout=_POLL_INTERVAL)
            if time.monotonic() > end:
                break
        if flushing.done() and not self._failure:
            return used_up - self._thread.seconds_busy
        await asyncio.wait([self._leave_notes()], timeout=NOTE_WAIT)
        return None

    async def close(self, deadline: float) -> None:
        """Leave notes on what is not saved, and wait for the work under way, such as a salvage."""
        self._leave_notes()

        async def finish() -> None:
            await self._flush_despite_a_lock(LAST_LOCK_WAIT)
            await self._thread.start(bool)

        await asyncio.wait([asyncio.ensure_future(finish())], timeout=deadline)
        await asyncio.wait([self.notes.leave([])], timeout=NOTE_WAIT)

    def discard(self, job: JobEvidence) -> None:
        self._forget(job.id)
        self.notes.remove([job.id])
        if self._store and job.saved_at:
            self._thread.submit(self._store.delete, job.id)

    def add_event(self, job: JobEvidence, event: EventRow) -> EventRow:
        """Add the event to the feed and the store, and return it with its cursor."""
        event = self.feed.add(job, event)
        if self._store:
            # At once, so that a question to the store finds it. The timer is for another try.
            last = self._events_written
            if not last or last.running() or last.done():
                self._events_written = self._thread.submit(self._write_events)
            self._write_soon()
        return event

    def find_earlier_deaths(self, job: JobEvidence) -> None:
        """Look up the earlier deaths of the job's command when jobs are next saved."""
        if self._store:
            self._deaths.awaiting[job.id] = job
            self._write_soon()

    async def flush(self) -> None:
        async with self._writing:
            if self._store and self.feed.unsaved():
                await self._attempt(self._write_events)
            await self._write_all_changed()
            if self._failure:
                self._leave_notes()

    async def ask_store(self, question: Callable[[Store | None], T], deadline: float) -> T:
        """Run a question in the store's thread. Raise Unreachable if it is not answered in time."""
        end = time.monotonic() + deadline
        try:
            # Questions must not pile up behind a call that may never return.
            while (left := end - time.monotonic() - self._thread.seconds_held) > 0:
                try:
                    return await asyncio.wait_for(self._thread.start(question, self._store), left)
                except Replaced as error:
                    self._note(error)
                    end = time.monotonic() + deadline
                except Locked:
                    if self._failure:  # it is no passing lock
                        raise
                    await asyncio.sleep(_POLL_INTERVAL)
        except asyncio.TimeoutError:
            pass
        raise Unreachable(self.problem or f"the store did not answer within {deadline:g} s")

    async def prune_forever(self) -> None:
        """Prune now and then, for a quiet node and for lowered limits. Writing prunes too."""
        while self._store:
            if not await self._attempt(self._store.prune):
                await self._attempt(self._store.catch_up, False)
                await asyncio.sleep(RETRY_DELAY if self._failure else PRUNE_INTERVAL)

    def with_unsaved(self, live: Iterable[JobEvidence]) -> Iterable[JobEvidence]:
        return {**self.unsaved, **{job.id: job for job in live}}.values()

    def _open(self, last_try: float) -> Feed:
        """In the store's thread."""
        assert self._store
        while True:
            try:
                self._store.open()
                return Feed(self._store)
            except Replaced as error:
                self._note_replacement(error)
            except Locked:
                if time.monotonic() + LOCK_WAIT > last_try:
                    raise

    async def _flush_despite_a_lock(self, seconds: float) -> None:
        """Watchers that share a store hold its lock in turn."""
        end = time.monotonic() + seconds
        await self.flush()
        while self._is_locked and (self._changed or self.feed.unsaved()) and time.monotonic() < end:
            await asyncio.sleep(_POLL_INTERVAL)
            await self.flush()

    def _after_open(self, opening: asyncio.Future[Feed]) -> None:
        if error := opening.exception():  # the caller of `open` tells of it
            self._failure = str(error)
        else:
            self._catch_up()

    def _catch_up(self) -> None:
        def quietly(store: Store) -> None:
            with contextlib.suppress(Unreachable):  # the next write meets the same trouble
                try:
                    store.catch_up()
                except Replaced as error:
                    self._note_replacement(error)

        if self._store:
            self._thread.submit(quietly, self._store)

    def _leave_notes(self) -> asyncio.Future[None]:
        """Note the unsaved jobs that have ended or failed."""
        whole = []
        for job in [self.unsaved[each] for each in self._to_note if each in self.unsaved]:
            with contextlib.suppress(Exception):  # saving it logs that
                current = snapshot(job)
                if job.ended or current.report.root_cause:
                    whole.append(_whole(job, current))
        self._to_note.clear()
        return self.notes.leave(whole)

    def _write_soon(self) -> None:
        self._timer = self._timer or asyncio.create_task(self._write_until_all_is_saved())

    async def _write_until_all_is_saved(self) -> None:
        try:
            while self._changed or self._deaths.awaiting or self.feed.unsaved():
                least, factor = (
                    (FIRST_RETRY_DELAY, PAUSE_PER_SECOND_FAILED)
                    if self._failure
                    else (SAVE_DELAY, PAUSE_PER_SECOND_SPENT)
                )
                rest = min(factor * self._seconds_spent, RETRY_DELAY)
                self._seconds_spent = 0.0
                await asyncio.sleep(max(least, rest))
                await self.flush()
        finally:
            self._timer = None
            self._deaths.update({})  # other watchers can write to the store too

    async def _write_all_changed(self) -> None:
        waiting = deque({**self._changed, **self._deaths.awaiting})
        if self._store and (wanted := self._deaths.wanted()):
            read = partial(read_deaths, self._store, wanted)
            stored = await self._attempt(read, is_a_write=False)
            self._deaths.update(stored or {each: {} for each in wanted}, self.unsaved)
        while waiting:
            patience = time.monotonic() + WAIT_FOR_ANSWERS
            # An answer waits for the work under way, which grows with the number of waiting jobs.
            growth = 1 + len(waiting) // _WAITING_PER_GROWTH
            most = min(2 * growth, JOBS_IN_A_TRANSACTION)
            start = time.thread_time()
            while waiting and len(self._prepared) < most:
                self._prepare(waiting.popleft())
                spent = time.thread_time() - start
                if spent > growth * SECONDS_TO_PREPARE_A_TRANSACTION:
                    self._seconds_spent = max(self._seconds_spent, spent / growth)
                    await self._let_answers_pass(patience)
                    start = time.thread_time()
            if self._prepared:
                await asyncio.wait([self._write(list(self._prepared.values()))])
            if self._failure:
                break
        if self._last_write:
            await asyncio.wait(set(self._last_write.values()))

    async def _let_answers_pass(self, until: float) -> None:
        await asyncio.sleep(0)
        while self._answers and (left := until - time.monotonic()) > 0:
            await asyncio.wait(self._answers.copy(), timeout=left)

    def _prepare(self, job_id: str) -> None:
        if job := self._deaths.awaiting.get(job_id):
            self.apply(self._deaths.take(job))
        if job_id not in self._changed:
            return
        job = self.unsaved[job_id]
        try:
            self._prepared[job_id] = self._as_saved(job, snapshot(job, self.report_on(job)))
        except Exception:
            log.exception("cannot save job %s", job_id)
            self._forget(job_id)
            self.dropped_jobs += 1

    def _is_waiting(self, job_id: str) -> bool:
        return job_id in self._changed or job_id in self._prepared

    def _as_saved(self, job: JobEvidence, current: Snapshot) -> WholeJob:
        self._changed.pop(job.id, None)
        self.apply([Saved(job, time.time_ns())])
        return _whole(job, current)

    def _write(self, jobs: list[WholeJob]) -> asyncio.Future[None]:
        ids = [whole.job.report.job.id for whole in jobs]
        written = self._thread.start(self._write_jobs, jobs)
        written.add_done_callback(partial(self._after_write, ids))
        for job_id in ids:
            self._prepared.pop(job_id, None)
            self._last_write[job_id] = written
        return written

    def _after_write(self, ids: list[str], written: asyncio.Future[None]) -> None:
        error = None if written.cancelled() else written.exception()
        self._note(error)
        saved = []
        for job_id in ids:
            if self._last_write.get(job_id) is not written:
                continue
            del self._last_write[job_id]
            if error and job_id in self.unsaved:
                self._changed[job_id] = None
                self._write_soon()
            elif not self._is_waiting(job_id):
                self.unsaved.pop(job_id, None)
                self._to_note.discard(job_id)
                saved.append(job_id)
        self.notes.remove(saved)
        self.written.set()
        self.written = asyncio.Event()

    def _write_jobs(self, jobs: list[WholeJob]) -> None:
        """Write the jobs together, or one by one if that fails. In the store's thread."""
        assert self._store
        try:
            self._store.save_all(jobs)
        except Replaced as error:
            self._note_replacement(error)
            self._write_jobs(jobs)
        except Unreachable:
            raise
        except Exception:
            if len(jobs) == 1:
                self._write_without_diagnosis(jobs[0])
                return
            for job in jobs:
                self._write_jobs([job])

    def _write_without_diagnosis(self, whole: WholeJob) -> None:
        """Keep the evidence of a job whose report the store cannot take. In the store's thread."""
        assert self._store
        try:
            job = JobEvidence.from_dict(whole.evidence)
            current = snapshot(job, safe_diagnosis.undiagnosed_report(job))
            self._store.save_all([whole.replace(job=current, processes=current.processes)])
            safe_diagnosis.failures.note(job.id)
        except Unreachable:
            raise
        except Exception:
            log.exception("cannot save job %s", whole.job.report.job.id)
            self.dropped_jobs += 1

    def _write_events(self) -> None:
        """Write the feed's unsaved events. In the store's thread."""
        if self._store and (entries := self.feed.unsaved()):
            self._store.add_events(entries)
            for entry in entries:
                entry.saved = True

    async def _attempt(self, call: Callable[[], T], is_a_write: bool = True) -> T | None:
        try:
            result = await self._thread.start(call)
        except Unreachable as error:
            self._note(error)
            return None
        if is_a_write:
            self._note(None)
        return result

    def _note(self, error: BaseException | None) -> None:
        if isinstance(error, Replaced):
            self._note_replacement(error)
            error = None
        elif error and str(error) != self._failure:
            log.warning("%s; answering from memory until that changes", error)
        elif self._failure and not error:
            log.info("the store can be written again")
            self.recoveries += 1
            self._catch_up()
        self._failure = str(error) if error else None
        self._is_locked = isinstance(error, Locked)

    def _note_replacement(self, error: Replaced) -> None:
        """In either thread."""
        log.warning("%s", error)
        self.replacements.append(str(error))

    def _drop_one(self) -> None:
        """Drop the oldest job of the user who has the most, so nobody can push out another's."""
        ((uid, _),) = Counter(job.owner for job in self.unsaved.values()).most_common(1)
        oldest = next(job for job in self.unsaved.values() if job.owner == uid)
        self._forget(oldest.id)
        self.notes.forget(oldest.id)
        if not self.dropped_jobs:
            log.warning("too many jobs wait for the store; dropping the oldest of uid %d", uid)
        self.dropped_jobs += 1

    def _forget(self, job_id: str) -> None:
        self.unsaved.pop(job_id, None)
        self._changed.pop(job_id, None)
        self._prepared.pop(job_id, None)
        self._to_note.discard(job_id)
        self._deaths.awaiting.pop(job_id, None)


def _whole(job: JobEvidence, current: Snapshot) -> WholeJob:
    return WholeJob(current, job.to_dict(messages=True), current.processes, command_signature(job))


def _feed_from_now() -> Feed:
    """Return a feed that leaves all earlier events to the store."""
    now = Position(time.time_ns(), 0)
    feed = Feed(None)
    feed.floor = now
    return feed
