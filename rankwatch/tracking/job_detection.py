"""Decides whether a process is part of a job, and of which job, launcher and attempt.

Variables are inherited. Where a shell exports them, or a script sets them for itself, every `git`
or `uname` that it runs looks like a rank. Such a job is tentative until it proves to be more.

Each starts as a candidate, which is neither listed nor stored and has no workers.
"""

import re
from signal import SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM

from rankwatch.model.events import Executed
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, RankValues, SlotRecord
from rankwatch.model.process import CLOCK_TICK, SECOND, Process, ProcessKey
from rankwatch.model.text import is_notebook_kernel, program_name, script_of
from rankwatch.tracking.helpers import note_start
from rankwatch.tracking.launchers import JOB_OF_ONE, first_rank_launches, supervises
from rankwatch.tracking.registry import Registry
from rankwatch.tracking.requests import Describe

_SERVICE_MANAGERS = ("systemd", "init", "containerd-shim", "conmon", "runc", "crun", "sshd")

_LONG_LIVED = 2 * SECOND
_MAX_CANDIDATES = 4096
_INSTALLED = re.compile(r"^/(usr/(share|lib\w*)|lib|snap)/|(^|/)s?bin/|/(site|dist)-packages/")


class Grouping:
    """Finds the job that a new rank belongs to, and that job's launcher."""

    def __init__(self, registry: Registry, top: ProcessKey | None) -> None:
        self._registry = registry
        self._top = top  # nothing above it is looked at

    def job_for(self, rank: Process, values: RankValues, candidates: list[Process]) -> JobEvidence:
        """Return the job that still lacks this rank, or a new one."""
        container = rank.container
        pod = container.pod_uid if container and self._registry.node.is_foreign(container) else None
        jobs = [
            job
            for job in self._registry.jobs.values()
            if job.uid == rank.uid and job.launcher == values.launcher and not job.ended
            if (job.pod and job.pod.uid) == pod
        ]
        for candidate in candidates:
            for job in jobs:
                if candidate.key in job.launcher_candidates and (
                    supervises(values.launcher) or completes(job, values)
                ):
                    self.set_launcher(job, candidate)
                    return job
        if not candidates:
            for job in jobs:
                if not job.launcher_candidates and completes(job, values):
                    return job

        first = candidates[0] if candidates and supervises(values.launcher) else rank
        job = self._registry.create_job(values.launcher, first, rank.uid)
        job.launcher_candidates = [candidate.key for candidate in candidates]
        if candidates:
            self.set_launcher(job, candidates[0])
        return job

    def launcher_candidates(self, event: Executed, values: RankValues) -> list[Process]:
        """Return the parent and, since ranks may be started through shells, what is above those."""
        candidates: list[Process] = []
        below = event.process
        for ancestor in () if first_rank_launches(values.launcher) else event.ancestors:
            at_boundary = below.key == self._top or below.key in self._registry.commands
            is_manager = ancestor.program.startswith(_SERVICE_MANAGERS) or (
                ancestor.key.pid == 1 and not ancestor.is_interpreter and not ancestor.is_shell
            )
            if at_boundary or is_manager or ancestor.is_slurm or not ancestor.key.pid:
                break
            if ancestor.uid != event.process.uid:
                break
            candidates.append(ancestor)
            if supervises(values.launcher) or not ancestor.is_wrapper:
                break
            below = ancestor
        return candidates

    def set_launcher(self, job: JobEvidence, process: Process) -> None:
        if process.key in job.members:
            return
        if previous := job.launcher_member:
            self._registry.remove(job, previous)
        del job.launcher_candidates[: job.launcher_candidates.index(process.key)]
        job.launcher_owns_job |= process.key in self._registry.commands

        launcher = Member(process, "launcher")
        if known := self._registry.memberships(process.key):
            launcher = known[0][1].replace(role="launcher", seat=None)
            launcher.signals, launcher.disconnected_by = list(launcher.signals), {}
            launcher.stacks = list(launcher.stacks)
        self._registry.add(job, launcher)
        if not launcher.command:
            self._registry.requests.append(Describe(process.key))


def _current_slots(job: JobEvidence) -> list[RankSlot]:
    attempt = job.attempt
    slots = (member.seat for member in job.with_role("rank"))
    return [slot for slot in slots if slot and slot.attempt == attempt]


def completes(job: JobEvidence, values: RankValues) -> bool:
    """Whether the job's current attempt still lacks this very rank."""
    return all(
        slot.values.rank != values.rank
        and slot.values.world_size == values.world_size
        and slot.values.restarts == values.restarts
        and slot.values.rendezvous == values.rendezvous
        for slot in _current_slots(job)
    )


def attempt_for(job: JobEvidence, values: RankValues) -> int:
    # A change of membership restarts the ranks without raising the launcher's own count.
    return max(values.restarts, job.attempt + (not completes(job, values)))


