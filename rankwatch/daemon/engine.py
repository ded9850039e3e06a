"""Feeds the sources' events to the tracker, and carries out the tracker's requests."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable

from rankwatch import __version__
from rankwatch.daemon.collect.devices import DeviceCollector
from rankwatch.daemon.collect.dumps import DumpCollector
from rankwatch.daemon.collect.gpus import GpuMonitor
from rankwatch.daemon.collect.hangs import HangCollector
from rankwatch.daemon.collect.links import LinkCollector
from rankwatch.daemon.collect.memory import MemoryCollector, is_dormant, pause_for, usual_interval
from rankwatch.daemon.collect.output import OutputCollector
from rankwatch.daemon.collect.pace import PaceCollector
from rankwatch.daemon.collect.pods import name_pod
from rankwatch.daemon.collect.processes import ProcessCollector, UserNames
from rankwatch.daemon.collect.stacks import StackCollector
from rankwatch.daemon.event_reader import LARGE_READ, EventReader
from rankwatch.daemon.notify import Announcer, Verdicts
from rankwatch.daemon.placement import RankPlacer
from rankwatch.daemon.save_intervals import is_due
from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.daemon.threads import READ_DEADLINE, Background
from rankwatch.model.checkup import DaemonStatus
from rankwatch.model.events import Described, Event
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import JobEvent, WatcherLeft
from rankwatch.model.messages import msg
from rankwatch.model.process import ProcessKey
from rankwatch.model.settings import Settings
from rankwatch.query import safe_diagnosis
from rankwatch.sources import pods, proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.existing_processes import running_trees
from rankwatch.sources.leases import take_lease
from rankwatch.sources.node import clock_step, this_node
from rankwatch.sources.tiers import open_source
from rankwatch.system import manager
from rankwatch.tracking import requests
from rankwatch.tracking.launchers import KEPT_VARIABLES, RANK_MARKERS
from rankwatch.tracking.memory_warning import FASTEST, memory_limits, sampling_interval
from rankwatch.tracking.tracker import Tracker

log = logging.getLogger(__name__)

ADOPTION_DEADLINE = 30.0
SECONDS_BETWEEN_REPAIRS = 2.0


class Engine:
    """Watches the whole node, or only `top` and the commands that it is handed."""

    def __init__(
        self,
        writer: StoreWriter,
        settings: Settings,
        *,
        whole_node: bool,
        top: ProcessKey | None,
        tier: str | None,
        is_embedded: bool = False,
    ) -> None:
        self.writer = writer
        writer.apply = self.apply
        self.top = top
        self._settings = settings
        self._filter = WatchFilter(
            KEPT_VARIABLES, RANK_MARKERS, whole_node, settings.probe_hits_per_second
        )
        self._source, reason = open_source(self._filter, tier)
        is_service = whole_node and manager.is_supervised()
        lease = take_lease(writer.folder) if writer.folder and not (top or is_service) else None
        self.node = this_node(self._source.tier, reason).replace(is_service=is_service, lease=lease)
        if whole_node and os.geteuid() == 0 and (self.node.sees_kernel_pids or pods.has_kubelet()):
            self.node.has_pods, self.node.own_pod = True, pods.own_pod_uid()
        self.tracker = Tracker(self.node, top, settings)
        self.background = Background()

        # Root in a container owns no more than its jobs do.
        is_contained = self.node.tier == "procfs" and not self.node.sees_kernel_pids
        self.owns_node = whole_node and os.geteuid() == 0 and not is_contained
        unplaced = None if settings.placement else msg("placement is off in the settings")
        self.placer = RankPlacer(
            unplaced if self.owns_node else msg("only the node's daemon moves ranks")
        )
        inspector = self._source.inspector
        self._memory = MemoryCollector(self.background, self.apply, self.read_events, inspector)
        self._stacks = StackCollector(inspector, self.background, self._apply_readings)
        self.processes = ProcessCollector(
            inspector, self.background, self.apply, settings.system_calls
        )
        self.hangs = HangCollector(inspector, self.background, settings, self.apply)
        self._pace = PaceCollector(settings, self.apply, self.tracker.paces.profile_of)
        self.output = None if inspector else OutputCollector(self.background, self.apply)
        self._dumps = None if inspector else DumpCollector(self.background, self.apply)
        self.hook = None
        if is_embedded and not inspector:
            from rankwatch.daemon.collect.hook import HookCollector  # late, to save 0.8 MB

            self.hook = HookCollector(self.background, self.tracker.jobs, self.apply)
        self._tick_soon = asyncio.Event()
        self._devices = DeviceCollector(self.background, self._tick_soon.set)
        self._links = LinkCollector(self.background, self.apply, self._devices.files_of)
        self._gpus = GpuMonitor(settings, self._apply_readings, self._devices.gpus_in_use)
        self.announcer = Announcer(writer, self.owns_node and settings.journal)
        self._verdicts = Verdicts(
            self.announcer,
            self.apply,
            writer.report_on,
            lambda job: bool(self.output and self.output.is_reading(job)),
        )
        self._user_names = UserNames(self.background, self.apply)
        self._progress = asyncio.Event()
        self._lost = self._repaired = 0
        self._repairing: asyncio.Task[None] | None = None
        self._is_idle = True
        self._is_short_of_memory = False

        self._reader = EventReader(self._source, tier != "procfs", self._on_events)
        self.background.spawn(self._tick_forever())

    def read_events(self) -> bool:
        """Apply the events that are waiting. Return whether there were any."""
        return bool(self._reader.read())

    def apply(self, events: Iterable[Event | JobEvent]) -> None:
        """Give each event to the tracker, and carry out the requests that it returns."""
        for event in events:
            try:
                self.carry_out(self.tracker.apply(event))
            except Exception:
                log.exception("dropped a %s event", type(event).__name__)

    def carry_out(self, asked: list[requests.Request]) -> None:
        """Pass each of the tracker's requests to the part of the daemon that serves it."""
        owner_of = self.tracker.owner_of
        for request in asked:
            match request:
                case requests.Watch():
                    self._watch(request.key, request.descendants)
                    self._memory.measure_soon(request.key)
                    if request.descendants or self._is_idle:
                        self._tick_soon.set()
                case requests.Inspect():
                    self.processes.inspect(request.job, request.member, request.embeds_python)
                    if self.output:
                        self.output.on_exec(request.job)
                case requests.InspectFork():
                    self.processes.inspect_fork(request.child, request.parent)
                case requests.ProbeGroups() if (uid := owner_of(request.key)) is not None:
                    self.processes.probe_groups(uid, request.key)
                case requests.ProbeCollectives() if (uid := owner_of(request.key)) is not None:
                    self.hangs.probe(uid, request.key, request.just_mapped)
                case requests.ReadLastHeartbeats():
                    self.hangs.on_failure(request.job)
                case requests.ExamineRanks():
                    self.background.spawn(self.hangs.examine(request))
                case requests.ExamineFailingRanks():
                    self.background.spawn(self.hangs.examine_failing(request), lookup=True)
                # Without a diagnosis, a stall is not known to have cleared.
                case requests.ReviewStall() if report := safe_diagnosis.try_diagnose(request.job):
                    self.apply(self.announcer.stall(request.job, report))
                case requests.ReviewProfile():
                    self.apply(self.announcer.slow(request.job, request.profile))
                case requests.AnnounceRecovery():
                    self.announcer.recovery(request.job)
                case requests.AnnounceWarning():
                    self.announcer.warning(request.job, request.warning)
                case requests.ReadOutput():
                    self.processes.read_output(request.keys)
                case requests.NameFaults():
                    self.processes.name_faults(request.job, request.member)
                case requests.ListLeftovers():
                    self.processes.list_leftovers(request.job)
                case requests.Unwatch():
                    self._source.unwatch(request.key)
                case requests.Adopt() if (uid := owner_of(request.key)) is not None:
                    self.background.spawn(self._adopt_below(uid, request.key))
                case requests.Describe() if (uid := owner_of(request.key)) is not None:
                    self.background.spawn(self._describe(uid, request.key), lookup=True)
                case requests.NamePod():
                    name_pod(request.job, self.background, self.apply)
                case requests.NameUser():
                    self._user_names.look_up(request.job, request.uid)
                case requests.PlaceRank():
                    self.processes.give_priority(request.job, request.rank)
                    self.background.spawn(self._place(request))
                case requests.FindEarlierDeaths():
                    self.writer.find_earlier_deaths(request.job)
                case requests.FindMemoryHolders():
                    self._memory.explain_kill(request.job)
                case requests.Save():
                    self._changed(request.job)
                case requests.SaveDetails():
                    self.writer.save(request.job)
                case requests.Discard():
                    self.writer.discard(request.job)
                    self.placer.release(request.job.id)
                    self._progress.set()

    def status(self) -> DaemonStatus:
        return DaemonStatus(
            __version__,
            self.node.tier or "",
            self.node.tier_reason,
            self._source.lost(),
            self.writer.problem,
            len(self.writer.unsaved),
            self.writer.dropped_jobs,
            self.writer.set_aside,
            undiagnosed_jobs=safe_diagnosis.failures.count,
            call_probes=self.processes.call_probes,
        )

    async def settle(self) -> None:
        """Apply everything that has happened so far, and wait briefly for lookups."""
        self._follow_clock()
        self._reader.catch_up()
        await self.background.finish_lookups()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition, which is checked whenever a job changes and at each tick."""
        while not condition():
            await self.progress()

    async def progress(self) -> None:
        """Wait until a job changes, or for the next tick."""
        self._progress.clear()
        await self._progress.wait()

    async def adopt(self) -> None:
        """Find the processes that were running before they could be seen to start."""
        roots = {self.top} if self.top else set()
        if self.top:
            self._source.watch(self.top, descendants=True)
        # The second scan finds what was forked before the first one's processes were watched.
        for _ in range(2):
            self.read_events()
            members = {key for job in self.tracker.jobs.values() for key in job.members}
            roots |= {key for key in members if self.tracker.follows(key)}
            found = await self.background.call(
                running_trees, self._filter, roots, deadline=ADOPTION_DEADLINE
            )
            self.read_events()
            for event in found or []:
                if event.process.key == self.node.watcher:
                    continue
                if self.top:
                    self._source.watch(event.process.key, descendants=True)
                if proc.is_alive(event.process.key):
                    self.apply([event])

    def announce_verdicts(
        self, only_ended: bool = False, only: list[JobEvidence] | None = None
    ) -> None:
        """Announce now the verdicts that would otherwise wait a little longer."""
        jobs = list(self.tracker.jobs.values()) if only is None else only
        self._verdicts.announce_now(job for job in jobs if job.ended or not only_ended)

    async def stop(self) -> None:
        """Announce and save what is known, so that the next watcher can take over."""
        await self.settle()
        if self.hook:
            await self.hook.read()
            await self.hook.stop()
        self.announce_verdicts()
        self._gpus.stop()
        for job in self.tracker.jobs.values():
            self.hangs.read_heartbeats(job)
            self.apply([WatcherLeft(job)])
        last_work = [
            self.background.spawn(self.writer.flush()),
            self.background.spawn(self.placer.finish()),
        ]
        await asyncio.wait(last_work, timeout=READ_DEADLINE)

    def _on_events(self, events: list[Event]) -> None:
        if len(events) >= LARGE_READ:
            self._notice_losses()  # first, while the jobs that these events end are still alive
        self._follow_clock()
        self.apply(events)

    def _watch(self, key: ProcessKey, descendants: bool) -> None:
        self._source.watch(key, descendants)
        self._reader.read_soon()  # if it has gone, its exit is now waiting

    def _apply_readings(self, events: Iterable[Event]) -> None:
        self.read_events()
        self.apply(events)

    def _changed(self, job: JobEvidence) -> None:
        self.writer.save(job)
        self._progress.set()
        if self.output:
            self.output.on_change(job)
        if self.hook:
            self.hook.on_change(job)
        if self._dumps:
            self._dumps.on_change(job)
        if job.ended:
            self.placer.release(job.id)
        self._verdicts.on_change(job)

    async def _place(self, request: requests.PlaceRank) -> None:
        self.apply([await self.placer.place(request.job, request.rank)])
        placement = request.job.record_of(request.rank).placement
        if placement and placement.placed and request.rank.alive:
            self._memory.measure_soon(request.rank.key)
        if request.job.ended or request.job.discarded:
            self.placer.release(request.job.id)

    async def _adopt_below(self, uid: int, key: ProcessKey) -> None:
        watch_filter = self._filter.replace(whole_node=False)
        found = await self.background.read(uid, running_trees, watch_filter, {key}) or []
        self.read_events()
        for event in found:
            # What the probes have already told of is known better than /proc shows it.
            if not self.tracker.knows(event.process.key) and proc.is_alive(event.process.key):
                self.apply([event])

    async def _describe(self, uid: int, key: ProcessKey) -> None:
        command = await self.background.read(uid, proc.command, key.pid)
        if command and proc.is_alive(key):
            self.apply([Described(key, command)])

    async def _tick_forever(self) -> None:
        """Do the periodic work. With no job and no Python on the node, there are no ticks."""
        interval = self._settings.sample_seconds
        while True:
            self._is_idle = all(map(is_dormant, self.tracker.jobs.values()))
            pause = pause_for(self.tracker.jobs.values(), interval)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._tick_soon.wait(), pause if self.tracker.jobs else None)
                await asyncio.sleep(FASTEST)
            self._tick_soon.clear()
            try:
                interval = await self._sample()
                self._follow_clock()
                self._notice_losses()
                self.carry_out(self.tracker.advance(time.monotonic_ns()))
                self._devices.on_tick(self.tracker.jobs.values())
                self._links.on_tick(self.tracker.jobs.values())
                readers = self.processes, self.output, self.hook, self._dumps
                for observer in (*readers, self.hangs, self._pace, self._gpus):
                    if observer:
                        observer.on_tick(self.tracker.jobs.values())
            except Exception:
                log.exception("a round of sampling failed")
            self._progress.set()
            may_die_with_jobs = not self.node.is_service and not self.top
            for job in list(self.tracker.jobs.values()):
                if is_due(job, may_die_with_jobs, self._is_short_of_memory):
                    self.writer.save(job)

    async def _sample(self) -> float:
        """Sample memory and stacks. Return how soon to do it again."""
        for key in await self._memory.measure(self.tracker.jobs.values()):
            if not proc.is_alive(key):
                self._watch(key, descendants=False)
        jobs = [
            (job, memory_limits(job)) for job in self.tracker.jobs.values() if not job.tentative
        ]
        candidates = [job for job in self.tracker.jobs.values() if job.is_candidate]
        self._memory.measure_details(jobs, candidates)
        self._stacks.on_tick(jobs)
        for job, limits in jobs:
            self.placer.release_if_stuck(job)
            self.carry_out(self.tracker.check_memory(job, limits))
        all_limits = [limit for _, limits in jobs for limit in limits]
        self._is_short_of_memory = any(limit.is_imminent for limit in all_limits)
        usual = usual_interval(self.tracker.jobs.values(), self._settings.sample_seconds)
        interval = sampling_interval(all_limits, usual)
        # Jobs that are ending wait for the next tick.
        return min(interval, 1) if any(not job for _, job in jobs) else interval

    def _follow_clock(self) -> None:
        if step := clock_step(self.node):
            self.apply([step])

    def _notice_losses(self) -> None:
        if (lost := self._source.lost()) <= self._lost:
            return
        self._lost = lost
        self.carry_out(self.tracker.note_losses(time.monotonic_ns()))
        if not self._repairing or self._repairing.done():
            self._repairing = self.background.spawn(self._repair_losses())

    async def _repair_losses(self) -> None:
        is_behind = False
        while self._repaired < self._lost or is_behind:
            if unrepaired := self._lost - self._repaired:
                log.warning("%d events were lost; reading /proc again", unrepaired)
            self._repaired, start = self._lost, time.monotonic()
            # A fork that is still unread can be of a process whose exit was lost.
            is_behind = self._source.has_backlog
            for job in list(self.tracker.jobs.values()):
                for member in [member for member in job.members.values() if member.alive]:
                    self._source.watch(member.key, self.tracker.follows(member.key))
            if self._source.inspector:
                self._source.inspector.forget_dead_writers()
            await self.background.spawn(self.adopt(), lookup=True)
            # A storm that goes on must not keep the daemon reading /proc.
            await asyncio.sleep(max(SECONDS_BETWEEN_REPAIRS, 5 * (time.monotonic() - start)))
