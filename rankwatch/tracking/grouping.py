"""Finds the job that a new rank belongs to, its launcher and its attempt."""

from rankwatch.model.events import Executed
from rankwatch.model.evidence import JobEvidence, Member, RankValues, Seat
from rankwatch.model.process import Process, ProcessKey
from rankwatch.tracking.launchers import first_rank_launches, supervises
from rankwatch.tracking.registry import Registry
from rankwatch.tracking.requests import Describe

_SERVICE_MANAGERS = ("systemd", "init", "containerd-shim", "conmon", "runc", "crun", "sshd")


class Grouping:
    def __init__(self, registry: Registry, top: ProcessKey | None) -> None:
        self._registry = registry
        self._top = top  # nothing above it is looked at

    def job_for(self, rank: Process, values: RankValues, candidates: list[Process]) -> JobEvidence:
        jobs = [
            job
            for job in self._registry.jobs.values()
            if job.uid == rank.uid and job.launcher == values.launcher and not job.ended
        ]
        for candidate in candidates:
            for job in jobs:
                has_room = supervises(values.launcher) or completes(job, values)
                if has_room and candidate.key in job.launcher_candidates:
                    self.set_launcher(job, candidate)
                    return job
        if not candidates:
            for job in jobs:
                if not job.launcher_candidates and completes(job, values):
                    return job

        founder = candidates[0] if candidates and supervises(values.launcher) else rank
        job = self._registry.found_job(values.launcher, founder, rank.uid)
        job.launcher_candidates = [each.key for each in candidates]
        if candidates:
            self.set_launcher(job, candidates[0])
        return job

    def launcher_candidates(self, event: Executed, values: RankValues) -> list[Process]:
        """The parent and, since ranks may each be started through a shell, what is above those."""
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


def _current_seats(job: JobEvidence) -> list[Seat]:
    attempt = job.attempt
    seats = (member.seat for member in job.with_role("rank"))
    return [seat for seat in seats if seat and seat.attempt == attempt]


def completes(job: JobEvidence, values: RankValues) -> bool:
    """Whether the job's current attempt still lacks this very rank."""
    return all(
        seat.values.rank != values.rank
        and seat.values.world_size == values.world_size
        and seat.values.restarts == values.restarts
        and seat.values.rendezvous == values.rendezvous
        for seat in _current_seats(job)
    )


def attempt_for(job: JobEvidence, values: RankValues) -> int:
    # A change of membership restarts the ranks without raising the launcher's own count.
    return max(values.restarts, job.attempt + (not completes(job, values)))
