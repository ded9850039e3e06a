"""Reads what `run --hook` records inside a job, in an engine that has no probes."""

import asyncio
import shutil
import tempfile
from collections.abc import Collection, Mapping

from rankwatch.daemon.threads import Background
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import Apply, HookRecordsRead
from rankwatch.sources.python.hook_records import RecordFolder, file_name


class HookCollector:
    """Owns the folder of records. It does nothing until `start` has made that."""

    def __init__(
        self, background: Background, jobs: Mapping[str, JobEvidence], apply: Apply
    ) -> None:
        self._background = background
        self._jobs = jobs
        self._apply = apply
        self._path: str | None = None
        self._folder: RecordFolder | None = None
        self._changed: dict[str, JobEvidence] = {}  # the tracker may have let go of these
        self._turn = asyncio.Lock()
        self._is_due = False

    async def start(self) -> str:
        """Make the folder, and return its path. Raises OSError."""
        path = await self._background.call(tempfile.mkdtemp, None, "rankwatch-hook-")
        if not path:
            raise TimeoutError("the folder for temporary files does not answer")
        self._path, self._folder = path, RecordFolder(path)
        return path

    async def stop(self) -> None:
        if self._path:
            await self._background.call(shutil.rmtree, self._path, True)

    def on_tick(self, jobs: Collection[JobEvidence]) -> None:
        self._read_soon()

    def on_change(self, job: JobEvidence) -> None:
        """Read at once when a process has failed, so that its verdict has the records."""
        exits = (member.exit for member in job.members.values())
        if self._folder and (job.ended or any(each and each.status != 0 for each in exits)):
            self._changed[job.id] = job
            self._read_soon()

    async def read(self, also: Collection[JobEvidence] = ()) -> None:
        """Deliver what is new in the records of all jobs, and of these ended ones."""
        async with self._turn:
            jobs = {**self._jobs, **self._changed, **{job.id: job for job in also}}.values()
            self._is_due, self._changed = False, {}
            if not self._folder:
                return
            members = [(job, member) for job in jobs for member in job.members.values()]
            alive = {file_name(member.process): member.alive for _, member in members}
            found = await self._background.call(self._folder.read, alive) or {}
            for job, member in members:
                if records := found.get(file_name(member.process)):
                    self._apply([HookRecordsRead(job, member.key, *records)])

    def _read_soon(self) -> None:
        if self._folder and not self._is_due:
            self._is_due = True
            self._background.spawn(self.read(), lookup=True)
