"""Samples the stacks of running ranks without pausing them: ahead of a death, and for `stacks`."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

from rankwatch.client.connection import Connection
from rankwatch.client.locate import connect, engine_address, peer_of
from rankwatch.daemon.threads import Background
from rankwatch.diagnosis.activity import phase_of
from rankwatch.model.errors import BadRequest, NotFound, RankwatchError
from rankwatch.model.events import Event, StacksSampled
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.last_moments import ThreadStack
from rankwatch.model.listings import JobStacks, StackGroup, grouped
from rankwatch.model.lookup import Caller
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.redaction import is_closed, without_secrets_of_members
from rankwatch.model.report import Frame, Thread, WorkerStack
from rankwatch.model.requests import TakeStacks
from rankwatch.model.text import printable, program_name, timestamp
from rankwatch.sources import proc
from rankwatch.sources.base import ProcessInspector
from rankwatch.sources.memory.guard import GUARD, margin
from rankwatch.sources.python import py_spy
from rankwatch.sources.python.frames import read_stacks
from rankwatch.tracking.memory_warning import MemoryLimit

# The share of one core that sampling may take.
RELAXED_SHARE = 0.003
LOW_MEMORY_SHARE = 0.03
_LONGEST_PAUSE_ON_LOW_MEMORY = 5.0
_LAST_SECONDS = 1.5
_ROOM_TO_PREFER_PY_SPY = 1 << 30
_ROOM_FOR_PY_SPY = 64 << 20
_STARTED = SECOND // 2
# A sample fails now and then on a stack that changes under it, and always where it is denied.
_MAX_FAILURES = 4

# A stack that changes while it is read cannot be used.
_ATTEMPTS = 3
_MAX_WORKERS = 16
_ENGINE_DEADLINE = 30.0


def sample_stacks(key: ProcessKey, is_urgent: bool = False) -> StacksSampled | None:
    """Sample a process with py-spy, which knows more builds, or our faster reader. Can block."""
    # Under `run`, py-spy takes its own memory from what the job has left.
    room = GUARD.shared_room(key.pid)
    if (is_urgent or room < _ROOM_TO_PREFER_PY_SPY) and (sampled := read_stacks(key)):
        return sampled
    may_start = room >= _ROOM_FOR_PY_SPY and proc.may_read_memory(key.pid)
    return (py_spy.sample_stacks(key) if may_start else None) or read_stacks(key)


class StackCollector:
    """Samples stacks ahead of a death at which the probes could not read one."""

    def __init__(
        self,
        inspector: ProcessInspector | None,
        background: Background,
        apply: Callable[[Iterable[Event]], None],
    ) -> None:
        self._inspector = inspector
        self._background = background
        self._apply = apply
        self._busy = False
        self._finished = self._cost = 0.0
        self._failures: dict[ProcessKey, int] = {}
        self._last_taken: set[ProcessKey] = set()  # since their limit began to close

    def on_tick(self, jobs: list[tuple[JobEvidence, list[MemoryLimit]]]) -> None:
        """Sample the rank that needs it most, if the CPU share allows one now."""
        if self._busy:
            return
        wanting = [
            (short, rank)
            for job, limits in jobs
            if time.time_ns() - job.started > _STARTED
            for short in [any(limit.is_low or limit.is_approaching for limit in limits)]
            for rank in job.with_role("rank")
            if rank.alive and rank.process.is_interpreter and self._needs_samples(rank, short)
            if not rank.is_unread and not _is_held(job, rank.key)
        ]
        self._failures = {rank.key: self._failures.get(rank.key, 0) for _, rank in wanting}
        wanting = [pair for pair in wanting if self._failures[pair[1].key] < _MAX_FAILURES]
        if not wanting:
            return
        closing = {
            key for job, limits in jobs if any(map(_is_closing, limits)) for key in job.members
        }
        self._last_taken &= closing
        last = closing - self._last_taken
        short, rank = max(wanting, key=lambda pair: (pair[1].key in last, pair[0], _urgency(*pair)))
        # A young job changes quickly, and is the likeliest to fail.
        youngest = (time.time_ns() - max(job.started for job, _ in jobs)) / SECOND
        pause = min(self._cost / RELAXED_SHARE, max(youngest / 4, self._cost / LOW_MEMORY_SHARE))
        if short or not rank.sampled_stacks:
            pause = min(self._cost / LOW_MEMORY_SHARE, _LONGEST_PAUSE_ON_LOW_MEMORY)
        if rank.key in last or time.monotonic() - self._finished >= pause:
            self._last_taken |= last & {rank.key}
            self._busy = True
            self._background.spawn(self._sample(rank.process.uid, rank.key, short))

    def _needs_samples(self, rank: Member, short_of_memory: bool) -> bool:
        """Whether the probes may fail to read its stack, as they do when frames are in swap."""
        can_swap = rank.surroundings and rank.surroundings.host.swap_total
        readable = self._inspector and self._inspector.reads_stacks_of(rank.key)
        return not readable or bool(short_of_memory and can_swap)

    async def _sample(self, uid: int, key: ProcessKey, short_of_memory: bool) -> None:
        def timed() -> StacksSampled | None:
            start = time.monotonic()  # the wait for a thread costs nothing
            try:
                return sample_stacks(key, is_urgent=short_of_memory)
            finally:
                self._cost = time.monotonic() - start

        try:
            sampled = await self._background.read_slowly(uid, timed)
            if sampled or GUARD.allows(key.pid, for_long=True):
                self._failures[key] = 0 if sampled else self._failures.get(key, 0) + 1
            self._apply([sampled] if sampled else [])
        finally:
            self._busy, self._finished = False, time.monotonic()


def _is_closing(limit: MemoryLimit) -> bool:
    """Whether the guard will soon decline to read the ranks under this limit."""
    return limit.room < 3 * margin(limit.limit) or limit.seconds_left < _LAST_SECONDS


def _is_held(job: JobEvidence, key: ProcessKey) -> bool:
    """Whether it is the child of `run` before its exec, whose stack is rankwatch's own."""
    found = proc.stat(key.pid) if job.run_root and job.run_root.key == key else None
    return bool(found and found.only_forked)


