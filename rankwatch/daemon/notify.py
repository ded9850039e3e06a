"""Turns verdicts, stalls, slowdowns and warnings into events, and sends those out."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping

from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.daemon.threads import LOOKUP_DEADLINE
from rankwatch.diagnosis.slow.profiles import judge, slow_of
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import (
    Announced,
    Apply,
    FoundSlow,
    JobEvent,
    StallAnnounced,
    StallReviewed,
)
from rankwatch.model.listings import EventRow
from rankwatch.model.messages import msg
from rankwatch.model.pace import Profile
from rankwatch.model.report import MemoryWarning, Report
from rankwatch.model.selftest import PROGRAM
from rankwatch.model.text import program_name, timestamp
from rankwatch.system.manager import write_to_journal

log = logging.getLogger(__name__)

# Fixed, so that `journalctl MESSAGE_ID=...` keeps finding them.
VERDICT_ID = "6c1f0b7e52d94a3c8e0d5a9b47f2c310"
WARNING_ID = "b83a4d6f19c7485e9f2e60c1d7a5b824"
STALL_ID = "2f7d91c4a6b04e58b1c3e9a05d68f742"
SLOW_ID = "9d4e27b1c85f4a36a0b7f3e61c2d58a9"
_ERROR, _WARNING, _NOTICE = 3, 4, 5

# Until a job has ended, a verdict waits this long for evidence that could change it.
VERDICT_DELAY = 3.0
# One tick can end many jobs. Their diagnoses are spread out, or an answer would wait for them all.
_BETWEEN_VERDICTS = 0.02
_LONGEST_SPREAD = 0.5


class Announcer:
    """Sends each event to the feed, the subscribers and the journal."""

    def __init__(self, writer: StoreWriter, to_journal: bool) -> None:
        self._writer = writer
        self._to_journal = to_journal
        self._subscribers: list[Callable[[int, EventRow], None]] = []

    def subscribe(self, callback: Callable[[int, EventRow], None]) -> None:
        """Call it with each new event and its job's uid, on the event loop: it must not block."""
        self._subscribers.append(callback)

    def verdict(self, job: JobEvidence, report: Report) -> list[JobEvent]:
        """Announce the root cause, once; again only if later evidence changes it."""
        root = report.root_cause
        if not root or job.announced == (verdict := f"{root.id} {root.cause}"):
            return []
        when, user = root.time or report.job.started or "", report.job.user or ""
        event = EventRow("death", when, job.id, user, root.summary, root.rank, root.pid, root.cause)
        event.retry_can_help, event.avoid_node = report.retry_can_help, report.avoid_node
        if self._writer.feed.repeats_a_death(event):  # a daemon crashed before it saved the job
            return [Announced(job, verdict)]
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
        if not job.ended:  # so that the next daemon does not announce it again
            self._writer.save(job)
        return [Announced(job, verdict)]

    def warning(self, job: JobEvidence, warning: MemoryWarning) -> None:
        event = EventRow(
            "memory_warning", warning.time, job.id, job.user, warning.summary,
            warning.rank, warning=warning,
        )  # fmt: skip
        details: dict[str, object] = {
            "LIMIT": warning.limit,
            "LIMIT_CGROUP": warning.limit_cgroup,
            "SECONDS_LEFT": warning.seconds_left,
        }
        self._announce(job, event, WARNING_ID, _WARNING, details)
        self._writer.save(job)

    def stall(self, job: JobEvidence, report: Report) -> list[JobEvent]:
        """Announce a stall when it begins, when its cause or ranks change, and when it clears."""
        stall = report.job.stall
        reviewed = StallReviewed(job, _stalled_by(report), bool(stall or report.job.waiting))
        identity = f"{stall.since} {stall.cause} {stall.ranks}" if stall else None
        if report.root_cause or job.ended or identity == job.announced_stall:
            return [reviewed]
        now, user = timestamp(time.time_ns()), job.user
        if stall:
            rank = next(iter(stall.ranks), None)
            pids = (
                peer.key.pid
                for peer in job.current_ranks
                if peer.seat and peer.seat.values.rank == rank
            )
            event = EventRow(
                "stall",
                now,
                job.id,
                user,
                stall.summary,
                rank,
                next(pids, None),
                stall.cause,
                stall=stall,
                retry_can_help=report.retry_can_help,
                avoid_node=report.avoid_node,
            )
            details = {
                "CONFIDENCE": stall.confidence,
                "ADVICE": " ".join(stall.advice),
                "SINCE": stall.since,
            }
            self._announce(job, event, STALL_ID, _WARNING, details)
        else:
            event = EventRow(
                "stall_cleared", now, job.id, user, msg("The job is no longer stalled.")
            )
            self._announce(job, event, STALL_ID, _NOTICE, {})
        self._writer.save(job)
        return [StallAnnounced(job, identity), reviewed]

    def slow(self, job: JobEvidence, profile: Profile) -> list[JobEvent]:
        """Announce a slowdown that the profile shows, unless the same has been announced."""
        known, slow = slow_of(job), judge(job, profile)
        if not slow:
            return []
        if not known or known.until or (known.ranks, known.reason) != (slow.ranks, slow.reason):
            rank, pid = (profile.ranks[0], profile.pid) if slow.ranks else (None, None)
            now = timestamp(time.time_ns())
            event = EventRow("slow", now, job.id, job.user, slow.summary, rank, pid, slow=slow)
            details = {
                "REASON": slow.reason,
                "LOST_SHARE": slow.lost_share,
                "ADVICE": " ".join(slow.advice),
                "SINCE": slow.since,
            }
            self._announce(job, event, SLOW_ID, _WARNING, details)
        return [FoundSlow(job, profile)]

    def recovery(self, job: JobEvidence) -> None:
        now = timestamp(time.time_ns())
        event = EventRow("slow_cleared", now, job.id, job.user, msg("The job is no longer slow."))
        self._announce(job, event, SLOW_ID, _NOTICE, {})

    def _announce(
        self,
        job: JobEvidence,
        event: EventRow,
        kind: str,
        priority: int,
        details: Mapping[str, object],
    ) -> None:
        # Its failures are made on purpose, but a fault of the node that it meets is real.
        if _is_a_selftest(job) and not event.avoid_node:
            return
        event.host, event.launcher_pid = job.node.host, _launcher_pid(job)
        event.rank_pids = [rank.key.pid for rank in job.current_ranks if rank.alive]
        event = self._writer.add_event(job, event)
        for subscriber in self._subscribers:
            try:
                subscriber(job.owner, event)
            except Exception:
                log.exception("a subscriber failed on a %s event", event.kind)
        if not self._to_journal:
            return
        fields = {
            "EVENT": event.kind, "JOB": job.id, "UID": None if job.pod else job.uid,
            "USER": event.user, "POD": job.pod and job.pod.title, "SLURM_JOB": job.slurm_job,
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


def _stalled_by(report: Report) -> list[int] | None:
    """Return the pids of the ranks that the report's stall is blamed on."""
    if not (stall := report.job.stall):
        return None
    ranks = (finding for finding in report.findings if finding.role == "rank")
    return [rank.pid for rank in ranks if rank.pid and rank.rank in stall.ranks]


def _is_a_selftest(job: JobEvidence) -> bool:
    return any(program_name(rank.command) == PROGRAM for rank in job.current_ranks)


def _launcher_pid(job: JobEvidence) -> int | None:
    """Return a pid that is safe to signal: neither free for reuse nor the user's own shell."""
    launcher = job.launcher_member
    if launcher and launcher.alive and (job.launcher_owns_job or not launcher.process.is_shell):
        return launcher.key.pid
    return None


class Verdicts:
    """Decides when a failed job's verdict is announced."""

    def __init__(
        self,
        announcer: Announcer,
        apply: Apply,
        report_on: Callable[[JobEvidence], Report],
        awaits_evidence: Callable[[JobEvidence], bool] = lambda job: False,
    ) -> None:
        self._awaits_evidence = awaits_evidence
        self._apply = apply
        self._report_on = report_on
        self._announcer = announcer
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._next_turn = 0.0

    def on_change(self, job: JobEvidence) -> None:
        if job.id in self._timers and not job.ended:
            return
        if not any(member.exit and member.exit.status != 0 for member in job.members.values()):
            return
        if waiting := self._timers.get(job.id):
            waiting.cancel()
        loop = asyncio.get_running_loop()
        due = loop.time() + (LOOKUP_DEADLINE if job.ended else VERDICT_DELAY)
        if job.ended:
            due = min(max(due, self._next_turn), due + _LONGEST_SPREAD)
            self._next_turn = due + _BETWEEN_VERDICTS
        self._timers[job.id] = loop.call_at(due, self._announce_unless_early, job)

    def announce_now(self, jobs: Iterable[JobEvidence]) -> None:
        for job in jobs:
            if job.id in self._timers:
                self._announce(job)

    def _announce_unless_early(self, job: JobEvidence) -> None:
        if job.ended and self._awaits_evidence(job):
            self.on_change(job)
        else:
            self._announce(job)

    def _announce(self, job: JobEvidence) -> None:
        self._timers.pop(job.id).cancel()
        if not job.discarded and not job.tentative:
            self._apply(self._announcer.verdict(job, self._report_on(job)))
