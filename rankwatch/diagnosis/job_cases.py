"""The cases of one job, with what diagnosis has learnt of how they bear on each other."""

import re
from collections import defaultdict

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, Verdict, sender_key
from rankwatch.diagnosis.links import find_lost_worker, is_victim
from rankwatch.diagnosis.principal import was_cleaned_up, with_final_roles
from rankwatch.diagnosis.raised import first_in_chain
from rankwatch.diagnosis.rules import consequences
from rankwatch.diagnosis.symptoms import PROMPTLY
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, ProcessKey

# One signal to a process group reaches a wrapper and its rank within this.
_TOGETHER = SECOND // 10
_RELAYED = re.compile(r"Process (\d{1,6}) terminated with the following error")


class JobCases:
    """`cases` holds one for every rank and the launcher, and for the others that matter."""

    def __init__(self, job: JobEvidence) -> None:
        self.job = with_final_roles(job)
        self.everyone: list[Case] = []
        self.cases: list[Case] = []
        self.launcher: Case | None = None
        self.fatal_workers: set[ProcessKey] = set()  # those whose end is a failure of the job
        self.ended_with: dict[ProcessKey, Case] = {}  # the case that stands for a group kill
        self.first_failures: dict[int | None, Case] = {}  # by attempt; None is the launcher's
        self._families: dict[ProcessKey, list[Case]] = defaultdict(list)

    def select(self, everyone: list[Case]) -> None:
        """Takes in the processes whose end matters, and ties ranks to the workers they lost."""
        self.everyone = everyone
        self.launcher = next((case for case in everyone if not case.member.seat), None)
        helpers = [case for case in everyone if case.is_helper]
        for case in everyone:
            if case.member.seat:
                self._families[case.member.seat.first].append(case)
            if case.member.role == "rank" and self.job.discovered and _is_done_with(case):
                summary = msg(
                    "{process} was stopped by its script, which had finished its work.",
                    process=case.title,
                )
                case.failed, case.verdict = False, Verdict("completed", "inferred", summary)
        self.cases = [
            case for case in everyone if case.member.role != "worker" and self._matters(case)
        ]
        for case in self.cases:
            family = [*self.family(case), *helpers] if case.failed else []
            if worker := find_lost_worker(case, family):
                self._blame(worker, case)
        self.cases += [
            case for case in everyone if case.member.role == "worker" and self._matters(case)
        ]

    def _blame(self, worker: Case, case: Case) -> None:
        case.follows = worker
        case.verdict = consequences.explain_lost_worker(case, worker)
        timeline.put_before(worker, case)
        self.fatal_workers.add(worker.key)
        # A child of torch.multiprocessing.spawn leaves it to its parent to print its exception.
        if case.raised and (relayed := _RELAYED.search(case.raised.message)):
            worker.named_rank = int(relayed[1]) if not self.job.launcher else None
            worker.raised = worker.raised or first_in_chain(case.raised)

    def sort(self) -> None:
        """Puts the cases in the order of their first symptoms."""
        self.cases.sort(key=_order)

    def family(self, case: Case) -> list[Case]:
        """The rank, wrappers and workers that share this process's slot."""
        return self._families[case.member.seat.first] if case.member.seat else []

    def first_failure(self, *attempts: int | None) -> Case | None:
        """The earliest failure that has been explained so far in these attempts."""
        return min(filter(None, map(self.first_failures.get, attempts)), key=_order, default=None)

    def fails_job(self, case: Case) -> bool:
        """Whether this end is a failure of the job, and not only of one process."""
        if case.member.role == "worker":
            return case.key in self.fatal_workers
        if case is self.launcher and not self.job.launcher_owns_job:
            # It may be the user's shell, or go on to other work: it counts if ranks fail with it.
            return case.failed and any(
                other.failed and 0 <= (other.time or 0) - (case.time or 0) <= PROMPTLY
                for other in self.cases
                if other is not case
            )
        return case.failed

    def _matters(self, case: Case) -> bool:
        if case.member.role == "worker":
            return case.key in self.fatal_workers or (
                is_victim(case) and not case.is_of_another_job
            )
        if case.member.role != "wrapper":
            return True
        if not case.failed:
            return False
        # A wrapper that only passes on its rank's failure, or shares it, adds nothing.
        for rank in self.family(case):
            if rank.member.role == "rank" and rank.failed:
                if not case.trigger and case.exit_time >= rank.exit_time:
                    return False
                lead = (rank.time or 0) - (case.time or 0)
                same_sender = sender_key(rank.trigger) == sender_key(case.trigger)
                return lead > (_TOGETHER if same_sender else 0)
        return True


def _is_done_with(case: Case) -> bool:
    """Whether a job that was merely found has turned out to be another's helper."""
    return not (case.member.progress or case.member.heartbeat) and was_cleaned_up(case)


def _order(case: Case) -> tuple[bool, int, int]:
    rank = case.member.seat.values.rank if case.member.seat else -1
    return case.member.alive and case.time is None, case.time or 0, rank
