"""Reads each job's output in the tiers that have no probe on its writes."""

import asyncio
import time
from collections.abc import Callable, Collection

from rankwatch.daemon.threads import READ_DEADLINE, Background
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.redaction import is_closed
from rankwatch.sources.memory.holders import is_full
from rankwatch.sources.streams.follower import Follower
from rankwatch.sources.streams.tails import Beginning, Copy, Identity, output_sizes
from rankwatch.tracking.output_owner import assign_output

_JUST_STARTED = 5 * SECOND
_MAX_JOBS = 256
_MAX_NEIGHBOURS = 8


class Listening:
    def __init__(self, background: Background, changed: Callable[[JobEvidence], None]) -> None:
        self._background = background
        self._copies: dict[ProcessKey, Copy] = {}  # by the command whose output they hold
        self._inherited: dict[ProcessKey, dict[Identity, int]] = {}
        self._changed = changed
        self._followers: dict[str, Follower] = {}
        self._read_after: dict[str, object] = {}

    async def expect_command(self, command: ProcessKey) -> None:
        """Before it executes: what its files hold by now is an earlier step's."""
        self._inherited[command] = await self._background.call(output_sizes, command.pid) or {}

    def note_copy(self, command: ProcessKey, copy: Copy) -> None:
        self._copies[command] = copy

    def forget_command(self, command: ProcessKey) -> None:
        self._copies.pop(command, None)
        self._inherited.pop(command, None)

    def follow(self, job: JobEvidence) -> Follower | None:
        if job.is_candidate or job.discarded:
            return None
        if job.id not in self._followers and len(self._followers) < _MAX_JOBS:
            is_recent = time.time_ns() - job.started < _JUST_STARTED
            sizes = self._inherited.get(job.run_root.key, {}) if job.run_root else {}
            self._followers[job.id] = Follower(job.uid, Beginning(job.started, is_recent, sizes))
        if follower := self._followers.get(job.id):
            copy = self._copies.get(job.run_root.key) if job.run_root else None
            follower.follow(_writers(job), copy)
        return follower

    def on_exec(self, job: JobEvidence) -> None:
        if follower := self.follow(job):
            follower.expect_redirection()

    def on_beat(self, jobs: Collection[JobEvidence]) -> None:
        for job_id in self._followers.keys() - {job.id for job in jobs}:
            self._followers.pop(job_id).close()
            self._read_after.pop(job_id, None)
        for job in jobs:
            if not (follower := self.follow(job)):
                continue
            job.written_at = follower.written_at
            if follower.progress and (ranks := [each for each in job.current_ranks if each.alive]):
                ranks[0].progress = follower.progress
            self.on_change(job)

    def on_change(self, job: JobEvidence) -> None:
        """Once a process has failed, every exit and every line can change who wrote what."""
        follower = self._followers.get(job.id)
        members = [*job.current_ranks, *job.with_role("launcher")]
        if not follower or not any(each.exit and each.exit.status != 0 for each in members):
            return
        state = sum(not each.alive for each in members), follower.written_at
        if self._read_after.get(job.id) != state:
            self._read_after[job.id] = state
            self._background.spawn(self.read(job), lookup=True)

    async def read(self, job: JobEvidence) -> None:
        if not (follower := self.follow(job)):
            return
        unknown = any(each.exit and each.exit.status is None for each in job.with_role("rank"))
        reading = asyncio.wrap_future(follower.read(with_statuses=unknown))
        if job.shared_memory_device and not job.shared_memory_was_full:
            living = [key.pid for key, each in job.members.items() if each.alive][:_MAX_NEIGHBOURS]
            is_now = await self._background.call(is_full, job.shared_memory_device, living)
            job.shared_memory_was_full |= bool(is_now)
        if (await asyncio.wait([reading], timeout=READ_DEADLINE))[0]:
            assign_output(job, *reading.result())
            self._changed(job)


def _writers(job: JobEvidence) -> frozenset[ProcessKey]:
    """A launcher can be the user's own shell, and sudo runs as another user."""
    launchers = [each for each in job.with_role("launcher") if not each.process.is_shell]
    return frozenset(
        each.key for each in (*job.current_ranks, *launchers) if not is_closed(job, each.process)
    )
