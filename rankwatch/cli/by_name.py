"""`why --job` and `jobs` for a whole job: from the fleet if one is set, and from this node."""

import os
from collections.abc import Callable

from rankwatch.cli.lookup import ask_why
from rankwatch.cli.output import complain
from rankwatch.model.errors import NotFound, RankwatchError
from rankwatch.model.listings import JobRow
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.model.requests import Why


def fleet_url() -> str:
    if url := os.environ.get("RANKWATCH_FLEET_URL"):
        return url
    from rankwatch.sources.config import read_settings

    try:
        return read_settings().fleet_url
    except RankwatchError:  # the daemon says what is wrong with them
        return ""


def why_job(name: str, translatable: bool = False) -> Report:
    """Return the report on a job, with the parts that other nodes and pods have of it."""
    if not (url := fleet_url()):
        return _from_this_node(name, translatable)
    from rankwatch.cli import fleet

    try:
        whole = fleet.why(url, name)
    except RankwatchError as problem:
        try:
            own = _from_this_node(name, translatable)
        except RankwatchError:
            raise problem from None
        if not isinstance(problem, NotFound):
            complain(msg("{problem}; this answer is from this node alone", problem=problem))
        return own
    if len(getattr(whole, "nodes", ())) > 1:
        return whole
    # The node that ran all of it knows more, and knows it sooner.
    try:
        own = _from_this_node(name, translatable)
    except RankwatchError:
        return whole
    return own if own.job.id == whole.job.id else whole


def all_jobs(of_this_node: Callable[[], list[JobRow]], limit: int) -> list[JobRow]:
    """Return the newest jobs of the fleet, or of this node if there is no fleet to ask."""
    if not (url := fleet_url()):
        return of_this_node()
    from rankwatch.cli import fleet

    try:
        return fleet.jobs(url, limit)
    except RankwatchError as problem:
        try:
            own = of_this_node()
        except RankwatchError:
            raise problem from None
        complain(msg("{problem}; only this node's jobs are listed", problem=problem))
        return own


def _from_this_node(name: str, translatable: bool) -> Report:
    report = ask_why(Why(None, name))
    ranks = {finding.rank for finding in report.findings if finding.role == "rank"}
    if (
        not report.job.pod
        or name not in report.job.names
        or len(ranks) >= (report.job.world_size or 0)
    ):
        return report
    from rankwatch.cli.hosts import why_across_pods

    return why_across_pods(report, translatable)
