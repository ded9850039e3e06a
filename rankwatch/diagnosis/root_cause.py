"""Finds a job's root cause, in phases: symptoms, their order, verdicts, the root, doubts."""

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.explain import explain_each
from rankwatch.diagnosis.hangs.after_error import blame_error_behind
from rankwatch.diagnosis.hangs.outcome import weigh_silence
from rankwatch.diagnosis.job_cases import JobCases
from rankwatch.diagnosis.links import is_proven
from rankwatch.diagnosis.no_ebpf.confidence import doubt_root, explain_vanishing
from rankwatch.diagnosis.omissions import admit_omissions
from rankwatch.diagnosis.other_errors import weigh_other_errors
from rankwatch.diagnosis.raised import are_alike
from rankwatch.diagnosis.rules.exceptions import describe_raise
from rankwatch.diagnosis.rules.gpu import find_gpu_faults
from rankwatch.diagnosis.rules.group_kills import find_incidents
from rankwatch.diagnosis.rules.link_flaps import add_link_flaps
from rankwatch.diagnosis.rules.signals import (
    explain_restart,
    stopped_by,
)
from rankwatch.diagnosis.symptoms import PROMPTLY, find_symptoms
from rankwatch.model.causes import cause_info
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND
from rankwatch.model.report import OtherError, Stall
from rankwatch.model.text import rank_list

# A loss is noticed a little after it happens, and a cause comes before its effect.
_NEAR = 60 * SECOND


class Chain(JobCases):
    """A job's cases, explained and in order, with its root cause and its stall."""

    def __init__(self, job: JobEvidence) -> None:
        super().__init__(job)
        self.select(list(find_symptoms(self.job).values()))
        _order_symptoms(self)
        explain_each(self)
        self.stall = _explain_hangs(self)
        self.root = _choose_root(self)
        self.other_error: OtherError | None = None
        if self.root:
            self.root = blame_error_behind(self, self.root, self.stall)
            _add_doubts(self, self.root)
            _add_ranks_that_raised_alike(self, self.root)
            self.other_error = weigh_other_errors(self, self.root)
        admit_omissions(self.cases, self.root)
        add_link_flaps(self.job, self.root, self.stall)
        _drop_repeats(self)


def _order_symptoms(ends: JobCases) -> None:
    find_gpu_faults(ends.cases)
    ends.sort()
    _weigh_unknown_exits(ends)
    _join_group_kills(ends)
    ends.sort()


def _weigh_unknown_exits(ends: JobCases) -> None:
    """Decides whether each process whose status nobody saw has failed."""
    launcher = ends.launcher
    others_failed = any(case.failed for case in ends.cases if case.member.role != "worker")
    for case in ends.cases:
        if restart := explain_restart(case):
            case.verdict, case.failed = restart, True
            first = next(other for other in ends.cases if other.failed and other.status_unknown)
            case.follows = None if first is case else first
        elif vanished := explain_vanishing(case, ends.cases):
            case.verdict, case.failed = vanished, True
        elif not case.status_unknown or case is launcher or case.failed:
            continue
        elif launcher and launcher.exit_code == 0 and not launcher.member.process.is_shell:
            summary = msg("{process} has ended.", process=case.title)
            basis: list[str] = [msg("Its launcher exited with status 0.")]
            case.verdict = Verdict("completed", "inferred", summary, basis=basis)
        else:
            case.failed = others_failed


def _join_group_kills(ends: JobCases) -> None:
    for lead, others in find_incidents(ends.cases):
        timeline.put_no_later_than(lead, min(other.time or 0 for other in others))
        ends.fatal_workers.add(lead.key)
        for other in others:
            timeline.put_after(other, lead)
            ends.ended_with[other.key] = lead
    # With OOMPolicy=stop, systemd ends the whole unit over one worker.
    stop = next((case.time for case in ends.cases if stopped_by(case) == "service_stop"), None)
    for case in ends.cases:
        if stop and case.member.oom_kill and 0 <= stop - (case.time or 0) <= PROMPTLY:
            ends.fatal_workers.add(case.key)


def _explain_hangs(ends: JobCases) -> Stall | None:
    """Puts a hang before the failure that it led to. Returns the current attempt's stall."""
    job, stalls = ends.job, {}
    for attempt in job.silences:
        # The launcher's failure belongs to the last attempt.
        first = ends.first_failure(*((attempt, None) if attempt == job.attempt else (attempt,)))
        stalls[attempt] = weigh_silence(job, attempt, ends.cases, first)
    ends.sort()
    return stalls.get(job.attempt)


