"""The stacks of running ranks, taken without pausing any."""

import asyncio
import time
from collections.abc import Iterable

from rankwatch.daemon.background import Background
from rankwatch.diagnosis.activity import phase_of
from rankwatch.model.discretion import is_closed, without_secrets_of_members
from rankwatch.model.errors import BadRequest, NotFound
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.listings import JobStacks, StackGroup, grouped
from rankwatch.model.lookup import Caller
from rankwatch.model.process import ProcessKey
from rankwatch.model.remains import ThreadStack
from rankwatch.model.report import Thread
from rankwatch.model.requests import TakeStacks
from rankwatch.model.text import printable, program_name, timestamp
from rankwatch.sources import proc
from rankwatch.sources.python.py_spy import sample_stacks

# A stack that changes while it is read cannot be used.
_ATTEMPTS = 3


async def sample_all(
    background: Background, keys: list[ProcessKey]
) -> dict[ProcessKey, list[ThreadStack]]:
    """Without those that could not be read."""
    samples = await asyncio.gather(*(background.start_slow(_sample, key) for key in keys))
    return {key: stacks for key, stacks in zip(keys, samples, strict=True) if stacks}


def jobs_asked_for(
    query: TakeStacks, caller: Caller, jobs: Iterable[JobEvidence]
) -> list[JobEvidence]:
    if query.pid is not None and query.job is not None:
        raise BadRequest("give a pid or a job, not both")
    found = [
        job for job in jobs if caller.may_see(job.uid) and job.is_listed and not job.ranks_are_dead
    ]
    subject = "job"
    if query.job is not None:
        subject = f"job '{printable(query.job[:64])}'"
        found = [job for job in found if job.id.startswith(query.job)]
    elif query.pid is not None:
        subject = f"job with pid {query.pid}"
        by_own_pid = [job for job in found if any(key.pid == query.pid for key in job.members)]
        found = by_own_pid or [
            job
            for job in found
            if any(each.process.ns_pid == query.pid for each in job.members.values())
        ]
    if not found:
        raise NotFound(f"no {subject} is running; `rankwatch ps` lists those that are")
    return sorted(found, key=lambda job: job.started)


async def stacks_of(background: Background, job: JobEvidence) -> JobStacks:
    job = without_secrets_of_members(job)
    ranks = {
        each.key: each.seat.values.rank for each in job.current_ranks if each.alive and each.seat
    }
    now = timestamp(time.time_ns())
    readable = [key for key in ranks if not is_closed(job, job.members[key].process)]
    samples = await sample_all(background, readable)
    threads = {
        key: [
            Thread(each.thread, each.name, each.is_main, each.complete, each.frames)
            for each in sorted(stacks, key=lambda each: not each.is_main)
        ]
        for key, stacks in samples.items()
    }
    groups = []
    for keys in grouped(sorted(threads, key=ranks.__getitem__), lambda key: threads[key][0].stack):
        stack = threads[keys[0]][0].stack
        numbers, pids = [ranks[key] for key in keys], [key.pid for key in keys]
        groups.append(StackGroup(numbers, pids, stack, phase_of(stack), threads[keys[0]]))
    unread = sorted(number for key, number in ranks.items() if key not in samples)
    program = program_name(job.script_command) or "the job"
    return JobStacks(job.id, job.user_name(job.uid), program, now, groups, unread)


def take_without_daemon(query: TakeStacks, caller: Caller, stored: list[object]) -> list[JobStacks]:
    """Of jobs under `run`, whose engines have no socket. A store can be shared between nodes."""
    here = (proc.boot_id(), caller.pid_namespace)
    running = [
        job
        for job in map(JobEvidence.from_dict, stored)
        if (job.node.boot_id, job.node.pid_namespace) == here
        and any(proc.is_alive(each.key) for each in job.current_ranks)
    ]

    async def take() -> list[JobStacks]:
        return [
            await stacks_of(Background(), job) for job in jobs_asked_for(query, caller, running)
        ]

    return asyncio.run(take())


def _sample(key: ProcessKey) -> list[ThreadStack]:
    for _ in range(_ATTEMPTS):
        if proc.is_alive(key) and (sampled := sample_stacks(key)):
            return sampled.stacks
    return []
