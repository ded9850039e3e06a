"""Finds the names of a job's pod and container."""

import asyncio

from rankwatch.daemon.threads import Background
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import Apply, PodDescribed
from rankwatch.sources.pods import find_pod

# The kubelet links a container's log a moment after its start.
_PAUSES = (0.2, 1.0, 5.0)


def name_pod(job: JobEvidence, background: Background, apply: Apply) -> None:
    async def look() -> None:
        if job.container and (pod := await background.call(find_pod, job.container)):
            apply([PodDescribed(job, pod)])

    async def look_again() -> None:
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            if job.discarded or (job.pod and job.pod.container):
                return
            await look()

    background.spawn(look(), lookup=True)
    background.spawn(look_again())
