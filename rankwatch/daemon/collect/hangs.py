"""Follows each job's heartbeats, and examines its ranks when there are none for too long."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from rankwatch.daemon.collect.stacks import sample_all
from rankwatch.daemon.threads import Background, UserThreadQuota
from rankwatch.model.events import Event
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.heartbeats import RankState, RankView, Silence
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.settings import Settings
from rankwatch.sources.base import ProcessInspector
from rankwatch.sources.network import read_network
from rankwatch.sources.rank_state import (
    has_nccl_watchdog,
    holder_of,
    look_at,
    main_cpu,
    those_at_work,
)
from rankwatch.tracking.silence import ActivityMeter, follow, freeze, record_activity, with_state

# Long enough for several turns of PyTorch's watchdog, and of a loop that waits for a lock file.
_POLL_WATCH_SECONDS = 0.6
_LONGEST_BETWEEN_READS = 30 * SECOND
# Stacks cost some 30 ms a rank, and a server can be idle for weeks.
_LONGEST_BETWEEN_EXAMINATIONS = 600 * SECOND
_LONGEST_BETWEEN_SEARCHES = 60 * SECOND
_FURTHER_SAMPLES = 3
_WORTH_A_STACK = SECOND // 2


class _Schedule:
    def __init__(self, silence: Silence) -> None:
        self.silence = silence
        self.busy = False
        self.look = self.examination = self.pause = 0
        self.progressing: set[ProcessKey] = set()


class HangCollector:
    """`judge` is called when a job's stall may have changed. It says if any rank is held up."""

    def __init__(
        self,
        inspector: ProcessInspector | None,
        background: Background,
        settings: Settings,
        apply: Callable[[Iterable[Event]], None],
        judge: Callable[[JobEvidence], bool],
    ) -> None:
        self._inspector = inspector if settings.heartbeats else None
        self._meters: defaultdict[str, ActivityMeter] | None = (
            None if inspector else defaultdict(ActivityMeter)
        )
        self._background = background
        self._shares = UserThreadQuota(background)
        self._min_stall = int(settings.stall_seconds * SECOND)
        self._apply = apply
        self._judge = judge
        self._schedules: dict[str, _Schedule] = {}
        # When to look for a rank's libraries next, and the pause after that; None once it beats.
        self._searches: dict[ProcessKey, tuple[int, int] | None] = {}

    def probe(self, key: ProcessKey, just_mapped: bool) -> None:
        if self._inspector:
            self._background.start_slow(self._inspector.probe_collectives, key, just_mapped)

    def on_tick(self, jobs: Collection[JobEvidence]) -> None:
        running = [job for job in jobs if not job.tentative and not job.ended]
        self._search_for_libraries(running)
        if self._meters:
            self._meters = defaultdict(
                ActivityMeter, {job.id: self._meters[job.id] for job in running}
            )
        for job in running:
            silence = self.update_silence(job)
            if not silence:
                continue
            schedule = self._schedules.get(job.id)
            if not schedule or schedule.silence is not silence:
                schedule = self._schedules[job.id] = _Schedule(silence)
            if not schedule.busy and time.monotonic_ns() >= schedule.look:
                schedule.busy = True
                self._background.spawn(self._look_into(job, schedule))
        self._schedules = {
            job.id: self._schedules[job.id] for job in running if job.id in self._schedules
        }

    def update_silence(self, job: JobEvidence) -> Silence | None:
        """Brings its heartbeats up to date."""
        self.read_heartbeats(job)
        if self._meters is not None:
            pulse, cpu = (
                self._meters[job.id],
                {each.key: main_cpu(each.key.pid) for each in _living(job)},
            )
            record_activity(job, pulse.take(job, cpu, time.monotonic_ns()), pulse.is_training)
        earlier = job.silences.get(job.attempt)
        silence = follow(job, time.monotonic_ns(), self._min_stall)
        if earlier and earlier.is_overdue and earlier is not job.silences.get(job.attempt):
            self._judge(job)
        return silence

    def on_failure(self, job: JobEvidence) -> None:
        """A timeout can come before any stall was noticed, and the launcher will soon end all."""
        self.read_heartbeats(job)
        if silence := freeze(job, time.monotonic_ns(), self._min_stall):
            for rank in job.current_ranks:
                view = silence.views.get(rank.key, RankView())
                silence.views[rank.key] = view.replace(heartbeat=rank.heartbeat)
            self._background.spawn(self._last_look(job, silence), lookup=True)

    def read_heartbeats(self, job: JobEvidence) -> None:
        if self._inspector:
            living = [each.key for each in job.with_role("rank") if each.alive]
            beats = list(filter(None, map(self._inspector.heartbeat, living)))
            for each in beats:
                if each.heartbeat.used:
                    self._searches[each.key] = None
            self._apply(beats)

    def _search_for_libraries(self, jobs: list[JobEvidence]) -> None:
        """For those whose loading the probes did not see."""
        now, earlier, self._searches = time.monotonic_ns(), self._searches, {}
        ranks = (
            rank.key
            for job in jobs
            for rank in job.with_role("rank")
            if rank.alive and job.may_beat(rank)
        )
        for key in ranks if self._inspector else ():
            search = earlier.get(key, (now + SECOND, SECOND))
            if search and now >= search[0]:
                self.probe(key, just_mapped=False)
                search = (now + search[1], min(2 * search[1], _LONGEST_BETWEEN_SEARCHES))
            self._searches[key] = search

    async def _look_into(self, job: JobEvidence, schedule: _Schedule) -> None:
        silence, now = schedule.silence, time.monotonic_ns()
        overdue = now - silence.since >= silence.patience
        pause = min(
            max((now - silence.since) // 4, self._min_stall // 2),
            max(_LONGEST_BETWEEN_READS, self._min_stall // 2),
        )
        schedule.look = (
            now + pause if overdue else max(silence.since + silence.patience, now + pause // 2)
        )
        try:
            views = await self._look(job, silence)
            progressing = {key for key, view in views.items() if view.progressing}
            if progressing != schedule.progressing:
                schedule.progressing, schedule.pause = progressing, 0
                schedule.examination = min(schedule.examination, now + pause)
            examining = overdue and now >= schedule.examination
            if examining:
                await self._examine(job, silence, views)
            if self.update_silence(job) is not silence:
                return
            for rank in job.current_ranks:
                views[rank.key] = views.get(rank.key, RankView()).replace(heartbeat=rank.heartbeat)
            silence.views, silence.until = views, now
            if overdue and self._judge(job):
                schedule.pause = schedule.examination = 0
            elif examining:
                schedule.pause = min(2 * schedule.pause or pause, _LONGEST_BETWEEN_EXAMINATIONS)
                schedule.examination = now + schedule.pause
        finally:
            schedule.busy = False

    async def _last_look(self, job: JobEvidence, silence: Silence) -> None:
        silence.views |= await self._look(job, silence)
        if (silence.frozen_at or 0) - silence.since >= _WORTH_A_STACK:
            self._background.spawn(self._last_stacks(job, silence))

    async def _last_stacks(self, job: JobEvidence, silence: Silence) -> None:
        await self._take_stacks(job, silence.views)
        await self._read_network(job, silence, silence.views)
        self._judge(job)

    async def _look(self, job: JobEvidence, silence: Silence) -> dict[ProcessKey, RankView]:
        families = {
            rank.key: [
                each.key for each in job.seated(rank.seat) if each.role == "worker" and each.alive
            ]
            for rank in _living(job)
        }

        def look_at_ranks() -> dict[ProcessKey, RankState | None]:
            return {key: look_at(key, workers) for key, workers in families.items()}

        looks = await self._shares.call(job.uid, look_at_ranks) or {}
        return {
            key: with_state(silence.views.get(key, RankView()), looks.get(key)) for key in families
        }

    async def _examine(
        self, job: JobEvidence, silence: Silence, views: dict[ProcessKey, RankView]
    ) -> None:
        communicates = "torch" in job.frameworks or any(each.heartbeat for each in _living(job))
        await self._listen_closely(job, views)
        await self._background.start_slow(_find_lock_holders, views)
        self.read_heartbeats(job)
        if communicates or any(each.polled_file or each.is_obstructed for each in views.values()):
            await self._take_stacks(job, views)
            if self._meters is not None:
                await self._find_unmoved(views)
        await self._read_network(job, silence, views)

    async def _find_unmoved(self, views: dict[ProcessKey, RankView]) -> None:
        """A rank that waits for its GPU spins, and looks like one that computes."""
        spinning = [key for key, view in views.items() if view.main_stack and not view.still]
        for _ in range(_FURTHER_SAMPLES):
            await asyncio.sleep(_POLL_WATCH_SECONDS / _FURTHER_SAMPLES if spinning else 0)
            spinning = [
                key
                for key, stacks in (await sample_all(self._background, spinning)).items()
                if RankView(stacks=stacks).main_stack == views[key].main_stack
            ]
        for key, view in views.items():
            view.unmoved = key in spinning

    async def _listen_closely(self, job: JobEvidence, views: dict[ProcessKey, RankView]) -> None:
        """For what a rank asks about again and again: a lock file, or unfinished NCCL work."""
        if not self._inspector:
            return
        sleepers = [
            key
            for key, view in views.items()
            if not view.still and not view.busy and (not view.wait or view.wait.kind == "sleep")
        ]
        with_nccl = [
            rank.key for rank in _living(job) if rank.heartbeat and rank.heartbeat.has_called_nccl
        ]
        start = self._background.start_slow
        polling = await start(lambda: [key for key in with_nccl if has_nccl_watchdog(key.pid)])
        files = await start(self._inspector.watch_polls, sleepers, polling, _POLL_WATCH_SECONDS)
        for key, view in views.items():
            view.polled_file, view.polls_sought = files.get(key), key in polling

    async def _take_stacks(self, job: JobEvidence, views: dict[ProcessKey, RankView]) -> None:
        wanted = [
            rank.key
            for rank in _living(job)
            if (view := views.get(rank.key))
            # A thread that has not run since is where it was.
            and not (view.stacks and view.look and view.look.main_cpu == view.cpu_at_stacks)
        ]
        for key, stacks in (await sample_all(self._background, wanted)).items():
            view = views[key]
            view.stacks, view.cpu_at_stacks = stacks, view.look.main_cpu if view.look else None

    async def _read_network(
        self, job: JobEvidence, silence: Silence, views: dict[ProcessKey, RankView]
    ) -> None:
        ranks = _living(job)
        beats = [each.heartbeat for each in ranks if each.heartbeat]
        may_wait = any(
            each.finished is False or each.polled or each.transfers or not beat.is_current(each)
            for beat in beats
            for each in beat.used
        )
        if may_wait or any(each.is_in_process_group for each in views.values()):
            pids = [each.key.pid for each in ranks]
            silence.network = (
                await self._background.start_slow(read_network, pids) or silence.network
            )


def _find_lock_holders(views: dict[ProcessKey, RankView]) -> None:
    for key, view in views.items():
        polled = holder_of(view.polled_file, key.pid) if view.polled_file else None
        view.lock_holder = (view.wait and view.wait.holder) or polled
    # A rank that holds one may be spinning in a collective, which is no work.
    outsiders = {each.lock_holder or 0 for each in views.values()} - {
        0,
        *(key.pid for key in views),
    }
    working = those_at_work(outsiders)
    for view in views.values():
        view.lock_holder_works = view.lock_holder in working


def _living(job: JobEvidence) -> list[Member]:
    return [each for each in job.current_ranks if each.alive]
