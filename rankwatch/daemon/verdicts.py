"""Decides when a failed job's verdict is announced."""

import asyncio
from collections.abc import Iterable

from rankwatch.daemon.announcing import Announcer
from rankwatch.daemon.background import LOOKUP_DEADLINE
from rankwatch.diagnosis import diagnose
from rankwatch.model.evidence import JobEvidence

# Until a job has ended, a verdict waits this long for evidence that could change it.
VERDICT_DELAY = 3.0


class Verdicts:
    def __init__(self, announcer: Announcer) -> None:
        self._announcer = announcer
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def on_change(self, job: JobEvidence) -> None:
        if job.id in self._timers and not job.ended:
            return
        if not any(member.exit and member.exit.status != 0 for member in job.members.values()):
            return
        if waiting := self._timers.get(job.id):
            waiting.cancel()
        delay = LOOKUP_DEADLINE if job.ended else VERDICT_DELAY
        self._timers[job.id] = asyncio.get_running_loop().call_later(delay, self._announce, job)

    def hasten(self, jobs: Iterable[JobEvidence]) -> None:
        for job in jobs:
            if job.id in self._timers:
                self._announce(job)

    def _announce(self, job: JobEvidence) -> None:
        self._timers.pop(job.id).cancel()
        if not job.discarded and not job.tentative:
            self._announcer.verdict(job, diagnose(job))
