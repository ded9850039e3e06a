"""Leaves notes beside the store on the jobs that it has not taken, and removes them once it has."""

import asyncio
from collections.abc import Iterable

from rankwatch.daemon.timed_thread import StoreThread
from rankwatch.store import Note, Store, WholeJob, note_on


class NoteWriter:
    """Has a thread of its own, which a store that hangs does not hold up."""

    def __init__(self, store: Store | None) -> None:
        self.kept_whole: set[str] = set()  # the ids of jobs that can be answered from their notes
        self._store = store
        self._thread = StoreThread()
        self._notes: dict[str, Note] = {}

    def leave(self, jobs: list[WholeJob]) -> asyncio.Future[None]:
        """Return a future that is done when these notes and all earlier ones are written."""
        notes = {whole.job.report.job.id: note_on(whole.job) for whole in jobs}
        self._notes |= notes

        def write() -> None:
            if self._store and jobs:
                self.kept_whole -= notes.keys()
                self.kept_whole |= self._store.leave_notes(jobs)

        return self._thread.start(write)

    def remove(self, ids: Iterable[str]) -> None:
        notes = [note for job_id in ids if (note := self._notes.pop(job_id, None))]
        if self._store and notes:
            self._thread.submit(self._store.notes.remove, notes)
            self._thread.submit(lambda: self.kept_whole.difference_update(n.job for n in notes))

    def forget(self, job_id: str) -> None:
        """The file stays."""
        self._notes.pop(job_id, None)
        self._thread.submit(lambda: self.kept_whole.discard(job_id))
