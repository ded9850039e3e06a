"""What diagnosis works on: an indexed job, and each process's end with its verdict."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from rankwatch.diagnosis.memory.patterns import MemoryPattern
from rankwatch.diagnosis.timeline import OnTimeline, put_at
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, Role
from rankwatch.model.gpu_evidence import GpuIncident
from rankwatch.model.last_moments import STEPS_TO_SURVIVE, Progress, ThreadStack, Traceback
from rankwatch.model.messages import join, msg, sentence
from rankwatch.model.process import CountedKill, ProcessKey, Signal, SignalSender
from rankwatch.model.record import Record
from rankwatch.model.report import Cause, Confidence, Fault
from rankwatch.model.text import is_notebook_kernel, name_pid, printable, program_name, signal_name


class Verdict(Record):
    """Its sentences reach the job's owner, so of a sender they name only pid, user and name."""

    cause: Cause
    confidence: Confidence
    summary: str
    advice: list[str] = []
    basis: list[str] = []
    ruled_out: list[str] = []
    missing: list[str] = []
    fault: Fault | None = None
    reason: str | None = None


class Case(OnTimeline):
    """One process's end. Its `time` is that of its first symptom, often before its exit."""

    def __init__(self, job: JobEvidence, member: Member) -> None:
        super().__init__(member.exit.time if member.exit else None)
        self.job = IndexedJob.of(job)
        self.member = member
        self.failed = bool(member.exit and member.exit.status)
        self.fatal: Signal | None = None  # the signal it died of
        self.trigger: Signal | None = None  # the signal that began its end
        self.raised: Traceback | None = None  # or the exception that did
        self.hung_up_on: Case | None = None  # the peer whose connection it closed while ending
        self.overtaken_by: Case | None = None  # without probes: an earlier end, taken for an effect
        self.follows: Case | None = None
        self.verdict: Verdict | None = None
        self.memory_pattern: MemoryPattern | None = None  # of a kill for lack of memory
        self.counted_kill: CountedKill | None = None  # that is taken for its own
        self.left_by: Case | None = None  # a peer that hung up on it and exited with 0
        self.gpu_incident: GpuIncident | None = None  # that began its end
        self.stood_at: list[ThreadStack] = []  # its stacks while its job was stalled
        self.raised_later: Traceback | None = None  # in consequence of `raised`
        self.named_rank: int | None = None  # of a worker, by the launcher that relays its error
        self.ended_at: int | None = None  # `time`, before a hang took its place

    @property
    def key(self) -> ProcessKey:
        return self.member.key

    @property
    def attempt(self) -> int | None:
        return self.member.seat.attempt if self.member.seat else None

    @property
    def exit_signal(self) -> int | None:
        return self.member.exit.signal if self.member.exit else None

    @property
    def exit_code(self) -> int | None:
        return self.member.exit.code if self.member.exit else None

    @property
    def status_unknown(self) -> bool:
        return bool(self.member.exit and self.member.exit.status is None)

    @property
    def may_have_ended_well(self) -> bool:
        return self.status_unknown and not (self.raised or self.is_oom_victim)

    @property
    def is_oom_victim(self) -> bool:
        return bool(self.member.oom_kill or self.member.oom_log or self.counted_kill)

    @property
    def exit_time(self) -> int:
        return self.member.exit_time

    @property
    def was_survived(self) -> bool:
        """Whether the job went on working after its first symptom."""
        since = self.raised_later.time if self.raised_later else self.time
        return self.job.steps_after(since) >= STEPS_TO_SURVIVE

    @property
    def is_of_another_job(self) -> bool:
        """Whether it is here only as a helper that this job may have failed of."""
        return any(helper.key == self.key for helper in self.job.helpers)

    @property
    def is_helper(self) -> bool:
        """Whether a script started it beside the rank, or before it."""
        if self.member.role != "worker" or not self.member.is_step:
            return False
        return self.is_of_another_job or all(
            above.role != "rank" or self.job.predates(self.member, above)
            for above in self.job.ancestors_of(self.member)
        )

    @property
    def last_rss(self) -> int:
        return self.member.memory.rss if self.member.memory else 0

    @cached_property
    def program(self) -> str:
        return printable(program_name(self.member.command) or self.member.process.comm)

    @property
    def short_name(self) -> str:
        """'rank 1', 'torchrun', 'a worker of rank 1'; in a job of one, the program."""
        seat, role = self.member.seat, self.member.role
        if self.named_rank is not None:
            return msg("rank {rank}", rank=self.named_rank)
        if is_notebook_kernel(self.member.command) and role == "rank":
            return msg("the notebook's kernel")
        if not seat or self.is_helper or (role != "worker" and not self.job.launcher):
            return self.program
        if not self.job.launcher:
            return msg("a worker of the job")
        if role == "rank":
            return msg("rank {rank}", rank=seat.values.rank)
        if role == "worker":
            return msg("a worker of rank {rank}", rank=seat.values.rank)
        return msg("the wrapper of rank {rank}", rank=seat.values.rank)

    @property
    def title(self) -> str:
        """What a summary begins with."""
        role, name = self.member.role, self.short_name
        details: str = name_pid(self.key.pid)
        if role == "launcher":
            name = msg("The launcher {program}", program=self.program)
        elif name != self.program:
            name = sentence(name)
            if role != "rank" and self.named_rank is None:
                details = join([printable(self.member.process.comm), details], ", ")
        return msg("{name} ({details})", name=name, details=details)

    @property
    def how_it_ended(self) -> str:
        if self.member.alive:
            return msg("was shutting down")
        if self.exit_signal:
            return msg("died of {signal}", signal=signal_name(self.exit_signal))
        if self.exit_code is None:
            return msg("ended")
        return msg("exited with status {code}", code=self.exit_code)

    @property
    def last_words(self) -> str:
        """The exception that it raised, or else its last output."""
        if self.raised:
            return self.raised.text
        return "\n".join(self.member.output.lines) if self.member.output else ""

    def begin_with(self, signal: Signal) -> None:
        """Takes a signal for the first symptom."""
        self.trigger = signal
        put_at(self, signal.time)

    def sent_by_itself(self, signal: Signal) -> bool:
        return signal.origin == "process" and sender_key(signal) == self.key

    def name_sender(self, sender: SignalSender) -> str:
        process = sender.process
        where = name_pid(process.key.pid) if process.key.pid else msg("outside this pid namespace")
        return msg(
            "{name} ({pid}, user {user})",
            name=printable(process.comm) or msg("a process"),
            pid=where,
            user=printable(self.job.user_name(process.uid)),
        )


