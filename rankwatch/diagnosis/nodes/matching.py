"""Decides which job is meant, and which of the nodes' parts are parts of it."""

from rankwatch.diagnosis.nodes.node_report import SHUTDOWN, NodeView, shares_in, short_name
from rankwatch.model.nodes import NodeResult
from rankwatch.model.report import Job

# Without a rendezvous to go by, as under mpirun, one launcher starts all nodes within this.
_STARTED_TOGETHER = 60.0
_THIS_NODE = ("localhost", "127.0.0.1", "127.0.1.1", "0.0.0.0", "::1", "[::1]", "::")


class Match:
    """`anchor` is the part that was asked about; `others` are answers about other jobs."""

    def __init__(self, anchor: NodeView, views: list[NodeView], others: list[NodeView]) -> None:
        self.anchor, self.views, self.others = anchor, views, others
        seen = {rank for each in views if not each.is_stale for rank in each.numbers}
        self.missing = [each for each in range(anchor.job.world_size or 0) if each not in seen]

    @property
    def may_be_mixed(self) -> bool:
        """Each node first tells of its latest failure, which can be of another run."""
        anchor = self.anchor
        return any(
            abs(each.ended - anchor.ended) > SHUTDOWN
            or abs(each.started - anchor.started) > _STARTED_TOGETHER
            for each in self.views
        )

    @property
    def has_a_near_miss(self) -> bool:
        """Whether a part that was left out may yet be the one with the missing ranks."""
        return any(
            could_be_one_job(each.job, self.anchor.job)
            and abs(each.started - self.anchor.started) <= _STARTED_TOGETHER
            and not set(each.numbers).isdisjoint(self.missing)
            for each in self.others
        )


def find_job(results: list[NodeResult]) -> Match | None:
    """The latest of the jobs that the nodes answered with. Root's own come before others'."""
    views = shares_in(results)
    users = {each.reply.user for each in results if each.reply}

    def recency(view: NodeView) -> tuple[bool, float]:
        by_pid = bool(view.part.subject)
        return view.job.user in users, view.started if by_pid else view.trouble or view.started

    anchor = max(views, key=recency, default=None)
    return _gather(anchor, views, views) if anchor else None


def job_around(results: list[NodeResult], job: str) -> Match:
    """The job of which the part with that id is one."""
    views = shares_in(results)
    return _gather(next(each for each in views if each.job.id == job), views, views)


def gather_job(first: Match, results: list[NodeResult]) -> Match:
    """With the parts that the nodes gave when they were asked for the rest of that job."""
    earlier = {each.job.id: each for each in (*first.views, *first.others)}
    views = dict(earlier)
    for view in shares_in(results):
        known = earlier.get(view.job.id)
        if not known or not known.part.subject:
            views[view.job.id] = view
    return _gather(views[first.anchor.job.id], list(views.values()), list(earlier.values()))


def could_be_one_job(one: Job, other: Job) -> bool:
    """By what does not depend on a clock."""
    if (one.user, one.world_size, one.program) != (other.user, other.world_size, other.program):
        return False
    # A namespace can have the name of a user.
    if bool(one.pod) != bool(other.pod):
        return False
    if one.workload and other.workload and one.workload != other.workload:
        return False
    if one.slurm_job and other.slurm_job and one.slurm_job != other.slurm_job:
        return False
    if not one.rendezvous or not other.rendezvous:
        return True
    return one.rendezvous.rpartition(":")[2] == other.rendezvous.rpartition(":")[2]


def _gather(anchor: NodeView, views: list[NodeView], answers: list[NodeView]) -> Match:
    alike = [each for each in views if each is not anchor and _belongs(each, anchor)]
    latest = max(
        ((each.attempt, each.restarted or 0) for each in (anchor, *alike) if _got_going(each)),
        default=(0, 0),
    )
    alike = [each for each in alike if not _was_left_behind(each, *latest)]
    chosen, taken = [anchor], set(anchor.numbers)
    for view in sorted(alike, key=lambda each: _unlikeness(each, anchor)):
        if view.numbers and taken.isdisjoint(view.numbers):
            chosen.append(view)
            taken.update(view.numbers)
    chosen.sort(key=lambda each: min(each.numbers, default=0))
    ids = {each.job.id for each in chosen}
    return Match(anchor, chosen, [each for each in answers if each.job.id not in ids])


def _unlikeness(view: NodeView, anchor: NodeView) -> tuple[bool, bool, float]:
    """Decides between parts with the same ranks, such as a false start and the real one."""
    is_earlier_run = bool(anchor.went_on_without(view))
    if view.job.rendezvous and anchor.job.rendezvous:
        return is_earlier_run, False, abs(view.started - anchor.started)
    # The jobs of a sweep begin together, but each ends by itself.
    return is_earlier_run, view.job.command != anchor.job.command, abs(view.ended - anchor.ended)


def _belongs(view: NodeView, anchor: NodeView) -> bool:
    if not anchor.numbers or not could_be_one_job(view.job, anchor.job):
        return False
    slack = view.uncertainty + anchor.uncertainty
    # A step's id is given once, and a requeued job waits for longer than this.
    if view.job.launcher == "srun" and view.job.rendezvous == anchor.job.rendezvous:
        slack += _STARTED_TOGETHER
    # A part that had already failed when the other began is of an earlier run.
    if view.started > anchor.ended + slack or anchor.started > view.ended + slack:
        return False
    if view.job.rendezvous and anchor.job.rendezvous:
        return _meets_at(view, anchor) or _meets_at(anchor, view)
    return abs(view.started - anchor.started) <= _STARTED_TOGETHER + slack


def _meets_at(view: NodeView, other: NodeView) -> bool:
    """The first node may know itself by another name than its peers do, such as localhost."""
    address = _address(view)
    if address == _address(other):
        # Two nodes that each meet at themselves do not meet.
        return address not in _THIS_NODE or view.part.host == other.part.host
    names = {short_name(each) for each in (other.node, other.part.host, *other.part.addresses)}
    return 0 in other.numbers and address in names


def _address(view: NodeView) -> str:
    return short_name((view.job.rendezvous or "").rpartition(":")[0])


def _got_going(view: NodeView) -> bool:
    """Whether its last attempt formed a group, which takes every node that is still in the job."""
    return bool(view.attempt) and view.has_communicated


def _was_left_behind(view: NodeView, attempt: int, restarted: float) -> bool:
    """An elastic job went on without it."""
    return view.attempt < attempt and bool(view.root) and view.ended < restarted