def _choose_root(ends: JobCases) -> Case | None:
    failures = [
        case
        for case in ends.cases
        if case.attempt in (ends.job.attempt, None) and not case.follows and ends.fails_job(case)
    ]
    # A rank whose status nobody saw may have exited with 0.
    return min(failures, key=lambda case: case.may_have_ended_well, default=None)


def _add_doubts(ends: JobCases, root: Case) -> None:
    _add_what_is_out_of_sight(ends, root)
    if root.member.role == "worker":
        _doubt_link(ends, root)
    if ends.job.node.sees_signals:
        admit_losses(root)
    else:
        doubt_root(root, ends.cases)


def _doubt_link(ends: JobCases, worker: Case) -> None:
    """Weakens the verdict on a worker unless the first to fail after it names that very process."""
    case = next((each for each in ends.cases if each.follows is worker), None)
    if not case or not case.verdict or case.verdict.cause != "worker_lost":
        return
    if worker.verdict and worker.verdict.confidence == "observed" and not is_proven(case, worker):
        worker.verdict.confidence = "inferred"
        worker.verdict.missing.append(
            msg(
                "Whether {process} failed because of this, or for another reason.",
                process=case.short_name,
            )
        )


def _add_ranks_that_raised_alike(ends: JobCases, root: Case) -> None:
    slot, raised = root.member.seat, root.raised
    if not slot or not raised or not root.verdict or root.verdict.cause != "python_exception":
        return
    alike = sum(
        case.member.role == "rank" and are_alike(case.raised, raised)
        for case in ends.cases
        if case.raised and case.attempt == root.attempt
    )
    if 1 < alike == len(ends.job.current_ranks):
        who = msg("Both ranks") if alike == 2 else msg("All {count} ranks", count=alike)
        if alike < slot.values.world_size:
            who = msg("{ranks} on this node", ranks=who)
        what = describe_raise(raised)
        root.verdict.summary = msg("{process} {predicate}", process=who, predicate=what)


def _add_what_is_out_of_sight(ends: JobCases, root: Case) -> None:
    """Mentions ranks that are left running, and ranks on other nodes."""
    if not root.verdict:
        return
    ranks = [
        (case, case.member.seat)
        for case in ends.cases
        if case.member.role == "rank" and case.member.seat and case.attempt == ends.job.attempt
    ]
    orphans = [(case, slot) for case, slot in ranks if case.member.alive]
    if root is ends.launcher and not root.member.alive and orphans:
        names = rank_list([slot.values.rank for _, slot in orphans])
        pids = " ".join(str(case.key.pid) for case, _ in orphans[:16])
        root.verdict.advice.append(
            msg(
                "Stop {ranks}, which the launcher left running: kill {pids}", ranks=names, pids=pids
            )
        )
    if not root.verdict.ruled_out and root.verdict.cause == "peer_lost":
        root.verdict.ruled_out = [
            msg("A rank on this node being killed, by a process or by the OOM killer.")
        ]
    gave_up = cause_info(root.verdict.cause).output_says_why and root.verdict.cause != "unknown"
    if not gave_up or root.member.role != "rank":
        return
    if ranks and len(ranks) < ranks[0][1].values.world_size:
        root.verdict.confidence = "inferred"
        root.verdict.missing.append(
            msg("Whether ranks on other nodes failed first: try `rankwatch why --hosts`.")
        )


def admit_losses(root: Case) -> None:
    """Weakens a verdict that an event lost around its time could overturn."""
    lost_at, verdict = root.job.events_lost_at, root.verdict
    if not verdict or lost_at is None or not root.time or lost_at < root.time - _NEAR:
        return
    since = root.job.events_lost_since or lost_at
    if since > root.time + _NEAR or not cause_info(verdict.cause).may_follow_a_kill:
        return
    if verdict.confidence == "observed":
        verdict.confidence = "inferred"
    verdict.missing.append(
        msg("Some events at that time, such as a worker's exit: too many came at once.")
    )


def _drop_repeats(ends: JobCases) -> None:
    """Leaves out the workers of ranks that a group kill ended, which would only repeat it."""
    repeats = ends.ended_with.keys() - {case.follows.key for case in ends.cases if case.follows}
    ends.cases = [
        case
        for case in ends.cases
        if case.member.role != "worker" or not case.follows or case.key not in repeats
    ]
