"""Turns verdicts and warnings into events, for the store and the journal."""

from collections.abc import Mapping

from rankwatch.daemon.archive import Archive
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.listings import EventRow
from rankwatch.model.report import MemoryWarning, Report
from rankwatch.system.manager import write_to_journal

# Fixed, so that `journalctl MESSAGE_ID=...` keeps finding them.
VERDICT_ID = "6c1f0b7e52d94a3c8e0d5a9b47f2c310"
WARNING_ID = "b83a4d6f19c7485e9f2e60c1d7a5b824"
_ERROR, _WARNING = 3, 4


class Announcer:
    def __init__(self, archive: Archive, to_journal: bool) -> None:
        self._archive = archive
        self._to_journal = to_journal

    def verdict(self, job: JobEvidence, report: Report) -> None:
        """Once for each root cause; again only if later evidence changes it."""
        root = report.root_cause
        if not root or job.announced == (verdict := f"{root.id} {root.cause}"):
            return
        job.announced = verdict
        time, user = root.time or report.job.started or "", report.job.user or ""
        event = EventRow("death", time, job.id, user, root.summary, root.rank, root.pid, root.cause)
        sender = root.sender
        details = {
            "CONFIDENCE": root.confidence,
            "ADVICE": " ".join(root.advice) or None,
            "SIGNAL": root.exit and root.exit.signal,
            "EXIT_CODE": root.exit and root.exit.code,
            "SENDER_PID": sender and sender.pid,
            "SENDER_UID": sender and sender.uid,
            "RSS": root.memory.rss,
            "LIMIT": root.memory.limit,
            "LIMIT_CGROUP": root.memory.limit_cgroup,
        }
        self._announce(job, event, VERDICT_ID, _ERROR, details)
        self._archive.save(job)

    def warning(self, job: JobEvidence, warning: MemoryWarning) -> None:
        event = EventRow(
            "memory_warning", warning.time, job.id, job.user_name(job.uid), warning.summary,
            warning.rank, warning=warning,
        )  # fmt: skip
        details: dict[str, object] = {
            "LIMIT": warning.limit,
            "LIMIT_CGROUP": warning.limit_cgroup,
            "SECONDS_LEFT": warning.seconds_left,
        }
        self._announce(job, event, WARNING_ID, _WARNING, details)
        self._archive.save(job)

    def _announce(
        self,
        job: JobEvidence,
        event: EventRow,
        kind: str,
        priority: int,
        details: Mapping[str, object],
    ) -> None:
        self._archive.add_event(job.uid, event)
        if not self._to_journal:
            return
        fields = {
            "EVENT": event.kind, "JOB": job.id, "UID": job.uid, "USER": event.user,
            "RANK": event.rank, "PID": event.pid, "CAUSE": event.cause, **details,
        }  # fmt: skip
        write_to_journal(
            {
                "MESSAGE": f"Job {job.id} of {event.user}: {event.summary}",
                "MESSAGE_ID": kind,
                "PRIORITY": priority,
                "SYSLOG_IDENTIFIER": "rankwatch",
                **{f"RANKWATCH_{name}": value for name, value in fields.items()},
            }
        )
