"""Gives each process its verdict in the order of first symptoms, and picks the root cause."""

from collections import defaultdict

from rankwatch.diagnosis.case import Case, IndexedJob, Verdict, sender_key
from rankwatch.diagnosis.hangs.outcome import weigh_silence
from rankwatch.diagnosis.hangs.timeouts import explain_timeout
from rankwatch.diagnosis.memory.holders import memory_at_death
from rankwatch.diagnosis.memory.kills import explain_oom_kill, explain_watchdog_kill
from rankwatch.diagnosis.memory.patterns import surroundings_of
from rankwatch.diagnosis.no_ebpf.confidence import doubt_root, explain_vanishing
from rankwatch.diagnosis.rules import consequences
from rankwatch.diagnosis.rules.crashes import explain_fault
from rankwatch.diagnosis.rules.exceptions import explain_exception
from rankwatch.diagnosis.rules.exits import explain_overtaken_shutdown, explain_plain_end
from rankwatch.diagnosis.rules.gpu import explain_gpu_fault, find_gpu_faults
from rankwatch.diagnosis.rules.limits import explain_cpu_limit, explain_shortage
from rankwatch.diagnosis.rules.signals import (
    explain_restart,
    explain_sent_signal,
    explain_stop,
    stopped_by,
)
from rankwatch.diagnosis.symptoms import PROMPTLY, find_symptoms
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.oom_daemons import memory_watchdog
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.report import Stall
from rankwatch.model.text import printable, rank_list

_AT_ONCE = 2 * SECOND

# A loss is noticed a little after it happens, and a cause comes before its effect.
_NEAR = 60 * SECOND
# These can be the mere effect of a kill that was not seen.
_COULD_BE_AN_EFFECT = ("abort", "collective_timeout", "exit_status", "python_exception")

# One signal to a process group reaches a wrapper and its rank within this.
_TOGETHER = SECOND // 10


def find_incidents(cases: list[Case]) -> list[tuple[Case, list[Case]]]:
    """Each as the process that stands for it and the others, for whom it is the cause."""
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in cases:
        if (key := _incident_of(case)) and case.time:
            same = groups[key]
            if not same or case.time - (same[0].time or 0) <= _AT_ONCE:
                same.append(case)
    incidents = []
    for group in groups.values():
        if len(group) > 1:
            lead = max(group, key=_is_launcher if stopped_by(group[0]) else _size)
            incidents.append((lead, [each for each in group if each is not lead]))
    return incidents


def explain_as_part_of(case: Case, lead: Case) -> Verdict:
    assert lead.verdict
    reason = ""
    if case.is_oom_victim:
        reason = f", since memory.oom.group is set on {printable(_dying_group(case) or '')}"
    summary = f"{case.title} was ended together with {lead.short_name}{reason}."
    return Verdict(lead.verdict.cause, lead.verdict.confidence, summary)


def _incident_of(case: Case) -> object:
    sender = case.trigger and case.trigger.sender
    if sender and (stopped_by(case) or memory_watchdog(sender)):
        return sender_key(case.trigger)
    return _dying_group(case) if case.is_oom_victim else None


def _dying_group(case: Case) -> str | None:
    around = surroundings_of(case.job, case.member)
    return around.dies_together if around else None


def _is_launcher(case: Case) -> tuple[bool, bool]:
    return case.member.role == "launcher", case.member.role == "rank"


def _size(case: Case) -> tuple[int, bool]:
    memory = memory_at_death(case.member)
    return memory.anon if memory else 0, case.member.role == "rank"


def admit_losses(root: Case) -> None:
    lost_at, verdict = root.job.events_lost_at, root.verdict
    if not verdict or lost_at is None or not root.time or lost_at < root.time - _NEAR:
        return
    since = root.job.events_lost_since or lost_at
    if since > root.time + _NEAR or verdict.cause not in _COULD_BE_AN_EFFECT:
        return
    if verdict.confidence == "observed":
        verdict.confidence = "inferred"
    verdict.missing.append(
        "Some events of that moment, such as a worker's end: too many came at once."
    )


