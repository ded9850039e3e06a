"""Makes one report of those on the jobs that a command has run."""

from bisect import insort

from rankwatch.model.process import CLOCK_TICK
from rankwatch.model.record import Record
from rankwatch.model.report import Job, PastFailure, Report
from rankwatch.model.text import shifted

MAX_STANDING = 16
MAX_FAILURES = 100


class _Failure(Record):
    job: str
    started: str
    command: str | None
    past: PastFailure


class Outcome:
    """Takes the report of each job, and keeps a bounded part of them however many there are."""

    def __init__(self) -> None:
        # Those that can still be the outcome, the likeliest last.
        self._standing: list[Report] = []
        self._failures: list[_Failure] = []  # in the order of their jobs' starts

    def add(self, report: Report) -> None:
        self._standing = [other for other in self._standing if not _is_repeated(other, report)]
        if not any(_is_repeated(report, other) for other in self._standing):
            insort(self._standing, report, key=_relevance)
            del self._standing[:-MAX_STANDING]
        if root := report.root_cause:
            past = PastFailure(root.time, root.pid, root.cause, root.summary)
            failure = _Failure(report.job.id, report.job.started or "", report.job.command, past)
            insort(self._failures, failure, key=lambda each: each.started)
        if len(self._failures) > MAX_FAILURES:
            self._leave_one_out()

    def report(self) -> Report | None:
        """Return that of the last job to fail, unless the same job was run again and ended well.

        The failures of the jobs before it are added to its past failures.
        """
        if not self._standing:
            return None
        best = _relevance(self._standing[-1])
        alike = (report for report in self._standing if _relevance(report) == best)
        chosen = min(alike, key=lambda report: report.job.started or "")
        root = chosen.root_cause
        past = [
            failure.past.replace(retried=failure.command == chosen.job.command)
            for failure in self._failures
            if failure.job != chosen.job.id
            and _began_after(chosen.job, failure.started, failure.past.time)
            if not root or (failure.past.pid, failure.past.time) != (root.pid, root.time)
        ]
        job = chosen.job.replace(past_failures=[*past, *chosen.job.past_failures])
        return chosen.replace(job=job)

    def _leave_one_out(self) -> None:
        """Only count an early failure. The first stays, as do a standing one and that before it."""
        failures, standing = self._failures, {report.job.id for report in self._standing}
        index = next(
            index
            for index in range(1, len(failures))
            if standing.isdisjoint(failure.job for failure in failures[index : index + 2])
        )
        failures[index - 1].past.left_out += 1 + failures.pop(index).past.left_out


def _is_repeated(report: Report, later: Report) -> bool:
    root, job = report.root_cause, later.job
    if not root or job.command != report.job.command:
        return False
    return _began_after(job, report.job.started, root.time)


def _began_after(job: Job, started: str | None, failed: str | None) -> bool:
    """Whether the job began after another's start and failure. Starts are rounded down to ticks."""
    if not job.started or job.started <= (started or ""):
        return False
    return shifted(job.started, CLOCK_TICK) > (failed or "")


def _relevance(report: Report) -> tuple[bool, str, bool]:
    """The last failure explains a script's status best, and a launcher's job knows most of it."""
    root = report.root_cause
    return bool(root), (root and root.time) or report.job.started or "", bool(report.job.launcher)
