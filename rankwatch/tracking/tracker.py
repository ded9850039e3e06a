"""Applies events to the evidence of live jobs, and decides when a job has ended."""

import signal
import time

from rankwatch.model import events
from rankwatch.model.clusters import container_at
from rankwatch.model.events import Event
from rankwatch.model.evidence import JobEvidence, Member, Node
from rankwatch.model.job_events import (
    EarlierDeathsFound,
    FoundSlow,
    JobEvent,
    PaceSampled,
    SilenceEvent,
)
from rankwatch.model.oom_daemons import memory_watchdog
from rankwatch.model.process import SECOND, OomLogEntry, Process, ProcessKey
from rankwatch.model.requests import RegisterRank
from rankwatch.model.settings import Settings
from rankwatch.tracking import wrappers
from rankwatch.tracking.clusters import note_container
from rankwatch.tracking.gpus import Gpus
from rankwatch.tracking.helpers import Helpers
from rankwatch.tracking.job_detection import has_failed, only_hosted_others
from rankwatch.tracking.job_facts import record_job_event
from rankwatch.tracking.memory import record_memory
from rankwatch.tracking.memory_warning import MemoryLimit, warn
from rankwatch.tracking.pace import Paces
from rankwatch.tracking.process_facts import (
    Relays,
    follow_clock,
    follow_step,
    record_last_moments,
    record_slurm_message,
    remember_signal,
)
from rankwatch.tracking.ranks_without_env import may_form_unnamed_group
from rankwatch.tracking.registration import register_rank
from rankwatch.tracking.registry import Registry
from rankwatch.tracking.requests import (
    AnnounceWarning,
    FindMemoryHolders,
    Inspect,
    ListLeftovers,
    NameFaults,
    NameUser,
    PlaceRank,
    ProbeCollectives,
    ProbeGroups,
    ReadLastHeartbeats,
    ReadOutput,
    Request,
    Save,
    Unwatch,
    Watch,
)
from rankwatch.tracking.roles import Roles
from rankwatch.tracking.sharing import SharedRecords
from rankwatch.tracking.silence import Silences

# How long a job whose ranks are dead waits for further ranks, or for its launcher's end.
GRACE = 2 * SECOND
# How long an ended job still takes evidence, such as the kernel log's line about its death.
LINGER = 2 * SECOND
# Or until so many of its user's later jobs have started and ended, as in a loop of restarts.
MAX_LATER_JOBS = 32
ONE_SHUTDOWN = 2 * SECOND
MAX_PEERS = 64
MAX_TENTATIVE = 64
KEPT_OF_A_COMMAND = 4
_FATAL = (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL)


