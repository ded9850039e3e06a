"""The live jobs, indexed by process."""

from rankwatch.model.evidence import JobEvidence, Member, Node
from rankwatch.model.identity import job_id
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.record import Record
from rankwatch.tracking.requests import Discard, Inspect, NameUser, Request, Unwatch, Watch


class Command(Record):
    """A command under `rankwatch run`, and the jobs that it has turned into."""

    root: ProcessKey
    relay: ProcessKey  # the `run` process
    process: Process
    jobs: list[JobEvidence] = []

    def add(self, job: JobEvidence) -> None:
        self.jobs.append(job)
        job.run_root = self.process


class Registry:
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
        """The job in which the process is a rank, or a rank's wrapper or worker."""
        pairs = self.memberships(key)
        return next((each for each in pairs if each[1].seat and not each[0].is_candidate), None)

    def as_candidate(self, key: ProcessKey) -> tuple[JobEvidence, Member] | None:
        return next((each for each in self.memberships(key) if each[0].is_candidate), None)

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
            command.jobs = [each for each in command.jobs if each is not job]

    def command_of(self, job: JobEvidence) -> Command | None:
        commands = self.commands.values()
        return next((each for each in commands if any(job is other for other in each.jobs)), None)

    def _unindex(self, job: JobEvidence, member: Member) -> None:
        others = [each for each in self._jobs_of.pop(member.key) if each is not job]
        if others:
            self._jobs_of[member.key] = others
        elif member.alive and member.role == "launcher":
            self.requests.append(Unwatch(member.key))
