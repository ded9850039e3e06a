"""Reads the Flight Recorder dumps of a failed job, in an engine that has no probes."""

import asyncio
from collections.abc import Collection

from rankwatch.daemon.threads import Background
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.job_events import Apply, DumpsRead
from rankwatch.model.process import ProcessKey
from rankwatch.sources.flight_recorder.locations import Location, locate, read_dumps

_MAX_RANKS = 64


class _Attempt:
    """What is known of the dumps of a job's current ranks."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.locations: dict[ProcessKey, Location | None] = {}
        self.exits = 0  # how many ranks had ended at the last reading
        self.is_due = False
        self.turn = asyncio.Lock()


class DumpCollector:
    """Notes where each rank would write while it lives, and looks there once one has failed."""

    def __init__(self, background: Background, apply: Apply) -> None:
        self._background = background
        self._apply = apply
        self._attempts: dict[str, _Attempt] = {}

    def on_tick(self, jobs: Collection[JobEvidence]) -> None:
        earlier, self._attempts = self._attempts, {}
        for job in jobs:
            if job.tentative or "torch" not in job.frameworks:
                continue
            attempt = earlier.get(job.id)
            if not attempt or attempt.number != job.attempt:
                attempt = _Attempt(job.attempt)
            self._attempts[job.id] = attempt
            for rank in job.living_ranks:
                is_new = rank.key not in attempt.locations and not rank.is_unread
                if is_new and len(attempt.locations) < _MAX_RANKS:
                    attempt.locations[rank.key] = None
                    self._background.spawn(self._locate(job, rank, attempt))

    def on_change(self, job: JobEvidence) -> None:
        """Read again after each exit, since a rank may still have been writing."""
        if not (attempt := self._attempts.get(job.id)):
            return
        ranks = (job.members.get(key) for key in attempt.locations)
        exits = [rank.exit for rank in ranks if rank and rank.exit]
        if len(exits) > attempt.exits and any(end.status != 0 for end in exits):
            attempt.exits = len(exits)
            if not attempt.is_due:
                attempt.is_due = True
                self._background.spawn(self._read(job, attempt), lookup=True)

    async def _locate(self, job: JobEvidence, rank: Member, attempt: _Attempt) -> None:
        if rank.seat and rank.seat.values.world_size > 1:
            arguments = rank.key, rank.seat.values.rank, job.node.start_of(rank.key)
            attempt.locations[rank.key] = await self._background.read(job.uid, locate, *arguments)

    async def _read(self, job: JobEvidence, attempt: _Attempt) -> None:
        async with attempt.turn:
            attempt.is_due = False
            unread = {
                key: location
                for key, location in attempt.locations.items()
                if location and key in job.members and not job.members[key].dump
            }
            living = [each.key.pid for each in job.with_role("launcher", "rank") if each.alive]
            if unread and (
                dumps := await self._background.read_slowly(job.uid, read_dumps, unread, living)
            ):
                self._apply([DumpsRead(job, dumps)])
