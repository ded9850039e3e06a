"""Looks up users' names, which can mean a slow directory server."""

import asyncio
from collections.abc import Callable

from rankwatch.daemon.background import Background
from rankwatch.model.evidence import JobEvidence
from rankwatch.sources import proc

_REMEMBERED = 4096


class UserNames:
    def __init__(self, background: Background, changed: Callable[[JobEvidence], None]) -> None:
        self._background = background
        self._changed = changed
        self._names: dict[int, asyncio.Future[str]] = {}

    def enter(self, job: JobEvidence, uid: int) -> None:
        """The job has the number until the name is known."""
        if uid in job.user_names:
            return
        if uid not in self._names:
            if len(self._names) >= _REMEMBERED:
                del self._names[next(iter(self._names))]
            self._names[uid] = self._background.start(proc.user_name, uid)
        name = self._names[uid]
        job.user_names[uid] = name.result() if name.done() else str(uid)

        async def enter_later() -> None:
            job.user_names[uid] = await name
            self._changed(job)

        if not name.done():
            self._background.spawn(enter_later(), lookup=True)
