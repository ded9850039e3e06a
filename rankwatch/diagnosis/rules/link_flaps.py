"""Tells of the InfiniBand links that went down during a job."""

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.model.causes import cause_info
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND
from rankwatch.model.report import LinkFlap
from rankwatch.model.stalls import Stall
from rankwatch.model.text import duration, printable, timestamp

# The counters are read every few seconds, so they can show it after the job has met it.
_LAG = 15 * SECOND
# A collective's timeout may have to pass first. An earlier flap was survived.
_UNTIL_NOTICED = 1800 * SECOND
_SHOWN = 2


def link_flaps(job: JobEvidence) -> list[LinkFlap]:
    """Return them all, whatever became of the job."""
    return [
        LinkFlap(job.node.host, name, each.times, timestamp(each.downs[-1] + job.node.clock_offset))
        for name, each in sorted(job.link_histories.items())
        if each.downs
    ]


def add_link_flaps(job: JobEvidence, root: Case | None, stall: Stall | None) -> None:
    """Name them where they can explain the end. The cause stays, since a job can survive a flap."""
    verdict = root.verdict if root else None
    if (
        root
        and verdict
        and (cause_info(verdict.cause).by_a_link or verdict.reason == "peer.other_node")
    ):
        _add(job, verdict, root.time or 0)
    if stall and stall.cause and not stall.ranks and cause_info(stall.cause).shows_links:
        _add(job, stall, job.silences[job.attempt].since)


def _add(job: JobEvidence, verdict: Verdict | Stall, began: int) -> None:
    downs = [
        (began - max(times), printable(name))
        for name, history in job.link_histories.items()
        if (times := [time for time in history.downs if time <= began + _LAG])
    ]
    for ahead, name in sorted(downs)[:_SHOWN]:
        went_down = (
            msg(
                "The link {link} went down during the job, {duration} earlier.",
                link=name,
                duration=duration(ahead / SECOND),
            )
            if ahead > _LAG
            else msg("The link {link} went down during the job, at about the same time.", link=name)
        )
        verdict.basis = [*verdict.basis, went_down]
    if downs and min(downs)[0] <= _UNTIL_NOTICED:
        check = msg(
            "Ask an administrator to check {link}, its cable and its switch.", link=min(downs)[1]
        )
        verdict.advice = [*verdict.advice, check]
