"""Reads each job's output in the tiers that have no probe on its writes."""

import asyncio
import time
from collections.abc import Collection, Iterable
from itertools import islice

from rankwatch.daemon.threads import READ_DEADLINE, SLOW_READ_DEADLINE, Background
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import Apply, OutputFollowed, OutputRead, SharedMemorySeen
from rankwatch.model.masking import mask_output
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.record import Record
from rankwatch.model.redaction import is_closed
from rankwatch.model.streams import Transcript
from rankwatch.sources.memory.holders import is_full
from rankwatch.sources.output import MAX_LINE
from rankwatch.sources.streams.follower import Follower
from rankwatch.sources.streams.tails import Beginning, Copy, Identity, output_sizes

_JUST_STARTED = 5 * SECOND
_MAX_JOBS = 1024
_MAX_NEIGHBOURS = 8
_MAX_OWN_LINES = 32
_MAX_PROGRAMS = 16


class _Command(Record):
    """What is known of the output of a command under `run`."""

    sizes: dict[Identity, int] = {}  # of its files before it started
    copies: list[Copy] = []  # of stderr and stdout
    own_lines: list[str] = []  # that `run` wrote to those files
    uid: int | None = None  # of the `run` that named those lines


class OutputCollector:
    """Follows the files and copies that each job writes to."""

    def __init__(self, background: Background, apply: Apply) -> None:
        self._background = background
        self._commands: dict[ProcessKey, _Command] = {}
        self._apply = apply
        self._followers: dict[str, Follower] = {}
        self._own_lines: dict[str, list[str]] = {}  # by job, since ranks can outlive their `run`
        self._read_after: dict[str, object] = {}
        self._readings: dict[str, tuple[asyncio.Task[None], float]] = {}  # the latest, and since

    async def expect_command(self, command: ProcessKey, uid: int) -> None:
        """Note the sizes of its files before it executes. What they hold is an earlier step's."""
        sizes = await self._background.read(uid, output_sizes, command.pid)
        self._commands.setdefault(command, _Command()).sizes = sizes or {}

    def note_copy(self, command: ProcessKey, copy: Copy) -> None:
        known = self._commands.setdefault(command, _Command())
        known.copies = [*known.copies[-1:], copy]

    def ignore_lines(self, command: ProcessKey, uid: int, lines: Iterable[str]) -> None:
        """Leave the lines that `run` itself has written out of its command's output."""
        known = self._commands.setdefault(command, _Command())
        known.uid = uid
        # Masked and cut as the lines of a transcript are.
        for line in islice(lines, _MAX_OWN_LINES - len(known.own_lines)):
            known.own_lines.append(mask_output(line[: 2 * MAX_LINE])[:MAX_LINE])

    def forget_command(self, command: ProcessKey) -> None:
        self._commands.pop(command, None)

    def follow(self, job: JobEvidence) -> Follower | None:
        """Return the job's follower, started if need be, after telling it the job's processes."""
        if job.is_candidate or job.discarded:
            return None
        command = (job.run_root and self._commands.get(job.run_root.key)) or _Command()
        if job.id not in self._followers and len(self._followers) < _MAX_JOBS:
            is_recent = time.time_ns() - job.started < _JUST_STARTED
            beginning = Beginning(job.started, is_recent, command.sizes)
            self._followers[job.id] = Follower(job.uid, beginning)
        if follower := self._followers.get(job.id):
            follower.follow(_writers(job), *command.copies)
            if command.uid in (0, job.uid):  # a command can start another user's job
                self._own_lines[job.id] = command.own_lines
        return follower

    def on_exec(self, job: JobEvidence) -> None:
        if follower := self.follow(job):
            follower.expect_redirection()

    def on_tick(self, jobs: Collection[JobEvidence]) -> None:
        # When many jobs fail at once, the tracker can let go of one before its output is read.
        self._readings = {
            job_id: reading for job_id, reading in self._readings.items() if not reading[0].done()
        }
        for job_id in self._followers.keys() - {job.id for job in jobs} - self._readings.keys():
            self._followers.pop(job_id).close()
            self._own_lines.pop(job_id, None)
            self._read_after.pop(job_id, None)
        for job in jobs:
            if not (follower := self.follow(job)):
                continue
            seen = follower.written_at, follower.progress, follower.writers
            self._apply([OutputFollowed(job, *seen)])
            self.on_change(job)

    def on_change(self, job: JobEvidence) -> None:
        """Read a failing job's output again: every exit and line can change who wrote what."""
        follower = self._followers.get(job.id)
        members = [*job.current_ranks, *job.with_role("launcher"), *job.programs]
        has_failed = any(member.exit and member.exit.status != 0 for member in members)
        silence = job.silences.get(job.attempt)  # a rank that has raised may be unable to exit
        if not follower or not (has_failed or (silence and silence.is_overdue)):
            return
        ended = [member.key for member in members if not member.alive]
        # A job can run for days after it has tolerated the failure of one of its programs.
        is_ending = silence or not all(rank.alive for rank in job.current_ranks)
        state = ended, is_ending and follower.written_at
        if self._read_after.get(job.id) != state:
            self._read_after[job.id] = state
            self._background.spawn(self.read(job), lookup=True)

    def is_reading(self, job: JobEvidence) -> bool:
        """Whether a reading of the job's output is under way, and not yet overdue."""
        task, since = self._readings.get(job.id, (None, 0.0))
        return bool(task and not task.done()) and time.monotonic() - since < READ_DEADLINE

    async def read(self, job: JobEvidence) -> None:
        """Read the ends of the job's streams, and whether its /dev/shm is full.

        What comes after the deadline is not waited for, but still recorded.
        """
        if follower := self.follow(job):
            task = self._background.spawn(self._read(job, follower))
            self._readings[job.id] = task, time.monotonic()
            await asyncio.wait([task], timeout=READ_DEADLINE)

    async def _read(self, job: JobEvidence, follower: Follower) -> None:
        own_lines = self._own_lines.get(job.id, [])
        unknown = any(rank.exit and rank.exit.status is None for rank in job.with_role("rank"))
        reading = asyncio.wrap_future(follower.read(with_statuses=unknown))
        if (device := job.shared_memory_device) and not job.shared_memory_was_full:
            living = [key.pid for key, member in job.members.items() if member.alive][
                :_MAX_NEIGHBOURS
            ]
            if await self._background.read(job.uid, is_full, device, living):
                self._apply([SharedMemorySeen(job, device, is_full=True)])
        if (await asyncio.wait([reading], timeout=SLOW_READ_DEADLINE))[0]:
            transcripts, writers = reading.result()
            transcripts = [_without(own_lines, transcript) for transcript in transcripts]
            self._apply([OutputRead(job, transcripts, writers)])


def _without(own_lines: list[str], transcript: Transcript) -> Transcript:
    lines = [line for line in transcript.lines if line.text not in own_lines]
    return transcript.replace(lines=lines)


def _writers(job: JobEvidence) -> frozenset[ProcessKey]:
    """Return the processes whose output is read: not the user's shell, nor another user's."""
    launchers = [
        launcher for launcher in job.with_role("launcher") if not launcher.process.is_shell
    ]
    members = (*job.current_ranks, *launchers, *job.programs[-_MAX_PROGRAMS:])
    # What goes through tee ends up where the command of `run` writes.
    processes = [*(member.process for member in members), *filter(None, [job.run_root])]
    return frozenset(
        process.key
        for process in processes
        if not is_closed(job, process) and (process is not job.run_root or process.uid == job.uid)
    )