def _urgency(short_of_memory: bool, rank: Member) -> float:
    """Rank the need for a sample by its age, and by size too: the OOM killer takes the largest."""
    age = time.monotonic_ns() - (rank.sampled_stacks[0].time if rank.sampled_stacks else 0)
    size = rank.memory.anon + rank.memory.swap if rank.memory else 1
    return float(age * size if short_of_memory else age)


async def sample_all(
    background: Background, keys: list[ProcessKey], uid: int
) -> dict[ProcessKey, list[ThreadStack]]:
    """Return the stacks of those of a user's processes that could be read."""
    samples = await asyncio.gather(*(background.read_slowly(uid, _sample, key) for key in keys))
    return {key: stacks for key, stacks in zip(keys, samples, strict=True) if stacks}


async def stuck_worker(
    background: Background, job: JobEvidence, rank: Member, stack: list[Frame]
) -> WorkerStack | None:
    """Return the stack of a worker that is loading data, if the rank's shows a wait for that."""

    def fetches(frames: list[Frame]) -> bool:
        phase = phase_of(frames)
        return bool(phase and phase.name == "fetching data")

    workers = [
        worker.key
        for worker in (job.seated(rank.seat) if fetches(stack) else ())
        if worker.role == "worker" and worker.alive and not is_closed(job, worker.process)
    ]
    for key in workers[:_MAX_WORKERS]:
        for stacks in (await sample_all(background, [key], job.uid)).values():
            if busy := next((each.frames for each in stacks if fetches(each.frames)), None):
                return WorkerStack(key.pid, busy)
    return None


def jobs_asked_for(
    query: TakeStacks, caller: Caller, jobs: Iterable[JobEvidence]
) -> list[JobEvidence]:
    """Return the running jobs that the query names and the caller may see, oldest first."""
    if query.pid is not None and query.job is not None:
        raise BadRequest(msg("give a pid or a job, not both"))
    found = [
        job
        for job in jobs
        if caller.may_see(job.owner) and job.is_listed and not job.ranks_are_dead
    ]
    problem = msg("no job is running")
    if query.job is not None:
        problem = msg("no job '{job}' is running", job=printable(query.job[:64]))
        found = [job for job in found if job.answers_to(query.job)]
    elif query.pid is not None:
        problem = msg("no job with pid {pid} is running", pid=query.pid)
        found = _with_pid(found, query.pid, caller.pid_namespace)
    if not found:
        raise NotFound(msg("{problem}; `rankwatch ps` lists those that are", problem=problem))
    return sorted(found, key=lambda job: job.started)


