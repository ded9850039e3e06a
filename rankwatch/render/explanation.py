"""What there is to say of a report, for a screen or a page to lay out."""

from rankwatch.model.causes import cause_info, is_failure
from rankwatch.model.report import Finding, OtherMatch, Report, Sender, Slow, Stall
from rankwatch.model.text import duration, gist, seconds_between, sentence
from rankwatch.model.tiers import WITH_PROBES
from rankwatch.render import times
from rankwatch.render.activity import (
    core_rows,
    error_rows,
    fault_rows,
    gpu_leftover_rows,
    leftover_rows,
    output_rows,
    stack_rows,
    worker_rows,
)
from rankwatch.render.gpus import gpu_rows
from rankwatch.render.later_events import later_events, spans_nodes
from rankwatch.render.layout import WIDTH, clip, columns
from rankwatch.render.memory import file_rows, memory_rows
from rankwatch.render.stalls import group_rows, link_rows

LABEL_WIDTH = 11
_EARLIER = 150


class Explanation:
    def __init__(
        self,
        summary: str,
        sections: dict[str, list[str]],
        when: str = "",
        advice: list[str] | None = None,
        finding: Finding | None = None,
        stall: Stall | None = None,
    ) -> None:
        self.summary, self.when = summary, when
        self.sections = sections  # rows by their label
        self.advice = advice or []
        self.finding, self.stall = finding, stall  # what it is about
        self.preface: list[str] = []  # leads from the subject to `finding`
        self.postscript: list[str] = []


def explain(report: Report) -> Explanation:
    subject = report.finding(report.subject)
    main = _origin(report, subject)
    stall = report.job.stall or report.job.waiting
    if stall and not report.root_cause and (not subject or not is_failure(subject.cause)):
        told = _stall(report, stall)
    elif main:
        told = _explanation(report, main)
        if subject and main is not subject:
            link = "It follows from this:" if subject.caused_by else "Its job failed:"
            told.preface = [subject.summary, link]
    elif report.job.slow:
        told = _slow(report, report.job.slow)
    else:
        told = Explanation(subject.summary, {}) if subject else _no_failure(report)
    if not subject:
        told.preface = _past_failures(report)
    told.postscript = [_other_match(other) for other in report.other_matches]
    return told


def _past_failures(report: Report) -> list[str]:
    """The first failure and the latest, and how the job fared when it was started again."""
    past = report.job.past_failures
    if not past:
        return []
    lines = [f"First: {past[0].summary}"]
    if len(past) > 1:
        more = len(past) - 1 + sum(failure.left_out for failure in past)
        which = "Next" if more == 1 else f"Last of {more:,} more"
        lines.append(f"{which}: {past[-1].summary}")
    if not past[-1].retried:
        return [*lines, "The script went on:"]
    if report.root_cause:
        return [*lines, "It was started again, and did not recover:"]
    recovered = report.job.state == "completed"
    return [
        *lines,
        "It was started again, and recovered." if recovered else "It was started again.",
    ]


def _earlier_rows(report: Report, finding: Finding) -> list[str]:
    error, root = report.job.other_error, report.root_cause
    if not error or not root or root.id != finding.id or not finding.time:
        return []
    lead = duration(abs(seconds_between(error.time, finding.time)))
    note = f"{lead} before; the job went on" if error.survived else f"{lead} before"
    return [f"{gist(error.summary, _EARLIER).removesuffix('.')} ({note})"]


def _other_match(other: OtherMatch) -> str:
    started = times.brief(other.started)
    return f"That pid also matches job {other.job}, started {started} (--job shows it)."


def _node_sections(report: Report) -> dict[str, list[str]]:
    if not spans_nodes(report):
        return {}
    from rankwatch.render.nodes import node_sections

    return node_sections(report)


def _origin(report: Report, subject: Finding | None) -> Finding | None:
    """The finding that gets the full explanation."""
    root = report.finding(report.root_cause.id) if report.root_cause else None
    is_held_up = report.job.stall or report.job.waiting or report.job.slow
    if not subject or ((root or is_held_up) and not is_failure(subject.cause)):
        return root
    seen = {subject.id}
    while (cause := report.finding(subject.caused_by)) and cause.id not in seen:
        subject = cause
        seen.add(cause.id)
    return subject


