"""A job as it is answered from and stored at one moment."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.identity import finding_id
from rankwatch.model.lookup import PidEntry
from rankwatch.model.report import Report
from rankwatch.query.reports import Snapshot
from rankwatch.query.safe_diagnosis import report_on


def snapshot(job: JobEvidence, report: Report | None = None) -> Snapshot:
    """Return the job's report, diagnosed now unless it is given, with the index of its pids."""
    report = report or report_on(job)
    return Snapshot(job.owner, report, _pid_entries(job, report))


def _pid_entries(job: JobEvidence, report: Report) -> list[PidEntry]:
    """Index the job's pids. A wrapper or worker without a finding leads to its rank's."""
    reported = {finding.id for finding in report.findings}
    ranks = {rank.seat.first: rank for rank in job.with_role("rank") if rank.seat}
    entries = []
    helpers = [each for each in job.helpers if finding_id(job.id, each.key) in reported]
    for member in (*job.members.values(), *helpers):
        finding = finding_id(job.id, member.key)
        if finding not in reported and member.seat and member.seat.first in ranks:
            finding = finding_id(job.id, ranks[member.seat.first].key)
        entries.append(
            PidEntry(
                job=job.id,
                finding=finding,
                pid=member.key.pid,
                watcher_namespace=job.node.pid_namespace,
                ns_pid=member.process.ns_pid,
                own_namespace=member.process.pid_namespace,
                started=job.node.start_of(member.key),
            )
        )
    return entries
