"""Lists the jobs that a store has taken since a cursor, as parts for the fleet."""

import contextlib

from rankwatch.diagnosis.activity import phase_of
from rankwatch.diagnosis.nodes import condense
from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.fleet import Change, ChangePage, NodeFault
from rankwatch.model.lookup import Caller
from rankwatch.model.record import Malformed
from rankwatch.model.redaction import without_secrets_of_members
from rankwatch.model.report import Report
from rankwatch.query.reports import Queries, as_seen_by
from rankwatch.store import Store, StoredJob

# An answer can have to wait for one page.
PAGE = 8


def changes_after(
    store: Store, caller: Caller, after: str | None, with_abandoned: bool = False
) -> ChangePage:
    """`with_abandoned` adds the jobs that ended after their watcher, which nobody saves again."""
    found, queries = store.changes(after, caller.only, PAGE), Queries(caller, [], store)
    unfinished = store.unfinished_ids(caller.only) if len(found.jobs) < PAGE else None
    changes = []
    for job in dict.fromkeys([*found.jobs, *(unfinished or [] if with_abandoned else [])]):
        with contextlib.suppress(Malformed):
            stored = queries.stored(job)
            if stored and (job in found.jobs or stored.report.final):
                changes.append(_change(store, stored))
    return ChangePage(changes, f"{found.store}:{found.number}", unfinished)


def node_fault(report: Report) -> NodeFault | None:
    verdict = report.root_cause or report.job.stall
    if not verdict or not report.avoid_node:
        return None
    gpus = [
        gpu for finding in (report.root_cause, *report.findings) if finding for gpu in finding.gpus
    ]
    broken = (
        gpu.uuid or gpu.pci
        for gpu in gpus
        if gpu.lost or gpu.remapping_failed or gpu.recovery
        or any(error.blame != "none" and not error.sxid for error in gpu.errors)
    )  # fmt: skip
    reason = verdict.reason or verdict.cause or "unknown"
    return NodeFault(reason, report.avoid_node_reason or "", next(broken, None))


def _change(store: Store, stored: StoredJob) -> Change:
    # Its owner is who will read it, whoever ships it. Root sees all only on the node itself.
    report = as_seen_by(Caller(stored.uid, 0, None), stored.report)
    host = next((finding.host for finding in report.findings if finding.host), "")
    busy = []
    if not (report.final or report.root_cause or report.job.stall or report.job.waiting):
        with contextlib.suppress(Unreachable):
            busy = _add_quiet_ranks(report, JobEvidence.from_dict(store.evidence(report.job.id)))
    return Change(condense(report, host, busy), node_fault(report))


def _add_quiet_ranks(report: Report, job: JobEvidence) -> list[tuple[int, bool]]:
    """Add the stacks of a silent job's ranks, and return which of them work.

    Nothing is wrong with them as far as this node knows, but other nodes may be waiting for them.
    """
    silence = without_secrets_of_members(job).silences.get(job.attempt)
    views = {key.pid: view for key, view in silence.views.items()} if silence else {}
    for finding in report.findings:
        if (view := views.get(finding.pid or 0)) and view.main_stack and not finding.exit:
            finding.stack, finding.phase = view.main_stack, phase_of(view.main_stack)
    return [(pid, view.working) for pid, view in views.items() if view.working is not None]
