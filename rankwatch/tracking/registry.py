"""The live jobs, indexed by process."""

from rankwatch.model.evidence import JobEvidence, Member, Node
from rankwatch.model.identity import job_id
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.record import Record
from rankwatch.tracking.clusters import note_container
from rankwatch.tracking.requests import Discard, Inspect, NameUser, Request, Unwatch, Watch


class Command(Record):
    """A command under `rankwatch run`, and the jobs that it has turned into."""

    root: ProcessKey
    relay: ProcessKey  # the `run` process
    process: Process
    jobs: list[JobEvidence] = []
    # Of those that were taken out of `jobs`, one of each kind for the script that started them.
    hosted: list[JobEvidence] = []

    def add(self, job: JobEvidence) -> None:
        self.jobs.append(job)
        job.run_root = self.process


class Registry:
    """Holds the live jobs, and the requests that changes to them have given rise to."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.jobs: dict[str, JobEvidence] = {}
        self.commands: dict[ProcessKey, Command] = {}
        self.requests: list[Request] = []
        # A shell can be the launcher of several jobs.
        self._jobs_of: dict[ProcessKey, list[JobEvidence]] = {}

    def memberships(self, key: ProcessKey) -> list[tuple[JobEvidence, Member]]:
        return [(job, job.members[key]) for job in self._jobs_of.get(key, ())]

    def in_slot(self, key: ProcessKey) -> tuple[JobEvidence, Member] | None:
        """Return the job in which the process is a rank, or a rank's wrapper or worker."""
        pairs = self.memberships(key)
        return next((pair for pair in pairs if pair[1].seat and not pair[0].is_candidate), None)

    def as_candidate(self, key: ProcessKey) -> tuple[JobEvidence, Member] | None:
        return next((pair for pair in self.memberships(key) if pair[0].is_candidate), None)

    def create_job(self, launcher: str | None, first: Process, uid: int) -> JobEvidence:
        job = JobEvidence(
            id=job_id(self.node, launcher, first.key, uid),
            node=self.node,
            uid=uid,
            launcher=launcher,
            started=self.node.start_of(first.key),
        )
        while job.id in self.jobs:  # that process has executed again, as a rank of another job
            job.id = job_id(self.node, job.id, first.key, uid)
        self.jobs[job.id] = job
        self.requests.append(NameUser(job, uid))
        return job

    def add(self, job: JobEvidence, member: Member, *, already_watched: bool = False) -> None:
        job.members[member.key] = member
        if member.role == "rank":
            self.requests += note_container(job, member.process.container)
        self._jobs_of.setdefault(member.key, []).append(job)
        if member.alive and not already_watched:
            has_workers = member.role != "launcher" and not job.is_candidate
            self.requests += [Watch(member.key, has_workers), Inspect(job, member)]

    def remove(self, job: JobEvidence, member: Member) -> None:
        del job.members[member.key]
        self._unindex(job, member)

    def forget(self, job: JobEvidence) -> None:
        del self.jobs[job.id]
        for member in job.members.values():
            self._unindex(job, member)

    def discard(self, job: JobEvidence) -> None:
        self.forget(job)
        job.discarded = True
        if not job.tentative:
            self.requests.append(Discard(job))
        for command in self.commands.values():
            command.jobs = [other for other in command.jobs if other is not job]

    def command_of(self, job: JobEvidence) -> Command | None:
        commands = self.commands.values()
        return next(
            (command for command in commands if any(job is other for other in command.jobs)), None
        )

    def _unindex(self, job: JobEvidence, member: Member) -> None:
        others = [other for other in self._jobs_of.pop(member.key) if other is not job]
        if others:
            self._jobs_of[member.key] = others
        elif member.alive and member.role == "launcher":
            self.requests.append(Unwatch(member.key))
