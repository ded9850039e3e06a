"""Answers questions from memory and the store, with only what the caller may see."""

import time
from collections.abc import Iterable

from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.feed import FeedEntry
from rankwatch.model.listings import EventRow, JobRow, RankRow, job_row, rank_rows
from rankwatch.model.lookup import CLOCK_SLACK, MAX_PID, Caller, PidEntry
from rankwatch.model.messages import msg
from rankwatch.model.report import Finding, OtherMatch, Report, Sender
from rankwatch.model.requests import ListEvents, ListJobs, ListRanks, Why
from rankwatch.model.text import printable, timestamp
from rankwatch.store import Note, Store, StoredJob

MAX_ROWS = 1000
MAX_OTHER_MATCHES = 5
MIN_ID_PREFIX = 4

Query = Why | ListJobs | ListRanks | ListEvents


def as_seen_by(caller: Caller, report: Report) -> Report:
    """Return the report with only the pid, user and name of another user's process."""

    def redact(finding: Finding) -> Finding:
        sender = finding.sender
        if not sender or caller.may_see(sender.uid):
            return finding
        return finding.replace(sender=Sender(sender.pid, sender.uid, sender.user, sender.comm))

    return report.replace(
        root_cause=report.root_cause and redact(report.root_cause),
        findings=[redact(finding) for finding in report.findings],
    )


class Snapshot(StoredJob):
    processes: list[PidEntry]