def _with_pid(jobs: list[JobEvidence], pid: int, namespace: int | None) -> list[JobEvidence]:
    """Return the jobs that a caller in that pid namespace can mean by the pid."""

    def is_own_pid(job: JobEvidence, member: Member) -> bool:
        return job.is_seen_as(member, pid, namespace or job.node.pid_namespace)

    def is_other_pid(job: JobEvidence, member: Member) -> bool:
        """A pid from a container's log, or the host's pid for a rank of the caller's container."""
        if namespace in (None, job.node.pid_namespace):
            return member.process.ns_pid == pid
        return member.key.pid == pid and member.process.pid_namespace == namespace

    for matches in (is_own_pid, is_other_pid):
        found = [
            job for job in jobs if any(matches(job, member) for member in job.members.values())
        ]
        if found:
            return found
    return []


async def stacks_of(background: Background, job: JobEvidence) -> JobStacks:
    """Sample the job's ranks now, and group those with the same stack."""
    job = without_secrets_of_members(job)
    ranks = {
        rank.key: rank.seat.values.rank for rank in job.current_ranks if rank.alive and rank.seat
    }
    now = timestamp(time.time_ns())
    readable = [key for key in ranks if not is_closed(job, job.members[key].process)]
    readable = [key for key in readable if not _is_held(job, key)]
    samples = await sample_all(background, readable, job.uid)
    threads = {
        key: [
            Thread(stack.thread, stack.name, stack.is_main, stack.complete, stack.frames)
            for stack in sorted(stacks, key=lambda stack: not stack.is_main)
        ]
        for key, stacks in samples.items()
    }
    groups = []
    for keys in grouped(sorted(threads, key=ranks.__getitem__), lambda key: threads[key][0].stack):
        stack = threads[keys[0]][0].stack
        numbers, pids = [ranks[key] for key in keys], [key.pid for key in keys]
        worker = await stuck_worker(background, job, job.members[keys[0]], stack)
        groups.append(StackGroup(numbers, pids, stack, phase_of(stack), threads[keys[0]], worker))
    unread = sorted(number for key, number in ranks.items() if key not in samples)
    program = program_name(job.script_command) or msg("the job")
    return JobStacks(job.id, job.user, program, now, groups, unread)


def take_without_daemon(query: TakeStacks, caller: Caller, stored: list[object]) -> list[JobStacks]:
    """Sample the stored jobs under `run` that are running here. Nodes can share a store."""
    here = (proc.boot_id(), caller.pid_namespace)
    running = [
        job
        for job in map(JobEvidence.from_dict, stored)
        if (job.node.boot_id, job.node.pid_namespace) == here
        and any(proc.is_alive(rank.key) for rank in job.current_ranks)
    ]

    async def take() -> list[JobStacks]:
        return [
            _ask_its_engine(job) or await stacks_of(Background(), job)
            for job in jobs_asked_for(query, caller, running)
        ]

    return asyncio.run(take())


def _ask_its_engine(job: JobEvidence) -> JobStacks | None:
    """Ask the engine of the job's `run`, which can read what Yama denies to this process."""
    engine = proc.stat(job.node.watcher.pid)
    if not engine or engine.key != job.node.watcher or not (run := proc.stat(engine.parent)):
        return None
    with contextlib.suppress(RankwatchError), connect(engine_address(*run.key)) as channel:
        if peer_of(channel)[0] == engine.key.pid:  # anyone can take an abstract name
            connection = Connection(channel, _ENGINE_DEADLINE)
            return connection.ask(TakeStacks(job=job.id), list[JobStacks])[0]
    return None


def _sample(key: ProcessKey) -> list[ThreadStack]:
    for _ in range(_ATTEMPTS):
        if proc.is_alive(key) and (sampled := sample_stacks(key)):
            return sampled.stacks
    return []
