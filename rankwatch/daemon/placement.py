"""Gives ranks cgroups of their own where that is harmless, from one thread."""

import asyncio
import errno
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rankwatch.model.evidence import JobEvidence, Member, RankSlot
from rankwatch.model.job_events import Placed
from rankwatch.model.messages import msg
from rankwatch.model.placement import OriginalCgroup, home_of, rank_cgroup
from rankwatch.model.process import CLOCK_TICK, SECOND, ProcessKey
from rankwatch.model.report import Placement
from rankwatch.sources import proc
from rankwatch.sources.placement_facts import ask_systemd, inspect_original_cgroup, unified_cgroup
from rankwatch.system import cgroup_tree
from rankwatch.tracking.placement_rules import reason_in_cgroup, reason_in_job, reason_in_unit

log = logging.getLogger(__name__)

# Memory stays charged to the cgroup in which it was taken, so a late move would undercount.
TOO_LATE = 10 * SECOND
# The ranks of one job start together, and systemd is asked once for all of them.
_ANSWER_LIFETIME = 2.0
_LONGEST_PAUSE = 300.0
# A killed rank that a driver holds in the kernel must not keep its service from restarting.
_STUCK = 30 * SECOND


class RankPlacer:
    """Moves ranks into cgroups of their own, and removes those when their job ends."""

    def __init__(self, never_because: str | None) -> None:
        self._never_because = never_because
        self._thread = ThreadPoolExecutor(1, "placement")
        self._loop = asyncio.get_running_loop()
        # Only that thread changes these two.
        self._original_cgroups: dict[str, set[str]] = {}
        self._asked: tuple[OriginalCgroup, float] | None = None

    async def place(self, job: JobEvidence, rank: Member) -> Placed:
        """Move the rank and its workers into a cgroup of their own, unless they have to stay."""
        assert rank.seat
        if reason := self._never_because or reason_in_job(job, rank.seat):
            return Placed(job, rank, Placement(False, reason))
        family = {member.key for member in job.seated(rank.seat)}
        placement = await self._loop.run_in_executor(
            self._thread, self._place, job.id, rank.seat, rank.key, family, time.monotonic()
        )
        return Placed(job, rank, placement)

    def release(self, job: str) -> None:
        if not self._never_because:
            self._thread.submit(self._release, job)

    def release_if_stuck(self, job: JobEvidence) -> None:
        doomed = [rank.doomed_at for rank in job.with_role("rank") if rank.alive]
        if (
            doomed
            and job.id in self._original_cgroups
            and all(at and time.monotonic_ns() - at > _STUCK for at in doomed)
        ):
            self.release(job.id)

    async def clear_all_but(self, live_jobs: set[str]) -> None:
        """Removes what an earlier daemon left for jobs that have since ended."""

        def clear() -> None:
            for original, job in cgroup_tree.placed_jobs():
                self._original_cgroups.setdefault(job, set()).add(original)
            for job in self._original_cgroups.keys() - (
                set() if self._never_because else live_jobs
            ):
                self._release(job)

        await self._loop.run_in_executor(self._thread, clear)

    async def finish(self) -> None:
        await self._loop.run_in_executor(self._thread, lambda: None)

    def _place(
        self, job: str, slot: RankSlot, rank: ProcessKey, family: set[ProcessKey], found_at: float
    ) -> Placement | None:
        """Move the rank if it may be moved. None when it has gone."""
        cgroup = unified_cgroup(rank.pid)
        if not proc.is_alive(rank):
            return None
        if not cgroup:
            return Placement(False, reason_in_cgroup(OriginalCgroup("", unified=False)))
        original = home_of(cgroup)
        destination = rank_cgroup(original, job, slot.values.rank)

        def belongs(pid: int) -> bool:
            found = proc.stat(pid)
            return bool(found and found.key in family) or proc.descends_from(found, slot.first)

        try:
            if cgroup != destination:
                if reason := self._why_it_stays(rank, cgroup, found_at):
                    return Placement(False, reason)
                self._original_cgroups.setdefault(job, set()).add(original)
                cgroup_tree.place(original, job, slot.values.rank, cgroup, belongs)
        except OSError as error:
            if not proc.is_alive(rank):
                return None
            log.warning("cannot place a rank below %s: %s", original, error)
            return Placement(
                False, msg("its cgroup could not be created: {reason}", reason=error.strerror)
            )
        now_in = unified_cgroup(rank.pid)
        if now_in == destination:
            return Placement(True, None, proc.as_text(destination))
        return Placement(False, msg("it moved itself to another cgroup")) if now_in else None

    def _why_it_stays(self, rank: ProcessKey, cgroup: str, found_at: float) -> str | None:
        original = inspect_original_cgroup(rank.pid, cgroup)
        if reason := reason_in_cgroup(original):
            return reason
        # Its wait in the queue does not count, so ranks that start together are treated alike.
        age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - rank.start * CLOCK_TICK
        if age - (time.monotonic() - found_at) * SECOND > TOO_LATE:
            return msg(
                "it was already running, and a new cgroup would not count the memory that it "
                "already uses"
            )
        asked = self._asked
        if not asked or asked[0].path != original.path or found_at - asked[1] > _ANSWER_LIFETIME:
            ask_systemd(original)
            asked = self._asked = original, time.monotonic()
        return reason_in_unit(asked[0])

    def _release(self, job: str, pause: float = 1) -> None:
        for original in self._original_cgroups.pop(job, ()):
            try:
                cgroup_tree.release(original, job)
            except OSError as error:
                if error.errno != errno.EBUSY and pause == 1:
                    log.warning(
                        "cannot remove the cgroups of job %s below %s: %s", job, original, error
                    )
                self._original_cgroups.setdefault(job, set()).add(original)
        if job in self._original_cgroups:
            again = partial(self._thread.submit, self._release, job, min(2 * pause, _LONGEST_PAUSE))
            self._loop.call_soon_threadsafe(self._loop.call_later, pause, again)