def _explanation(report: Report, finding: Finding) -> Explanation:
    if finding.cause == "interrupted":
        return Explanation(finding.summary, _node_sections(report), finding=finding)
    stall = report.job.stall if report.root_cause and report.root_cause.id == finding.id else None
    sections = {
        "Sender": _sender_rows(finding.sender) if finding.cause == "killed_by_process" else [],
        "Error": error_rows(finding),
        "Fault": fault_rows(finding),
        "Memory": memory_rows(finding) if cause_info(finding.cause).shows_memory else [],
        "Doing": stack_rows(finding),
        "Worker": worker_rows(finding),
        "Others": group_rows(report, stall, without=finding) if stall else [],
        "Links": link_rows(stall) if stall else [],
        "GPU": gpu_rows(report.job, finding),
        "Files": file_rows(finding) if not report.job.unfinished_checkpoint else [],
        "Output": output_rows(finding),
        "Core": core_rows(finding, watched=report.tier in WITH_PROBES),
        "Earlier": _earlier_rows(report, finding),
        "Again": [finding.recurrence.summary] if finding.recurrence else [],
        "Warned": _warnings(report, finding),
        "Slow": [report.job.slow.summary] if report.job.slow else [],
        "Then": later_events(report, finding),
        "Left": leftover_rows(report.job),
        **_node_sections(report),
        "Basis": finding.basis if _basis_adds_something(finding) else [],
        "Not": finding.ruled_out,
        "Unknown": finding.missing,
    }
    when = _when(report, finding)
    return Explanation(finding.summary, sections, when, finding.advice, finding, stall)


def _stall(report: Report, stall: Stall) -> Explanation:
    job = report.job
    ranks = [each for each in report.findings if each.role == "rank" and not each.exit]
    lead = next((each for each in ranks if each.rank in stall.ranks), ranks[0] if ranks else None)
    elapsed = duration(seconds_between(job.started or stall.since, stall.since))
    standing = "Not a hang" if not stall.cause else "Stalled"
    if not stall.cause and stall.missing:
        standing = "Not known to be a hang"
    when = (
        f"For {duration(stall.seconds)} now, since {times.precise(stall.since)}, {elapsed} into "
        f"{job.program}{_step(lead) if lead else ''}. {standing}; the job is still running."
    )
    sections = {
        "Stacks": group_rows(report, stall),
        "Worker": worker_rows(lead) if lead else [],
        "Links": link_rows(stall),
        "GPU": gpu_rows(job, lead) if lead else [],
        **_node_sections(report),
        "Basis": stall.basis,
        "Unknown": stall.missing,
    }
    return Explanation(stall.summary, sections, when, stall.advice, lead, stall)


def _slow(report: Report, slow: Slow) -> Explanation:
    job = report.job
    elapsed = duration(seconds_between(job.started or slow.since, slow.since))
    span = f"Since {times.precise(slow.since)}"
    if slow.until:
        span = f"From {times.precise(slow.since)} to {times.precise(slow.until)}"
    outcome = {"running": "is still running", "completed": "completed"}.get(job.state, "has ended")
    when = f"{span}, {elapsed} into {job.program}. Inferred; the job {outcome}."
    lead = next(
        (each for each in report.findings if each.role == "rank" and each.rank in slow.ranks), None
    )
    ranks = {each.rank for each in report.findings if each.role == "rank"}
    has_other_nodes = len(ranks) < (job.world_size or 0) and not spans_nodes(report)
    other_nodes = f"Whether another node is slower: rankwatch why --job {job.id} --hosts NODES"
    sections = {
        "GPU": gpu_rows(job, lead) if lead and lead.gpus else [],
        **_node_sections(report),
        "Basis": slow.basis,
        "Unknown": slow.missing + [other_nodes] * has_other_nodes,
    }
    return Explanation(slow.summary, sections, when, slow.advice)


def _warnings(report: Report, finding: Finding) -> list[str]:
    if not report.job.warnings or not (finding.cause == "running" or finding.memory.holders):
        return []
    latest = report.job.warnings[-1]
    if not finding.time:
        return [f"at {times.precise(latest.time)}: {latest.summary}"]
    return [f"{duration(seconds_between(latest.time, finding.time))} ahead; see rankwatch events"]