def add_candidate(registry: Registry, member: Member, ancestors: list[Process]) -> None:
    """Track a process as a job of one that is not listed or stored until it proves itself."""
    if len(registry.jobs) >= _MAX_CANDIDATES:
        return
    job = registry.create_job(None, member.process, member.process.uid)
    job.discovered = job.tentative = True
    job.ancestors = ancestors
    note_start(registry, job, ancestors)
    hosts = filter(None, (registry.in_slot(ancestor.key) for ancestor in ancestors))
    job.within = next((host.id for host, _ in hosts), None)
    job.seats[member.key] = SlotRecord()
    slot = RankSlot(JOB_OF_ONE, 0, member.key)
    registry.add(job, member.replace(role="rank", seat=slot, is_step=False))


def is_own_script(command: list[str]) -> bool:
    """Whether it runs the user's script, as `python train.py` does, and no installed tool."""
    script = script_of(command)
    return bool(script and script.endswith(".py") and not _INSTALLED.search(script))


def starts_other_work(member: Member) -> bool:
    """Whether it is a whole job that a notebook or a sweep has started, and no worker."""
    return member.process.is_wrapper or (
        member.process.is_interpreter and is_own_script(member.command)
    )


def candidate_is_a_job(job: JobEvidence, now: int) -> bool:
    """Whether a process that was merely found has behaved like a job."""
    (member,) = job.members.values()
    if job.frameworks or member.oom_kill or member.oom_log:
        return True
    if program_name(member.command) == "rankwatch":  # `run` dies as its command did
        return False
    unit = member.surroundings and member.surroundings.unit
    is_users = is_own_script(member.command) and not (unit or "").endswith(".service")
    if not member.exit:
        started = job.started_at(member)
        return is_users and bool(member.surroundings) and now - started > _LONG_LIVED + CLOCK_TICK
    if is_users:
        return bool(member.exit.status)
    # Tools end their helpers, and are themselves stopped, all the time.
    by_parent = any(
        sent.sender and sent.sender.process.key == member.parent for sent in member.signals
    )
    if is_notebook_kernel(member.command) and not job.node.sees_signals:
        by_parent = member.exit.signal == SIGKILL and not member.exit.counted_kill  # a restart
    routine = member.exit.signal in (None, SIGHUP, SIGINT, SIGPIPE, SIGTERM)
    return member.process.is_interpreter and not routine and not (by_parent and _is_helper(member))


def _is_helper(member: Member) -> bool:
    if is_notebook_kernel(member.command) or "multiprocessing" in " ".join(member.command):
        return True
    return bool(_INSTALLED.search(script_of(member.command) or ""))


def has_proved_itself(job: JobEvidence, now: int) -> bool:
    """Whether a tentative job is more than a command that inherited rank variables."""
    if job.discovered:
        return candidate_is_a_job(job, now)
    ranks = list(job.with_role("rank"))
    if len({rank.seat.values.rank for rank in ranks if rank.seat}) > 1:
        return True
    launcher = job.launcher_member
    signals = [_fatal_signal(rank, launcher) for rank in ranks]
    # Helpers in a pipeline die of SIGPIPE, so that counts only as much as an exit code.
    if set(signals) - {None, SIGPIPE}:
        return True
    if job.inside_interpreter:
        failed = launcher and launcher.exit and launcher.exit.code
        return bool(failed) and any(
            rank.process.is_interpreter and rank.exit and (rank.exit.code or signal)
            for rank, signal in zip(ranks, signals, strict=True)
        )
    started = now + job.node.clock_offset - job.node.boot_time - _LONG_LIVED
    return any(
        rank.process.is_interpreter
        or rank.process.is_shell
        or (rank.alive and rank.key.start * CLOCK_TICK < started)
        for rank in ranks
    )


def only_hosted_others(job: JobEvidence, inner: list[JobEvidence]) -> bool:
    """Whether a job of one was just the script around real jobs, and adds nothing to them."""
    inner = [other for other in inner if job.uid in (0, other.uid)]  # those that its owner can see
    if job.launcher or not inner:
        return False
    members = [
        member
        for member in (*job.with_role("rank", "wrapper"), *job.programs)
        if not job.ran_beside_hosted(member)
    ]
    exits = [member.exit for member in members if member.exit and member.exit.status]
    if any(end.signal for end in exits):
        return False
    script_failed = any(
        member.exit and member.exit.status for member in members if member.role != "worker"
    )
    return not script_failed or any(map(has_failed, inner))


def has_failed(job: JobEvidence) -> bool:
    return any(member.exit and member.exit.status for member in job.with_role("rank", "launcher"))


def _fatal_signal(rank: Member, launcher: Member | None) -> int | None:
    """Return the signal that it died of, unless its launcher ended it as a script ends a helper."""
    senders = [sent.sender.process.key for sent in rank.signals if sent.sender]
    if not rank.exit or (launcher and launcher.process.is_interpreter and launcher.key in senders):
        return None
    return rank.exit.signal