class Queries:
    """`recent` holds the caller's jobs that are newer in memory than in the store.

    `events` are the latest, which the store may not have taken. Jobs that wait in notes beside
    the store count as recent.
    """

    def __init__(
        self,
        caller: Caller,
        recent: list[Snapshot],
        store: Store | None,
        events: Iterable[FeedEntry] = (),
    ) -> None:
        self._events = [
            entry.event
            for entry in events
            if caller.may_see(entry.uid) and not (store and entry.saved)
        ]
        self.caller = caller
        self._uid = caller.only
        self._recent = {job.report.job.id: job for job in recent if caller.may_see(job.uid)}
        self._store = store
        self._missing: list[Note] = []  # on jobs that are neither in memory nor kept whole
        for note in store.notes.all() if store else []:
            if store and caller.may_see(note.uid) and note.job not in self._recent:
                if whole := store.noted_job(note):
                    self._recent[note.job] = Snapshot(note.uid, whole.job.report, whole.processes)
                else:
                    self._missing.append(note)

    def answer(self, query: Query) -> object:
        if isinstance(query, Why):
            return self.why(query)
        if isinstance(query, ListEvents):
            return self.recent_events(query.limit)
        return self.jobs(query.limit) if isinstance(query, ListJobs) else self.ranks()

    def why(self, query: Why) -> Report:
        """Return the report on a pid, a job, or else the caller's latest failure."""
        if query.pid is not None and query.job is not None:
            raise BadRequest(msg("give a pid or a job, not both"))
        if query.pid is not None:
            report = self._by_pid(query.pid)
        elif query.job is not None:
            report = self._by_name(query.job) or self._by_id(query.job)
        else:
            report = self._latest_failure()
        return as_seen_by(self.caller, report)

    def jobs(self, limit: int) -> list[JobRow]:
        _check_limit(limit)
        reports = self._merged(self._store.newest(self._uid, limit) if self._store else [])
        reports.sort(key=_beginning, reverse=True)
        return [job_row(report) for report in reports[:limit]]

    def ranks(self) -> list[RankRow]:
        reports = self._merged(self._store.unfinished(self._uid) if self._store else [])
        reports.sort(key=_beginning)
        return [row for report in reports if not report.final for row in rank_rows(report)]

    def recent_events(self, limit: int) -> list[EventRow]:
        _check_limit(limit)
        stored = self._store.events(self._uid, limit) if self._store else []
        return [*stored, *self._events][-limit:]

    def stored(self, job: str) -> StoredJob | None:
        stored = self._store.job(job, self._uid) if self._store else None
        return stored and self._up_to_date(stored)

    def unfinished_evidence(self) -> list[object]:
        store = self._store
        return (
            [store.evidence(job.report.job.id) for job in store.unfinished(self._uid)]
            if store
            else []
        )

    def _by_pid(self, pid: int) -> Report:
        matches = [
            entry
            for job in self._recent.values()
            for entry in job.processes
            if pid in (entry.pid, entry.ns_pid)
        ]
        if self._store and 0 < pid <= MAX_PID:
            stored = self._store.processes(pid, self._uid)
            matches += [entry for entry in stored if entry.job not in self._recent]
        namespace = self.caller.pid_namespace
        matches.sort(
            key=lambda entry: (entry.is_seen_as(pid, namespace), entry.started), reverse=True
        )
        report = self._report(matches[0].job) if matches else None
        if not report:
            raise NotFound(
                msg("no record of pid {pid}; `rankwatch jobs` lists what was watched", pid=pid)
                if self._uid is None
                else msg(
                    "no record of pid {pid} among your jobs; `rankwatch jobs` lists what was "
                    "watched",
                    pid=pid,
                )
            )
        others = [
            OtherMatch(entry.job, entry.pid, other.job.started)
            for entry in matches[1 : 1 + MAX_OTHER_MATCHES]
            if (other := self._report(entry.job))
        ]
        return report.replace(subject=matches[0].finding, other_matches=others)

    def _by_name(self, name: str) -> Report | None:
        """Return the one that decided the outcome, of the jobs that a scheduler calls that."""
        stored = self._store.named(name, self._uid) if self._store and name.isprintable() else []
        reports = [report for report in self._merged(stored) if name in report.job.names]
        if len(reports) < 2:
            return next(iter(reports), None)
        from rankwatch.query.commands import Outcome  # late, since `why` has to start fast

        outcome = Outcome()
        for report in sorted(reports, key=_beginning):
            outcome.add(report)
        return outcome.report()

    def _by_id(self, prefix: str) -> Report:
        ids = set()
        if len(prefix) >= MIN_ID_PREFIX and prefix.isascii() and prefix.isalnum():
            ids = {job for job in self._recent if job.startswith(prefix)}
            ids.update(self._store.ids_starting_with(prefix, self._uid) if self._store else [])
        if len(ids) > 1:
            raise BadRequest(
                msg("several job ids begin with {prefix}; give more of the id", prefix=prefix)
            )
        report = self._report(ids.pop()) if ids else None
        if not report:
            for note in self._missing:
                if note.job == prefix and note.job and note.failed:
                    raise Unreachable(_not_stored(note, None))
            shown = printable(prefix[:64])
            raise NotFound(
                msg("no record of job '{job}'; `rankwatch jobs` lists what was watched", job=shown)
            )
        return report

    def _latest_failure(self) -> Report:
        uid = self.caller.owner
        stored = self._store.latest_failure(uid) if self._store else []
        # Root's own failures come first; with none, it is asking about the node.
        if self._store and uid == 0 and not stored:
            stored = self._store.latest_failure(None)
        stored += self._store.unfinished(uid) if self._store else []
        # One that lies ahead is from before the clock was set back.
        ahead = timestamp(time.time_ns() + CLOCK_SLACK)
        known = self._with_recent(stored)
        # What the store has of these is older than their end, and would be taken for a failure.
        missing = [note for note in self._missing if note.job not in self._recent]
        outdated = {job.report.job.id for job in stored if not job.report.final}
        outdated &= {note.job for note in missing}
        outdated |= {note.job for note in missing if not note.failed}

        def order(owner: int, when: str) -> tuple[bool, bool, str]:
            return owner == uid, when < ahead, when

        failures = [
            (order(job.uid, _went_wrong(job.report)), job.report)
            for job in known
            if job.report.root_cause or job.report.job.stall or job.report.job.slow_now
            if job.report.job.id not in outdated
        ]
        place, report = max(failures, key=lambda failure: failure[0], default=(None, None))
        shown = report.job.id if report else None
        later = [
            (order(note.uid, note.failed), note)
            for note in missing
            if note.failed and note.job != shown
            if not place or order(note.uid, note.failed) > place
        ]
        if later:
            raise Unreachable(_not_stored(max(later, key=lambda each: each[0])[1], shown))
        if not report:
            raise NotFound(
                msg("no failed job is on record; `rankwatch jobs` lists what was watched")
            )
        # A job that has ended stays in memory only while it is not saved. Others can be old.
        if not self._store and not report.final:
            raise Unreachable(
                msg(
                    "the store cannot be read, so the latest failure is not known; for the latest "
                    "in memory: rankwatch why --job {job}",
                    job=shown,
                )
            )
        running = [
            job.report
            for job in known
            if job.uid == uid and job.report.job.state == "running"
            if _beginning(job.report) > _beginning(report) and job.report.findings
        ]
        if newer := max(running, key=_beginning, default=None):
            match = OtherMatch(newer.job.id, newer.findings[0].pid or 0, newer.job.started)
            return report.replace(newer_job=match)
        return report

    def _report(self, job: str) -> Report | None:
        if job in self._recent:
            return self._recent[job].report
        stored = self.stored(job)
        return stored.report if stored else None

    def _merged(self, stored: Iterable[StoredJob]) -> list[Report]:
        return [job.report for job in self._with_recent(stored)]

    def _with_recent(self, stored: Iterable[StoredJob]) -> list[StoredJob]:
        older = [self._up_to_date(job) for job in stored if job.report.job.id not in self._recent]
        return [*self._recent.values(), *older]

    def _up_to_date(self, job: StoredJob) -> StoredJob:
        if job.report.final or not self._store:
            return job
        # Imported late, since few answers need them and `why` has to start fast.
        from rankwatch.query.recovery import abandoned_job
        from rankwatch.query.safe_diagnosis import report_on

        evidence = abandoned_job(self._store, job.report.job.id)
        return StoredJob(job.uid, report_on(evidence)) if evidence else job


def _not_stored(note: Note, earlier: str | None) -> str:
    when = f"{printable(note.failed or '')[:19].replace('T', ' ')} UTC"
    if note.job:
        text = msg(
            "job {job} failed at {time}, and its report could not be saved in the store",
            job=printable(note.job),
            time=when,
        )
    else:
        text = msg(
            "the store was damaged, and may have lost a failure as late as {time}", time=when
        )
    return (
        msg(
            "{problem}; for the failure before it: rankwatch why --job {job}",
            problem=text,
            job=earlier,
        )
        if earlier
        else text
    )


def _beginning(report: Report) -> tuple[str, str]:
    """Order jobs by their start, and those of one clock tick by their id."""
    return report.job.started or "", report.job.id


def _went_wrong(report: Report) -> str:
    root, stall = report.root_cause, report.job.stall or report.job.slow_now
    return (root.time if root else stall and stall.since) or report.job.started or ""


def _check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_ROWS:
        raise BadRequest(
            msg("the limit must be from 1 to {most}, not {limit}", most=MAX_ROWS, limit=limit)
        )