def _basis_adds_something(finding: Finding) -> bool:
    if finding.confidence != "observed" or len(finding.basis) > 1:
        return True
    return not finding.signal and not finding.exception


def _when(report: Report, finding: Finding) -> str:
    job = report.job
    if not job.started:
        at = f"At {times.precise(finding.time)}. " if finding.time else ""
        when = f"{at}Not on record, so read from the log."
    elif finding.time:
        elapsed = duration(seconds_between(job.started, finding.time))
        what = f"{finding.signal} at" if finding.signal and not finding.exception else "At"
        if finding.signal and finding.cause == "unknown" and finding.basis and not finding.sender:
            what = "At"
        if finding.cause == "gpu_fault":
            what = "At"
        elif (cause_info(finding.cause).family == "hang" and not _is_by_its_words(finding)) or (
            job.stall and job.stall.since == finding.time
        ):
            what = "Stalled from"
        when = (
            f"{what} {times.precise(finding.time)}, {elapsed} into {job.program}{_step(finding)}."
        )
    else:
        when = (
            f"Job {job.id} ({job.program}) started at {times.precise(job.started)}{_step(finding)}."
        )
    root = report.root_cause
    inferred = ", inferred" if finding.confidence == "inferred" else ""
    if root and root.id == finding.id:
        return f"{when} Root cause{inferred}."
    if root:
        return f"{when} The root cause is {root.name}{_whereabouts(report, root)}."
    if not is_failure(finding.cause) or finding.cause == "unknown":
        return when
    return f"{when} The job {'completed all the same' if job.state == 'completed' else 'went on'}."


def _is_by_its_words(finding: Finding) -> bool:
    """Whether an error told of it, before there was any stall."""
    return finding.reason == "group.size_mismatch"


def _whereabouts(report: Report, finding: Finding) -> str:
    node = f" on {finding.host}" if spans_nodes(report) and finding.host else ""
    return f" (pid {finding.pid}{node})" if finding.pid or not spans_nodes(report) else node


def _step(finding: Finding) -> str:
    if not (step := finding.step):
        return ""
    return f", step {step.number:,}" + (f"/{step.total:,}" if step.total else "")


def _sender_rows(sender: Sender | None) -> list[str]:
    if not sender or not (sender.cmdline or sender.exe or sender.ancestors):
        return []
    room = WIDTH - LABEL_WIDTH
    rows = [clip(sender.cmdline, room)] if sender.cmdline else []
    if place := " in ".join(filter(None, [sender.exe, sender.unit])):
        rows.append(clip(place, room))
    shown = [f"{each.comm} ({each.pid or '?'})" for each in sender.ancestors]
    while len(shown) > 1 and columns(f"started by {' < '.join(shown)}") > room:
        shown.pop()
    if shown:
        rows.append(f"started by {' < '.join(shown)}")
    return rows


def _no_failure(report: Report) -> Explanation:
    job = report.job
    state = {"running": "is running", "completed": "completed"}.get(job.state)
    text = f"job {job.id} ({job.program}, started {times.brief(job.started)})"
    if state:
        warning = job.warnings[-1].summary if job.warnings and job.state == "running" else ""
        clean = "" if job.past_failures else " No failure is on record."
        summary = sentence(f"{text} {state}.{clean} {warning}")
        return Explanation(summary, {"Left": gpu_leftover_rows(job), **_node_sections(report)})
    if silent := [node.name for node in getattr(report, "nodes", ()) if node.state == "silent"]:
        from rankwatch.model.folding import some_nodes

        names = some_nodes(silent)
        return Explanation(
            sentence(f"{text} was running on {names}, which went silent. Its end is not known."),
            _node_sections(report),
            advice=[f"Have an administrator look at {names}: power, console and network."],
        )
    missing = next((f" Missing: {each.missing[0]}" for each in report.findings if each.missing), "")
    summary = sentence(f"{text} has ended, but how is not known.{missing}")
    return Explanation(summary, _node_sections(report))
