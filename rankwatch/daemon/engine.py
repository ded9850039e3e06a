"""Feeds the sources' events to the tracker, and carries out the tracker's requests."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from functools import partial

from rankwatch import __version__
from rankwatch.daemon import store_writer
from rankwatch.daemon.collect.gpus import GpuMonitor
from rankwatch.daemon.collect.hangs import HangCollector
from rankwatch.daemon.collect.memory import Sampling, is_dormant, pause_for
from rankwatch.daemon.collect.output import Listening
from rankwatch.daemon.collect.processes import Inspecting, UserNames
from rankwatch.daemon.collect.stacks import StackSampling
from rankwatch.daemon.event_reader import LARGE_READ, EventReader
from rankwatch.daemon.notify import Announcer, Verdicts
from rankwatch.daemon.placement import Placing
from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.daemon.threads import READ_DEADLINE, Background
from rankwatch.diagnosis import diagnose
from rankwatch.model.checkup import DaemonStatus
from rankwatch.model.events import Described, Event
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import ProcessKey
from rankwatch.model.settings import Settings
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.existing_processes import running_trees
from rankwatch.sources.leases import take_lease
from rankwatch.sources.node import follow_clock_steps, this_node
from rankwatch.sources.tiers import open_source
from rankwatch.system import manager
from rankwatch.tracking import requests
from rankwatch.tracking.launchers import KEPT_VARIABLES, RANK_MARKERS
from rankwatch.tracking.memory_warning import FASTEST, ceilings, sampling_interval, warn
from rankwatch.tracking.tracker import Tracker

log = logging.getLogger(__name__)

ADOPTION_DEADLINE = 30.0
SECONDS_BETWEEN_REPAIRS = 2.0


class Engine:
    """Watches the whole node, or only `top` and the commands that it is handed."""

    def __init__(
        self,
        archive: StoreWriter,
        settings: Settings,
        *,
        whole_node: bool,
        top: ProcessKey | None,
        tier: str | None,
    ) -> None:
        self.archive = archive
        self.top = top
        self._settings = settings
        self._interest = WatchFilter(
            KEPT_VARIABLES, RANK_MARKERS, whole_node, settings.probe_hits_per_second
        )
        self._source, reason = open_source(self._interest, tier)
        self.node = this_node(self._source.tier, reason)
        self.tracker = Tracker(self.node, top)
        self.background = Background()

        # Root in a container owns no more than its jobs do.
        is_contained = self.node.tier == "procfs" and not self.node.sees_kernel_pids
        self.owns_node = whole_node and os.geteuid() == 0 and not is_contained
        self.node.is_service = whole_node and manager.is_supervised()
        if not top and not self.node.is_service and (folder := archive.folder):
            self.node.lease = take_lease(folder)
        unplaced = None if settings.placement else "placement is off in the settings"
        self.placing = Placing(unplaced if self.owns_node else "only the node's daemon moves ranks")
        self._sampling = Sampling(self.background, self._apply_readings)
        insight = self._source.insight
        self._stacks = StackSampling(insight, self.background, self._apply_readings)
        self.inspecting = Inspecting(
            insight, self.background, self.apply, archive.save, settings.system_calls
        )
        self.vigil = HangCollector(
            insight, self.background, settings, self.apply, self._judge_silence
        )
        self.listening = None if insight else Listening(self.background, self._changed)
        self._gpus = GpuMonitor(settings, self._apply_readings)
        self.announcer = Announcer(archive, self.owns_node and settings.journal)
        self._verdicts = Verdicts(self.announcer)
        self._user_names = UserNames(self.background, archive.save)
        self._new_rank = asyncio.Event()
        self._progress = asyncio.Event()
        self._lost = self._repaired = 0
        self._repairing: asyncio.Task[None] | None = None
        self._is_dozing = True
        self._is_short_of_memory = False

        self._intake = EventReader(self._source, tier != "procfs", self._take_in)
        self.background.spawn(self._beat_forever())

    def pump(self) -> bool:
        """Whether there were events."""
        return bool(self._intake.read())

    def apply(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                self.carry_out(self.tracker.apply(event))
            except Exception:
                log.exception("dropped a %s event", type(event).__name__)

    def carry_out(self, asked: list[requests.Request]) -> None:
        for request in asked:
            match request:
                case requests.Watch():
                    self._watch(request.key, request.descendants)
                    self._sampling.measure_soon(request.key)
                    if request.descendants or self._is_dozing:
                        self._new_rank.set()
                case requests.Inspect():
                    self.inspecting.inspect(request.job, request.member, request.embeds_python)
                    if self.listening:
                        self.listening.on_exec(request.job)
                case requests.InspectFork():
                    self.inspecting.inspect_fork(request.child)
                case requests.ProbeGroups():
                    self.inspecting.probe_groups(request.key)
                case requests.ProbeCollectives():
                    self.vigil.probe(request.key, request.just_mapped)
                case requests.ExamineRanks():
                    self.vigil.on_failure(request.job)
                case requests.ReadOutput():
                    self.inspecting.read_output(request.keys)
                case requests.NameFaults():
                    self.inspecting.name_faults(request.job, request.member)
                case requests.ListLeftovers():
                    self.inspecting.list_leftovers(request.job)
                case requests.Unwatch():
                    self._source.unwatch(request.key)
                case requests.Adopt():
                    self.background.spawn(self._adopt_below(request.key))
                case requests.Describe():
                    self.background.spawn(self._describe(request.key), lookup=True)
                case requests.NameUser():
                    self._user_names.enter(request.job, request.uid)
                case requests.PlaceRank():
                    self.inspecting.give_priority(request.job, request.rank)
                    self.background.spawn(self._place(request))
                case requests.Recall():
                    self.archive.recall(request.job)
                case requests.TakeCensus():
                    self._sampling.explain_kill(
                        request.job, partial(self._census_taken, request.job)
                    )
                case requests.Save():
                    self._changed(request.job)
                case requests.Discard():
                    self.archive.discard(request.job)
                    self.placing.release(request.job.id)
                    self._progress.set()

    def status(self) -> DaemonStatus:
        return DaemonStatus(
            __version__,
            self.node.tier or "",
            self.node.tier_reason,
            self._source.lost(),
            self.archive.problem,
            len(self.archive.unsaved),
            self.archive.dropped_jobs,
            self.archive.set_aside,
        )

    async def settle(self) -> None:
        """Takes in everything that has happened so far."""
        self._follow_clock()
        self._intake.catch_up()
        await self.background.finish_lookups()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Checked whenever a job changes, and at each beat."""
        while not condition():
            self._progress.clear()
            await self._progress.wait()

    async def adopt(self) -> None:
        roots = {self.top} if self.top else set()
        if self.top:
            self._source.watch(self.top, descendants=True)
        # The second scan finds what was forked before the first one's processes were watched.
        for _ in range(2):
            self.pump()
            members = {key for job in self.tracker.jobs.values() for key in job.members}
            roots |= {key for key in members if self.tracker.follows(key)}
            found = await self.background.call(
                running_trees, self._interest, roots, deadline=ADOPTION_DEADLINE
            )
            self.pump()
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
        """Those that would otherwise wait a little longer."""
        jobs = list(self.tracker.jobs.values()) if only is None else only
        self._verdicts.hasten(job for job in jobs if job.ended or not only_ended)

    async def stop(self) -> None:
        await self.settle()
        self.announce_verdicts()
        self._gpus.stop()
        for job in self.tracker.jobs.values():
            job.watcher_left = True
            self.vigil.read_heartbeats(job)
            self.archive.save(job)
        last_work = [
            self.background.spawn(self.archive.flush()),
            self.background.spawn(self.placing.finish()),
        ]
        await asyncio.wait(last_work, timeout=READ_DEADLINE)

    def _take_in(self, events: list[Event]) -> None:
        if len(events) >= LARGE_READ:
            self._notice_losses()  # first, while the jobs that these events end are still alive
        self._follow_clock()
        self.apply(events)

    def _watch(self, key: ProcessKey, descendants: bool) -> None:
        self._source.watch(key, descendants)
        self._intake.read_soon()  # if it has gone, its exit is now waiting

    def _apply_readings(self, events: Iterable[Event]) -> None:
        self.pump()
        self.apply(events)

    def _changed(self, job: JobEvidence) -> None:
        self.archive.save(job)
        self._progress.set()
        if self.listening:
            self.listening.on_change(job)
        if job.ended:
            self.placing.release(job.id)
        self._verdicts.on_change(job)

    def _judge_silence(self, job: JobEvidence) -> bool:
        report = diagnose(job)
        self.announcer.stall(job, report)
        if (silence := job.silences.get(job.attempt)) and (stall := report.job.stall):
            silence.stalled_by = [
                each.pid
                for each in report.findings
                if each.pid and each.role == "rank" and each.rank in stall.ranks
            ]
        held_up = bool(report.job.stall or report.job.waiting)
        if held_up or job.ended:
            self.archive.save(job)
        return held_up

    def _census_taken(self, job: JobEvidence) -> None:
        for census in job.censuses:
            for neighbour in census.neighbours:
                self._user_names.enter(job, neighbour.process.uid)
        self.archive.save(job)

    async def _place(self, request: requests.PlaceRank) -> None:
        await self.placing.place(request.job, request.rank)
        placement = request.job.record_of(request.rank).placement
        if placement and placement.placed and request.rank.alive:
            self._sampling.measure_soon(request.rank.key)
        if request.job.ended or request.job.discarded:
            self.placing.release(request.job.id)

    async def _adopt_below(self, key: ProcessKey) -> None:
        interest = self._interest.replace(whole_node=False)
        found = await self.background.call(running_trees, interest, {key}) or []
        self.pump()
        for event in found:
            # What the probes have already told of is known better than /proc shows it.
            if not self.tracker.knows(event.process.key) and proc.is_alive(event.process.key):
                self.apply([event])

    async def _describe(self, key: ProcessKey) -> None:
        command = await self.background.call(proc.command, key.pid)
        if command and proc.is_alive(key):
            self.apply([Described(key, command)])

    async def _beat_forever(self) -> None:
        """With no job and no Python on the node, nothing wakes the daemon."""
        interval = self._settings.sample_seconds
        while True:
            self._is_dozing = all(map(is_dormant, self.tracker.jobs.values()))
            pause = pause_for(self.tracker.jobs.values(), interval)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._new_rank.wait(), pause if self.tracker.jobs else None)
                await asyncio.sleep(FASTEST)
            self._new_rank.clear()
            try:
                interval = await self._sample()
                self._follow_clock()
                self._notice_losses()
                self.carry_out(self.tracker.advance(time.monotonic_ns()))
                for observer in (self.inspecting, self.listening, self.vigil, self._gpus):
                    if observer:
                        observer.on_beat(self.tracker.jobs.values())
            except Exception:
                log.exception("a round of sampling failed")
            self._progress.set()
            shares_their_fate = not self.node.is_service and not self.top
            for job in list(self.tracker.jobs.values()):
                if store_writer.is_due(job, shares_their_fate, self._is_short_of_memory):
                    self.archive.save(job)

    async def _sample(self) -> float:
        """Returns how soon to do it again."""
        for key in await self._sampling.measure(self.tracker.jobs.values()):
            if not proc.is_alive(key):
                self._watch(key, descendants=False)
        jobs = [(job, ceilings(job)) for job in self.tracker.jobs.values() if not job.tentative]
        candidates = [job for job in self.tracker.jobs.values() if job.is_candidate]
        self._sampling.look_closer(jobs, candidates)
        self._stacks.on_beat(jobs)
        for job, _ in jobs:
            self.placing.release_if_stuck(job)
        for job, its_ceilings in jobs if self._settings.memory_warnings else []:
            if warning := warn(job, its_ceilings, 60 * self._settings.warning_minutes):
                self.announcer.warning(job, warning)
        all_ceilings = [ceiling for _, its_ceilings in jobs for ceiling in its_ceilings]
        self._is_short_of_memory = any(each.is_imminent for each in all_ceilings)
        interval = sampling_interval(all_ceilings, self._settings.sample_seconds)
        # Jobs that are ending wait for the next beat.
        return min(interval, 1) if any(not each for _, each in jobs) else interval

    def _follow_clock(self) -> None:
        before = self.node.clock_offset
        follow_clock_steps(self.node)
        if step := self.node.clock_offset - before:
            self.carry_out(self.tracker.follow_clock(step))

    def _notice_losses(self) -> None:
        if (lost := self._source.lost()) <= self._lost:
            return
        self._lost = lost
        self.tracker.note_losses(time.monotonic_ns())
        if not self._repairing or self._repairing.done():
            self._repairing = self.background.spawn(self._repair_losses())

    async def _repair_losses(self) -> None:
        while self._repaired < self._lost:
            log.warning("%d events were lost; reading /proc again", self._lost - self._repaired)
            self._repaired, start = self._lost, time.monotonic()
            for job in list(self.tracker.jobs.values()):
                for member in [each for each in job.members.values() if each.alive]:
                    self._source.watch(member.key, self.tracker.follows(member.key))
            if self._source.insight:
                self._source.insight.forget_dead_writers()
            await self.background.spawn(self.adopt(), lookup=True)
            # A storm that goes on must not keep the daemon reading /proc.
            await asyncio.sleep(max(SECONDS_BETWEEN_REPAIRS, 5 * (time.monotonic() - start)))
