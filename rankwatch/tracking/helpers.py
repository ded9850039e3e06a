"""Ties a job to the programs that its script runs beside it, such as a reward server.

Those are tracked in jobs of their own, or in that of the script.
"""

import time
from collections import deque

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.redaction import is_closed
from rankwatch.tracking.registry import Registry

_REMEMBERED = 64
MAX_HELPERS = 8


def note_start(registry: Registry, job: JobEvidence, ancestors: list[Process]) -> None:
    """Record who started a new job. A terminal or a scheduler above them is left out."""
    for ancestor in ancestors:
        is_own = ancestor.key in job.launcher_candidates or _is_tracked(registry, ancestor)
        if ancestor.uid != job.uid or not (is_own or ancestor.is_wrapper):
            break
        job.starters.append(ancestor.key)


def _is_tracked(registry: Registry, process: Process) -> bool:
    """Whether it is part of a command under `run`, or in a slot."""
    return process.key in registry.commands or bool(registry.in_slot(process.key))


def note_hosted(registry: Registry, job: JobEvidence) -> None:
    """Tell the job of the script that the script has begun this one."""
    if (outer := registry.jobs.get(job.within or "")) and not job.tentative:
        outer.hosted_at = time.monotonic_ns()


class Helpers:
    """Remembers the latest failures in jobs of one, for the jobs that may fail of them."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._failed: deque[tuple[str, list[ProcessKey], Member]] = deque(maxlen=_REMEMBERED)

    def after_exit(self, job: JobEvidence, member: Member) -> None:
        assert member.exit
        if member.role != "worker":
            self._tell_neighbours(job, member.exit.time)
        if member.exit.status == 0:
            return
        if member.role != "worker":
            job.helpers = self._helpers_of(job)
        is_program = member.process.is_interpreter or member.exit.signal
        if is_program and not job.launcher and not is_closed(job, member.process):
            self._failed.append((job.id, job.starters, member))

    def _helpers_of(self, job: JobEvidence) -> list[Member]:
        started = job.started - job.node.clock_offset
        return [
            member
            for other, starters, member in self._failed
            if other != job.id and member.key not in job.members and member.key not in job.starters
            if member.process.uid == job.uid and member.exit
            if other == job.within
            or (set(starters) & set(job.starters) and (member.exit.time or 0) >= started)
        ][-MAX_HELPERS:]

    def _tell_neighbours(self, job: JobEvidence, now: int | None) -> None:
        if not job.starters and not job.within:
            return
        for other in self._registry.jobs.values():
            is_sibling = other.discovered and not set(other.starters).isdisjoint(job.starters)
            if other.id == job.within or (is_sibling and _birth(other) < _birth(job)):
                other.other_ended_at = other.other_ended_at if other.ranks_are_dead else now


def _birth(job: JobEvidence) -> tuple[int, int]:
    """Order jobs by their start, and those of one clock tick by their pids."""
    return job.started, min((key.pid for key in job.members), default=0)