class Chain:
    """`cases` holds one for every rank and the launcher, and for the others that matter."""

    def __init__(self, job: JobEvidence) -> None:
        self._job = job = IndexedJob.of(job)
        everyone = list(find_symptoms(job).values())
        self._launcher = next((each for each in everyone if not each.member.seat), None)
        self._families: dict[ProcessKey, list[Case]] = defaultdict(list)
        for case in everyone:
            if case.member.seat:
                self._families[case.member.seat.first].append(case)

        self._fatal_workers: set[ProcessKey] = set()
        self.cases = [
            each for each in everyone if each.member.role != "worker" and self._matters(each)
        ]
        self._explain_lost_workers()
        self.cases += [
            each for each in everyone if each.member.role == "worker" and self._matters(each)
        ]
        find_gpu_faults(self.cases)
        self.cases.sort(key=_order)
        self._weigh_unknown_exits()
        self._join_incidents()
        self._first_failures: dict[int | None, Case] = {}
        for case in self.cases:
            case.verdict = case.verdict or self._explain(case)
            if self._spreads(case):
                self._first_failures.setdefault(case.attempt, case)
        self.stall = self._weigh_silences()
        self.cases.sort(key=_order)
        self.root = self._choose_root()
        self._add_what_is_out_of_sight()
        if self.root and not job.node.sees_signals:
            doubt_root(self.root, self.cases)
        elif self.root:
            admit_losses(self.root)
        # The workers of ranks that an incident ended would only repeat it.
        followed = {each.follows.key for each in self.cases if each.follows}
        repeats = self._leads.keys() - followed
        self.cases = [
            each
            for each in self.cases
            if each.member.role != "worker" or not each.follows or each.key not in repeats
        ]

    def family(self, case: Case) -> list[Case]:
        return self._families[case.member.seat.first] if case.member.seat else []

    def _matters(self, case: Case) -> bool:
        if case.member.role == "worker":
            return case.key in self._fatal_workers or consequences.is_victim(case)
        if case.member.role != "wrapper":
            return True
        if not case.failed:
            return False
        # A wrapper that only passes on its rank's failure, or shares it, adds nothing.
        for rank in self.family(case):
            if rank.member.role == "rank" and rank.failed:
                lead = (rank.time or 0) - (case.time or 0)
                same_sender = sender_key(rank.trigger) == sender_key(case.trigger)
                return lead > (_TOGETHER if same_sender else 0)
        return True

    def _weigh_unknown_exits(self) -> None:
        launcher = self._launcher
        others_failed = any(each.failed for each in self.cases if each.member.role != "worker")
        for case in self.cases:
            if restart := explain_restart(case):
                case.verdict, case.failed = restart, True
                first = next(each for each in self.cases if each.failed and each.status_unknown)
                case.follows = None if first is case else first
            elif vanished := explain_vanishing(case, self.cases):
                case.verdict, case.failed = vanished, True
            elif not case.status_unknown or case is launcher or case.failed:
                continue
            elif launcher and launcher.exit_code == 0 and not launcher.member.process.is_shell:
                case.verdict = Verdict(
                    "completed", "inferred", f"{case.title} has ended.",
                    basis=["Its launcher exited with status 0."],
                )  # fmt: skip
            else:
                case.failed = others_failed

    def _explain_lost_workers(self) -> None:
        for case in self.cases:
            if case.member.role in ("rank", "wrapper"):
                worker = consequences.find_lost_worker(case, self.family(case))
                if worker:
                    case.follows = worker
                    case.verdict = consequences.explain_lost_worker(case, worker)
                    self._fatal_workers.add(worker.key)

    def _join_incidents(self) -> None:
        self._leads: dict[ProcessKey, Case] = {}
        for lead, others in find_incidents(self.cases):
            lead.time = min(each.time or 0 for each in (lead, *others))
            self._fatal_workers.add(lead.key)
            for other in others:
                other.time = max(other.time or 0, lead.time + 1)
                self._leads[other.key] = lead
        # With OOMPolicy=stop, systemd ends the whole unit over one worker.
        stop = next((each.time for each in self.cases if stopped_by(each) == "service_stop"), None)
        for case in self.cases:
            if stop and case.member.oom_kill and 0 <= stop - (case.time or 0) <= PROMPTLY:
                self._fatal_workers.add(case.key)
        self.cases.sort(key=_order)

    def _weigh_silences(self) -> Stall | None:
        """Returns that of the current attempt."""
        stalls = {}
        for attempt in self._job.silences:
            own = self._first_failures.get(attempt)
            launcher = self._first_failures.get(None) if attempt == self._job.attempt else None
            first = min(filter(None, [own, launcher]), key=_order, default=None)
            stalls[attempt] = weigh_silence(self._job, attempt, self.cases, first)
        return stalls.get(self._job.attempt)

    def _explain(self, case: Case) -> Verdict:
        if (lead := self._leads.get(case.key)) and not lead.follows:
            case.follows = lead
            return explain_as_part_of(case, lead)
        origin = self._origin(case)
        if verdict := explain_gpu_fault(case):
            return verdict
        if verdict := explain_timeout(case):
            case.follows = origin
            return verdict
        if origin and (verdict := self._explain_as_consequence(case, origin)):
            case.follows = origin
            return verdict
        if case.hung_up_on and case.trigger and not case.sent_by_itself(case.trigger):
            if origin:
                case.time, case.hung_up_on = case.trigger.time, None
                return self._explain(case)
            case.trigger = None
            return explain_overtaken_shutdown(case)
        if case.raised:
            return self._explain_own_exit(case)
        return (
            explain_oom_kill(case)
            or explain_watchdog_kill(case)
            or explain_stop(case, None)
            or explain_cpu_limit(case)
            or self._explain_own_exit(case)
        )

    def _explain_own_exit(self, case: Case) -> Verdict:
        return (
            consequences.explain_early_leaver(case)
            or consequences.explain_peer_lost_elsewhere(case)
            or explain_shortage(case)
            or explain_exception(case)
            or explain_fault(case)
            or explain_sent_signal(case)
            or explain_plain_end(case)
        )

    def _explain_as_consequence(self, case: Case, origin: Case) -> Verdict | None:
        how = case.trigger.origin if case.trigger else None
        promptly = (case.time or 0) - (origin.time or 0) <= PROMPTLY
        if stopped_by(case) and (promptly or how == "namespace_end"):
            return explain_stop(case, origin)
        if how == "parent_death" and sender_key(case.trigger) == origin.key:
            return explain_sent_signal(case)
        if case.may_have_ended_well and case.member.exit and case.member.exit.time and promptly:
            return explain_plain_end(case)
        if case is self._launcher:
            return consequences.explain_launcher_exit(case, origin)
        return consequences.explain_teardown(
            case, origin, self._stoppers(case)
        ) or consequences.explain_lost_peer(case, origin)

    def _stoppers(self, case: Case) -> list[Case]:
        stoppers = [self._launcher] if self._launcher else []
        stoppers += [
            each for each in self.family(case) if each.member.role == "wrapper" and each is not case
        ]
        if self._job.launcher == "lightning":  # its first rank kills the others, and then itself
            ranks = (each for each in self.cases if each.member.role == "rank")
            stoppers += [each for each in ranks if each.member.seat and each.member.seat.late]
        return stoppers

    def _origin(self, case: Case) -> Case | None:
        """The first failure so far that can have reached this process."""
        attempt = self._job.attempt if case is self._launcher else case.attempt
        earlier = [self._first_failures.get(attempt), self._first_failures.get(None)]
        return min((each for each in earlier if each), key=_order, default=None)

    def _spreads(self, case: Case) -> bool:
        """Whether this end is a failure of the job, and not only of one process."""
        if case.member.role == "worker":
            return case.key in self._fatal_workers
        if case is self._launcher and not self._job.launcher_owns_job:
            # It may be the user's shell, or go on to other work: it counts if ranks fail with it.
            return case.failed and any(
                each.failed and 0 <= (each.time or 0) - (case.time or 0) <= PROMPTLY
                for each in self.cases
                if each is not case
            )
        return case.failed

    def _choose_root(self) -> Case | None:
        current = (self._job.attempt, None)
        failures = [
            each
            for each in self.cases
            if each.attempt in current and not each.follows and self._spreads(each)
        ]
        # A rank whose status nobody saw may have exited with 0.
        return min(failures, key=lambda each: each.may_have_ended_well, default=None)

    def _add_what_is_out_of_sight(self) -> None:
        root = self.root
        if not root or not root.verdict:
            return
        seats = [
            (each, each.member.seat)
            for each in self.cases
            if each.member.role == "rank" and each.member.seat and each.attempt == self._job.attempt
        ]
        orphans = [(each, seat) for each, seat in seats if each.member.alive]
        if root is self._launcher and not root.member.alive and orphans:
            ranks = rank_list([seat.values.rank for _, seat in orphans])
            pids = " ".join(str(each.key.pid) for each, _ in orphans[:16])
            root.verdict.advice.append(f"It left {ranks} running. To end that: kill {pids}")
        if not root.verdict.ruled_out and root.verdict.cause == "peer_lost":
            root.verdict.ruled_out = ["A kill or an OOM kill of a rank on this node."]
        if root.verdict.cause not in ("exit_status", "abort") or root.member.role != "rank":
            return
        if seats and len(seats) < seats[0][1].values.world_size:
            root.verdict.confidence = "inferred"
            root.verdict.missing.append(
                "The ranks on other nodes, one of which may have failed first: try "
                "`rankwatch why --hosts`."
            )


def _order(case: Case) -> tuple[bool, int, int]:
    rank = case.member.seat.values.rank if case.member.seat else -1
    return case.member.alive and case.time is None, case.time or 0, rank