class Tracker:
    """The only writer of evidence. Its methods return what the daemon has to do next."""

    def __init__(
        self, node: Node, top: ProcessKey | None = None, settings: Settings | None = None
    ) -> None:
        self._settings = settings or Settings()
        self._registry = Registry(node)
        self._roles = Roles(self._registry, top)
        self._relays = Relays(self._registry)
        self._helpers = Helpers(self._registry)
        self._gpus = Gpus()
        self._shared = SharedRecords()
        self._silences = Silences(int(self._settings.stall_seconds * SECOND))
        self.paces = Paces()

    @property
    def jobs(self) -> dict[str, JobEvidence]:
        return self._registry.jobs

    def apply(self, event: Event | JobEvent) -> list[Request]:
        """Record the event in the evidence of the jobs that it concerns."""
        match event:
            case JobEvent() if isinstance(event, SilenceEvent):
                return self._silences.record(event)
            case PaceSampled() | FoundSlow():
                return self.paces.record(event)
            case EarlierDeathsFound():
                return record_job_event(event.replace(deaths=self._shared.deaths(event.deaths)))
            case JobEvent():
                return record_job_event(event)
            case events.ClockStepped():
                return follow_clock(self._registry.node, self.jobs.values(), event)
            case events.Forked():
                self._roles.forked(event)
            case events.Executed() if any(
                ancestor.key == self._registry.node.watcher for ancestor in event.ancestors[:1]
            ):
                self._registry.requests.append(Unwatch(event.process.key))  # a helper of its own
            case events.Executed():
                self._roles.executed(event)
            case events.Noticed():
                self._roles.noticed(event.process)
            case events.GroupFormed():
                self._roles.group_formed(event)
                if (found := self._registry.in_slot(event.key)) and found[0].may_beat(found[1]):
                    self._registry.requests.append(ProbeCollectives(event.key, just_mapped=False))
            case events.GpusSampled():
                self._registry.requests += map(
                    Save, self._gpus.sampled(self.jobs.values(), event.sample)
                )
            case events.GpuErred():
                self._registry.requests += map(
                    Save, self._gpus.erred(self.jobs.values(), event.incident)
                )
            case events.GpusUnreadable():
                for job in self.jobs.values():
                    job.gpu_note = job.gpu_note if job.tentative else event.reason
            case events.OomLogged():
                self._attach_log_entry(event.entry)
            case _:
                if isinstance(event, events.Signalled):
                    event = self._relays.credit_original_sender(event)
                elif isinstance(event, events.Wrote):
                    record_slurm_message(self.jobs.values(), event)
                for job, member in self._registry.memberships(event.key):
                    if job.id in self.jobs and member.key in job.members:
                        self._record(job, member, event)
        return self._take_requests()

    def advance(self, now: int) -> list[Request]:
        """Confirm, end and forget the jobs whose time has come."""
        self._silences.keep_only(self.jobs)
        self.paces.keep_only(self.jobs)
        for job in list(self.jobs.values()):
            if job.tentative:
                self._roles.slots.confirm(job, now)
            if job.id not in self.jobs or not job.ranks_are_dead:
                continue
            idle = now - _last_exit(job)
            if job.ended and idle >= LINGER:
                self._registry.forget(job)
            elif not job.ended and idle >= GRACE and (job.tentative or not job.awaits_launcher):
                self._end(job)
        return self._take_requests()

    def restore(self, job: JobEvidence) -> list[Request]:
        """Takes up a job that an earlier watcher saved."""
        follow_step(job, self._registry.node.clock_offset - job.node.clock_offset)
        job.node, job.watcher_left = self._registry.node, False
        self.jobs[job.id] = job
        for member in list(job.members.values()):
            self._registry.add(job, member)
            if member.heartbeat and member.alive:
                member.heartbeat.blind_until = time.monotonic_ns()
        living = [rank for rank in job.with_role("rank") if rank.alive]
        self._registry.requests += [*(PlaceRank(job, peer) for peer in living), Save(job)]
        return self._take_requests()

    def check_memory(self, job: JobEvidence, limits: list[MemoryLimit]) -> list[Request]:
        """Record a warning if the job is steadily nearing one of its limits."""
        horizon = 60 * self._settings.warning_minutes
        warning = self._settings.memory_warnings and warn(job, limits, horizon)
        return [AnnounceWarning(job, warning)] if warning else []

    def note_losses(self, now: int) -> list[Request]:
        """Record that events were lost. A job that is ending cannot wait for their repair."""
        for job in self.jobs.values():
            if not job.ranks_are_dead:
                job.events_lost_since, job.events_lost_at = job.events_lost_since or now, now
            self._check_leftovers(job)
        return self._take_requests()

    def begin_command(self, root: Process, relay: ProcessKey, command: list[str]) -> list[Request]:
        self._relays.received[relay] = {}
        self._roles.begin_command(root, relay, command)
        self._registry.requests += [
            Watch(root.key, descendants=True),
            Watch(relay, descendants=False),
            *map(Save, self._registry.commands[root.key].jobs),
        ]
        return self._take_requests()

    def register(
        self, launcher: Process, tree: list[events.Executed], asked: RegisterRank
    ) -> tuple[JobEvidence, list[Request]]:
        job = register_rank(self._registry, self._roles, launcher, tree, asked)
        return job, self._take_requests()

    def follows(self, key: ProcessKey) -> bool:
        """Whether the process's children belong to a job."""
        return bool(self._registry.in_slot(key)) or key in self._registry.commands

    def knows(self, key: ProcessKey) -> bool:
        return bool(self._registry.memberships(key))

    def owner_of(self, key: ProcessKey) -> int | None:
        """Return the uid of the job that the process is in."""
        return next((job.uid for job, _ in self._registry.memberships(key)), None)

    def has_command(self, root: ProcessKey) -> bool:
        return root in self._registry.commands

    def jobs_of_command(self, root: ProcessKey) -> list[JobEvidence]:
        jobs = self._registry.commands[root].jobs
        return [job for job in jobs if not job.tentative] or jobs

    def take_old_jobs(self, root: ProcessKey) -> list[JobEvidence]:
        """Take out of a command the jobs that can no longer change, except for the last few."""
        command = self._registry.commands[root]
        old = [job for job in command.jobs if job.id not in self.jobs][:-KEPT_OF_A_COMMAND]
        if old:
            taken = {job.id for job in old}
            command.jobs = [job for job in command.jobs if job.id not in taken]
            kinds = {(job.within, job.uid, has_failed(job)): job for job in command.hosted + old}
            command.hosted = [job for job in kinds.values() if job.within in self.jobs]
        return old

    def finish_command(self, root: ProcessKey) -> list[Request]:
        """The command has exited, so no further rank is waited for."""
        for job in list(self._registry.commands[root].jobs):
            if not job.ended and job.ranks_are_dead and not job.awaits_launcher:
                self._end(job)
        return self._take_requests()

    def forget_command(self, root: ProcessKey) -> list[Request]:
        relay = self._registry.commands.pop(root).relay
        self._relays.received.pop(relay, None)
        return [] if self._registry.memberships(relay) else [Unwatch(relay)]

    def _take_requests(self) -> list[Request]:
        requests, self._registry.requests = self._registry.requests, []
        return requests

    def _record(self, job: JobEvidence, member: Member, event: events.ProcessEvent) -> None:
        match event:
            case events.Described():
                member.command = member.command or event.command
            case (
                events.Measured()
                | events.WorkersMeasured()
                | events.FilesMapped()
                | events.FilesOpen()
            ) if member.alive:
                had_torch = "torch" in job.frameworks
                record_memory(job, member, event)
                if "torch" in job.frameworks and not had_torch:
                    self._torch_is_loaded(job, member)
                if member.is_step and member.role == "worker":
                    self._roles.hand_over(job, wrappers.after_sample(job, member))
            case events.PythonMapped() if not member.process.is_interpreter:
                self._registry.requests.append(Inspect(job, member, embeds_python=True))
            case events.TorchMapped():
                job.frameworks = sorted({*job.frameworks, "torch"})
                self._torch_is_loaded(job, member)
                if job.launcher and job.may_beat(member):  # a job of one has no use for gloo
                    self._registry.requests.append(ProbeCollectives(member.key, just_mapped=True))
            case events.NcclMapped() if job.may_beat(member):
                self._registry.requests.append(ProbeCollectives(member.key, just_mapped=True))
            # What an earlier watcher had counted is kept until there is news.
            case events.Beat() if member.alive:
                if event.heartbeat.used or not (member.heartbeat and member.heartbeat.used):
                    member.heartbeat = event.heartbeat
            case events.CollectiveFailed() if _is_first_to_fail(job, member):
                if _has_fatal_signal(job):
                    return
                self._registry.requests.append(ReadLastHeartbeats(job))
            case _ if isinstance(event, events.LastMomentsEvent) and member.alive:
                record_last_moments(job, member, event)
            case events.Signalled():
                remember_signal(member, event.signal)
                if sender := event.signal.sender:
                    self._registry.requests.append(NameUser(job, sender.process.uid))
                    if sender.process.is_slurm and not job.slurm_message:
                        self._registry.requests.append(ReadOutput([sender.process.key]))
                    if memory_watchdog(sender):
                        self._registry.requests.append(FindMemoryHolders(job))
            case events.OomKilled():
                member.oom_kill = member.oom_kill or event.kill
                if job.is_candidate:  # it may have been noticed only now, with no exec
                    container = container_at(event.kill.victim_cgroup)
                    self._registry.requests += note_container(job, container)
                    self._roles.slots.confirm(job)
                self._registry.requests.append(FindMemoryHolders(job))
            case events.Disconnected():
                _remember_disconnection(job, member, event)
            case events.Exited() if member.alive:
                member.exit, member.clock_offset = event.exit, job.node.clock_offset
                if event.exit.status is None and job.events_lost_at and job.node.sees_signals:
                    member.exit = event.exit.replace(time=None)  # it may have been the first
                self._after_exit(job, member)
                return
            case _:
                return
        if not member.alive:
            self._registry.requests.append(Save(job))

    def _torch_is_loaded(self, job: JobEvidence, member: Member) -> None:
        if may_form_unnamed_group(job, member):
            self._registry.requests.append(ProbeGroups(member.key))
        if job.is_candidate:
            self._roles.slots.confirm(job)

    def _after_exit(self, job: JobEvidence, member: Member) -> None:
        assert member.exit
        self._helpers.after_exit(job, member)
        if member.exit.counted_kill:
            self._registry.requests.append(FindMemoryHolders(job))
        if member.exit.signal and any(sent.trap for sent in member.signals):
            self._registry.requests.append(NameFaults(job, member))
        if member.role == "rank" and member.exit.status and _is_first_to_fail(job, member):
            # A rank that has raised can take long to exit, and another knows the step.
            living = [rank.key for rank in job.with_role("rank") if rank.alive]
            self._registry.requests.append(ReadOutput(living[:MAX_PEERS]))
            if job.silences or (
                not _has_fatal_signal(job) and (member.heartbeat or "torch" in job.frameworks)
            ):
                self._registry.requests.append(ReadLastHeartbeats(job))
        if member.role == "rank" and job.events_lost_at:
            self._check_leftovers(job, member)
        if member.role == "worker" and member.is_step:
            self._roles.hand_over(job, wrappers.after_kill(job, member))
        elif member.role != "worker":
            self._roles.hand_over(job, wrappers.after_exit(job, member) if member.seat else None)
        if member.role == "worker":
            if member.key in job.members:
                self._roles.keep_or_drop_worker(job, member)
            return
        if job.tentative:
            self._roles.slots.confirm(job)
        # A stream of short commands must not pile up.
        if job.is_candidate or (
            job.tentative
            and job.ranks_are_dead
            and sum(other.tentative for other in self.jobs.values()) > MAX_TENTATIVE
        ):
            self._registry.discard(job)
            return
        self._registry.requests.append(Save(job))
        launcher = job.launcher_member
        nobody_left = not launcher.alive if launcher else job.launcher is None
        if nobody_left and not job.ended and job.ranks_are_dead:
            self._end(job)

    def _check_leftovers(self, job: JobEvidence, *ranks: Member) -> None:
        """Watch again the workers that seem to outlive their rank: their exits may be lost."""
        ended = {
            rank.seat.first
            for rank in ranks or job.with_role("rank")
            if rank.seat and not rank.alive
        }
        self._registry.requests += [
            Watch(worker.key, descendants=True)
            for worker in job.with_role("worker")
            if worker.alive and worker.seat and worker.seat.first in ended
        ]

    def _end(self, job: JobEvidence) -> None:
        job.ended = True
        command = self._registry.command_of(job)
        known = [*self.jobs.values(), *(command.jobs + command.hosted if command else [])]
        inner = [other for other in known if other.within == job.id and not other.tentative]
        if job.tentative or only_hosted_others(job, inner):
            self._registry.discard(job)
        else:
            self._registry.requests += [ListLeftovers(job), Save(job)]
            self._forget_earlier_jobs(job.uid)

    def _forget_earlier_jobs(self, uid: int) -> None:
        ended = [job for job in self.jobs.values() if job.ended and job.uid == uid]
        if len(ended) > MAX_LATER_JOBS:
            start = sorted(job.started for job in ended)[-MAX_LATER_JOBS]
            for job in ended:
                if job.started < start and _last_exit(job) + job.node.clock_offset < start:
                    self._registry.forget(job)

    def _attach_log_entry(self, entry: OomLogEntry) -> None:
        for job in self.jobs.values():
            for member in job.members.values():
                # A later holder of the pid would have died otherwise, or not at all.
                killed = member.alive or (member.exit and member.exit.signal == signal.SIGKILL)
                if killed and job.kernel_pid(member) == entry.kernel_pid and not member.oom_log:
                    member.oom_log = entry
                    self._registry.requests.append(FindMemoryHolders(job))
                    self._registry.requests.append(Save(job))