def sender_key(signal: Signal | None) -> ProcessKey | None:
    return signal.sender.process.key if signal and signal.sender else None


class IndexedJob(JobEvidence):
    @classmethod
    def of(cls, job: JobEvidence) -> "IndexedJob":
        return job if isinstance(job, IndexedJob) else cls(**vars(job))

    def with_members(self, changed: dict[ProcessKey, Member]) -> "IndexedJob":
        """Return a copy with an index of its own."""
        fields = {name: value for name, value in vars(self).items() if name in self._types}
        return IndexedJob.of(JobEvidence(**fields).replace(members=self.members | changed))

    def with_role(self, *roles: Role) -> Iterator[Member]:
        if roles not in self._by_roles:
            self._by_roles[roles] = list(super().with_role(*roles))
        return iter(self._by_roles[roles])

    def seated(self, seat: RankSlot | None) -> Iterator[Member]:
        return iter(self._families.get(seat.first, ()) if seat else ())

    @cached_property
    def attempt(self) -> int:
        return super().attempt

    @cached_property
    def latest_progress(self) -> dict[int, Progress]:
        """By attempt."""
        told = [(each.seat, each.progress) for each in self.with_role("rank")]
        known = [(seat.attempt, progress) for seat, progress in told if seat and progress]
        return dict(sorted(known, key=lambda pair: pair[1].time))

    @cached_property
    def step_times(self) -> list[list[int]]:
        """For each process that prints steps, when it printed the latest."""
        return [each.progress.times for each in self.members.values() if each.progress]

    def steps_after(self, time: int | None) -> int:
        """How many steps the job is known to have made since."""
        since = time or 1 << 63
        return max((sum(at > since for at in times) for times in self.step_times), default=0)

    @cached_property
    def _by_roles(self) -> dict[tuple[Role, ...], list[Member]]:
        return {}

    @cached_property
    def _families(self) -> dict[ProcessKey, list[Member]]:
        families = defaultdict(list)
        for member in self.members.values():
            if member.seat:
                families[member.seat.first].append(member)
        return families
