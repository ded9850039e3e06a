"""Makes the reports of the first release translatable. Their sentences are plain `str`."""

from contextlib import suppress

from rankwatch.model.messages import Message
from rankwatch.model.report import Report
from rankwatch.model.requests import Why


def translatable(report: Report) -> Report:
    """Returns today's report on its evidence, if it is plain text and the verdict is the same."""
    told = (
        report.root_cause
        or report.job.stall
        or report.job.slow
        or next(iter(report.findings), None)
    )
    # This node has no evidence of the other parts of a merged report.
    if not told or isinstance(told.summary, Message) or type(report) is not Report:
        return report
    with suppress(Exception):  # the stored report is right, only English
        from rankwatch.cli.bundle import ask_bundle
        from rankwatch.query.bundles import diagnose_bundle

        again = diagnose_bundle(ask_bundle(Why(None, report.job.id)))
        if _verdict(again) == _verdict(report):
            # Those of other jobs under the same name are not in this one's evidence.
            is_whole = len(again.job.past_failures) == len(report.job.past_failures)
            past = (again if is_whole else report).job.past_failures
            return again.replace(
                job=again.job.replace(past_failures=past),
                subject=report.subject,
                other_matches=report.other_matches,
                newer_job=report.newer_job,
            )
    return report


def _verdict(report: Report) -> object:
    root, stall = report.root_cause, report.job.stall
    return (root.id, root.cause) if root else stall and (stall.cause, stall.ranks)