def _last_exit(job: JobEvidence) -> int:
    ends = (member.exit for member in job.with_role("rank", "wrapper", "launcher"))
    return max((end.time or 0 for end in ends if end), default=0)


def _remember_disconnection(job: JobEvidence, member: Member, event: events.Disconnected) -> None:
    # Its sockets outlive its exit for a moment; what happens to them then did not cause it.
    if member.exit and event.time > (member.exit.time or 0):
        return
    if event.peer not in job.members:
        # Others close too while it fails. They are told of in any order, and the first counts.
        before = member.outside_disconnections
        if event.unprovoked and before and abs(event.time - before[-1]) <= SECOND:
            before[-1] = min(before[-1], event.time)
        elif event.unprovoked:
            member.outside_disconnections = [*before[1 - MAX_PEERS :], event.time]
        return
    known = member.disconnected_by
    # Two ranks can have several connections, and the first to close is the symptom.
    earlier = known.pop(event.peer, event.time)
    known[event.peer] = (
        min(earlier, event.time) if event.time - earlier < ONE_SHUTDOWN else event.time
    )
    if len(known) > MAX_PEERS:
        del known[next(iter(known))]


def _is_first_to_fail(job: JobEvidence, rank: Member) -> bool:
    attempt = rank.seat and rank.seat.attempt
    peers = (peer for peer in job.with_role("rank") if peer.seat and peer.seat.attempt == attempt)
    return not any(peer.exit and peer.exit.status for peer in peers if peer is not rank)


def _has_fatal_signal(job: JobEvidence) -> bool:
    """Whether a rank got a fatal signal, which no timeout sends except as abort()."""
    signals = (sent for rank in job.current_ranks for sent in rank.signals)
    return any(sent.number in _FATAL and not sent.handled for sent in signals)
