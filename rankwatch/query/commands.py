"""Makes one report of those on the jobs that a command has run."""

from rankwatch.model.report import PastFailure, Report


def outcome_of(reports: list[Report]) -> Report:
    """Return that of the last job to fail, unless the same job was then run again and ended well.

    The failures of the jobs before it are added to its past failures.
    """
    reports = sorted(reports, key=lambda report: report.job.started or "")
    standing = [
        report
        for index, report in enumerate(reports)
        if not any(_repeats(later, report) for later in reports[index + 1 :])
    ]
    chosen = max(standing, key=_relevance)
    began = chosen.job.started or ""
    past = [
        PastFailure(root.time, root.pid, root.cause, root.summary, _repeats(chosen, report))
        for report in reports
        if (root := report.root_cause) and report is not chosen and (root.time or "") < began
        if not chosen.root_cause or root.pid != chosen.root_cause.pid
    ]
    job = chosen.job.replace(past_failures=[*past, *chosen.job.past_failures])
    return chosen.replace(job=job)


def _repeats(later: Report, report: Report) -> bool:
    root = report.root_cause
    came_after = root and (later.job.started or "") > (root.time or "")
    return bool(came_after) and later.job.command == report.job.command


def _relevance(report: Report) -> tuple[bool, str, bool]:
    """The last failure explains a script's status best, and a launcher's job knows most of it."""
    root = report.root_cause
    return bool(root), (root and root.time) or report.job.started or "", bool(report.job.launcher)
