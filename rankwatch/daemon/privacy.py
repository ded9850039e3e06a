"""What a caller may see of a report on their own job."""

from rankwatch.model.lookup import Caller
from rankwatch.model.report import Finding, Report, Sender


def as_seen_by(caller: Caller, report: Report) -> Report:
    """Of another user's process only its pid, user and name."""

    def redact(finding: Finding) -> Finding:
        sender = finding.sender
        if not sender or caller.may_see(sender.uid):
            return finding
        return finding.replace(sender=Sender(sender.pid, sender.uid, sender.user, sender.comm))

    return report.replace(
        root_cause=report.root_cause and redact(report.root_cause),
        findings=[redact(finding) for finding in report.findings],
    )
