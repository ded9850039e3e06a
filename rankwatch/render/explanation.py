"""What there is to say of a report, for a screen or a page to lay out."""

from rankwatch.model.causes import cause_info, is_failure
from rankwatch.model.messages import join, msg
from rankwatch.model.report import Finding, Job, OtherMatch, Report, Sender, Slow, Stall, Step
from rankwatch.model.text import duration, gist, name_pid, seconds_between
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
from rankwatch.render.language import translate
from rankwatch.render.later_events import later_events, spans_nodes
from rankwatch.render.layout import LABEL_WIDTH as LABEL_WIDTH
from rankwatch.render.layout import ROW_WIDTH, Words, clip, series
from rankwatch.render.memory import file_rows, memory_rows
from rankwatch.render.stalls import group_rows, link_rows

# A label has room for ten columns.
LABELS = Words(
    msg("Sender"),
    msg("Error"),
    msg("Crash at"),
    msg("Memory"),
    msg("Stack"),
    msg("Stacks"),
    msg("Worker"),
    msg("Meanwhile"),
    msg("Network"),
    msg("Files"),
    msg("Output"),
    msg("Core dump"),
    msg("Earlier"),
    msg("History"),
    msg("Warning"),
    msg("Slowdown"),
    msg("Later"),
    msg("Leftovers"),
    msg("Nodes"),
    msg("Clocks"),
    msg("Also"),
    msg("Evidence"),
    msg("Ruled out"),
    msg("Unknown"),
)
_EARLIER = 150
_ANCESTORS = 3
_BRIEF_FRAMES = 2  # the innermost and the user's own
# Families of causes whose error says what happened, so that nobody suspects a kill.
_NOT_LIKE_A_KILL = ("exception", "hang", "network")
# And those that a slow rank does not lead to.
_NOT_FROM_SLOWNESS = ("exception", "crash")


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
        self.sections = sections  # rows by their id in LABELS
        self.brief: dict[str, list[str]] = {}  # fewer frames, for the sections that are stacks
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
            link = msg("This was caused by:") if subject.caused_by else msg("Its job failed:")
            told.preface = [subject.summary, link]
    elif report.job.slow:
        told = _slow(report, report.job.slow)
    else:
        told = Explanation(subject.summary, {}) if subject else _no_failure(report)
    if not subject:
        told.preface = _past_failures(report)
    told.postscript = [_other_match(other) for other in report.other_matches]
    return told


def is_uneventful(report: Report) -> bool:
    """Whether the answer is about the job as a whole, with no failure, stall or slowdown."""
    job = report.job
    return not (report.subject or report.root_cause or job.stall or job.waiting or job.slow)


def _past_failures(report: Report) -> list[str]:
    """The first failure and the latest, and how the job fared when it was started again."""
    past = report.job.past_failures
    if not past:
        return []
    lines: list[str] = [msg("First failure: {summary}", summary=past[0].summary)]
    if len(past) > 1:
        more, last = len(past) - 1 + sum(failure.left_out for failure in past), past[-1].summary
        if more == 1:
            lines.append(msg("Second failure: {summary}", summary=last))
        else:
            lines.append(
                msg("Last of {number} more failures: {summary}", number=f"{more:,}", summary=last)
            )
    if not past[-1].retried:
        return [*lines, msg("The script continued:")]
    if report.root_cause:
        return [*lines, msg("The job was restarted, and did not recover:")]
    if report.job.state == "completed":
        return [*lines, msg("The job was restarted, and recovered.")]
    return [*lines, msg("The job was restarted.")]


def _earlier_rows(report: Report, finding: Finding) -> list[str]:
    error, root = report.job.other_error, report.root_cause
    if not error or not root or root.id != finding.id or not finding.time:
        return []
    lead = duration(abs(seconds_between(error.time, finding.time)))
    text = gist(translate(error.summary), _EARLIER).removesuffix(".").removesuffix("\u3002")
    if error.survived:
        return [msg("{error} ({duration} before; the job continued)", error=text, duration=lead)]
    return [msg("{error} ({duration} before)", error=text, duration=lead)]


def _other_match(other: OtherMatch) -> str:
    return msg(
        "That pid also matches job {id}, started {time} (--job shows it).",
        id=other.job,
        time=times.brief(other.started),
    )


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
    info, slow = cause_info(finding.cause), report.job.slow
    was_killed = finding.exit and finding.exit.signal == "SIGKILL"

    def stacks(most: int | None) -> dict[str, list[str]]:
        return {
            "Stack": stack_rows(finding, most),
            "Worker": worker_rows(finding, most),
            "Meanwhile": group_rows(report, stall, most, without=finding) if stall else [],
        }

    sections = {
        "Sender": _sender_rows(finding.sender) if finding.cause == "killed_by_process" else [],
        "Error": error_rows(finding),
        "Crash at": fault_rows(finding),
        "Memory": memory_rows(finding) if info.shows_memory else [],
        **stacks(None),
        "Network": link_rows(stall) if stall else [],
        "GPU": gpu_rows(report, finding),
        "Files": file_rows(finding) if not report.job.unfinished_checkpoint else [],
        "Output": output_rows(finding),
        "Core dump": core_rows(finding, watched=report.tier in WITH_PROBES),
        "Earlier": _earlier_rows(report, finding),
        "History": [finding.recurrence.summary] if finding.recurrence else [],
        "Warning": _warnings(report, finding),
        "Slowdown": [slow.summary] if slow and info.family not in _NOT_FROM_SLOWNESS else [],
        "Later": later_events(report, finding),
        "Leftovers": leftover_rows(report.job),
        **_node_sections(report),
        "Evidence": finding.basis if _basis_adds_something(finding) else [],
        "Ruled out": finding.ruled_out if was_killed or info.family not in _NOT_LIKE_A_KILL else [],
        "Unknown": finding.missing,
    }
    when = join([_when(report, finding), *_standing(report, finding)])
    told = Explanation(finding.summary, sections, when, finding.advice, finding, stall)
    told.brief = stacks(_BRIEF_FRAMES)
    return told


def _stall(report: Report, stall: Stall) -> Explanation:
    ranks = [each for each in report.findings if each.role == "rank" and not each.exit]
    lead = next((each for each in ranks if each.rank in stall.ranks), ranks[0] if ranks else None)
    if stall.cause:
        standing = msg("The job is stalled, but still running.")
    elif stall.missing:
        standing = msg("Not known to be a hang; the job is still running.")
    else:
        standing = msg("Not a hang; the job is still running.")
    since = _moment(report.job, stall.since, lead.step if lead else None)
    span = msg(
        "For {duration} now, since {moment}.", duration=duration(stall.seconds), moment=since
    )

    def stacks(most: int | None) -> dict[str, list[str]]:
        return {
            "Stacks": group_rows(report, stall, most),
            "Worker": worker_rows(lead, most) if lead else [],
        }

    sections = {
        **stacks(None),
        "Network": link_rows(stall),
        "GPU": gpu_rows(report, lead) if lead else [],
        **_node_sections(report),
        "Evidence": stall.basis,
        "Unknown": stall.missing,
    }
    told = Explanation(stall.summary, sections, join([span, standing]), stall.advice, lead, stall)
    told.brief = stacks(_BRIEF_FRAMES)
    return told


def _slow(report: Report, slow: Slow) -> Explanation:
    job = report.job
    since = _moment(job, slow.since, None)
    span = msg("Since {moment}.", moment=since)
    if slow.until:
        span = msg("From {moment}, until {end}.", moment=since, end=times.precise(slow.until))
    standing = {
        "running": msg("Inferred; the job is still running."),
        "completed": msg("Inferred; the job completed."),
    }.get(job.state, msg("Inferred; the job has ended."))
    lead = next(
        (each for each in report.findings if each.role == "rank" and each.rank in slow.ranks), None
    )
    ranks = {each.rank for each in report.findings if each.role == "rank"}
    has_other_nodes = len(ranks) < (job.world_size or 0) and not spans_nodes(report)
    other_nodes: str = msg(
        "Whether another node is slower: rankwatch why --job {id} --hosts NODES", id=job.id
    )
    sections = {
        "GPU": gpu_rows(report, lead) if lead and lead.gpus else [],
        **_node_sections(report),
        "Evidence": slow.basis,
        "Unknown": slow.missing + [other_nodes] * has_other_nodes,
    }
    return Explanation(slow.summary, sections, join([span, standing]), slow.advice)


def _warnings(report: Report, finding: Finding) -> list[str]:
    if not report.job.warnings or not (finding.cause == "running" or finding.memory.holders):
        return []
    latest = report.job.warnings[-1]
    if not finding.time:
        return [
            msg("at {time}: {summary}", time=times.precise(latest.time), summary=latest.summary)
        ]
    lead = duration(seconds_between(latest.time, finding.time))
    return [
        msg("rankwatch warned about memory {duration} before; see rankwatch events", duration=lead)
    ]


def _basis_adds_something(finding: Finding) -> bool:
    if finding.confidence != "observed" or len(finding.basis) > 1:
        return True
    return not finding.signal and not finding.exception


def _moment(job: Job, time: str, step: Step | None) -> str:
    """By the clock, and by how far the job had come."""
    clock = times.precise(time)
    elapsed = duration(seconds_between(job.started or time, time))
    text = msg(
        "{time}, {duration} after {program} started",
        time=clock,
        duration=elapsed,
        program=job.program,
    )
    return _with_step(text, step)


def _with_step(time: str, step: Step | None) -> str:
    return series([time, times.step(step.number, step.total)]) if step else time


def _when(report: Report, finding: Finding) -> str:
    job = report.job
    if not job.started:
        at = [msg("At {moment}.", moment=times.precise(finding.time))] if finding.time else []
        return join([*at, msg("This answer is based on the log.")])
    if not finding.time:
        start = _with_step(times.precise(job.started), finding.step)
        return msg("The job ({program}) started at {moment}.", program=job.program, moment=start)
    moment = _moment(job, finding.time, finding.step)
    if finding.cause == "gpu_fault":
        return msg("At {moment}.", moment=moment)
    if (cause_info(finding.cause).family == "hang" and not _is_by_its_words(finding)) or (
        job.stall and job.stall.since == finding.time
    ):
        return msg("Stalled from {moment}.", moment=moment)
    is_in_doubt = finding.cause == "unknown" and finding.basis and not finding.sender
    if finding.signal and not finding.exception and not is_in_doubt:
        return msg("{signal} at {moment}.", signal=finding.signal, moment=moment)
    return msg("At {moment}.", moment=moment)


def _standing(report: Report, finding: Finding) -> list[str]:
    """What the finding meant for the job."""
    root = report.root_cause
    if root and root.id == finding.id:
        if finding.reason == "order.unknown":
            return [msg("The root cause is not known.")]
        is_inferred = finding.confidence == "inferred"
        return [msg("Root cause, inferred.") if is_inferred else msg("Root cause.")]
    if root:
        return [msg("The root cause is {process}.", process=_with_whereabouts(report, root))]
    if not is_failure(finding.cause) or finding.cause == "unknown":
        return []
    has_completed = report.job.state == "completed"
    return [msg("The job still completed.") if has_completed else msg("The job continued.")]


def _is_by_its_words(finding: Finding) -> bool:
    """Whether an error told of it, before there was any stall."""
    return finding.reason == "group.size_mismatch"


def _with_whereabouts(report: Report, finding: Finding) -> str:
    text = name_pid(finding.pid) if finding.pid else finding.name
    if spans_nodes(report) and finding.host:
        text = msg("{process} on {nodes}", process=text, nodes=finding.host)
    return msg("{name} ({details})", name=finding.name, details=text) if finding.pid else text


def _sender_rows(sender: Sender | None) -> list[str]:
    if not sender or not (sender.cmdline or sender.exe or sender.ancestors):
        return []
    place = sender.exe or sender.unit
    if sender.exe and sender.unit:
        place = msg("{program} in {unit}", program=sender.exe, unit=sender.unit)
    rows = [each for each in (sender.cmdline, place) if each]
    for index, each in enumerate(sender.ancestors[:_ANCESTORS]):
        parent = msg("{name} (pid {pid})", name=each.comm, pid=each.pid or "?")
        if index:
            rows.append(msg("which was started by {process}", process=parent))
        else:
            rows.append(msg("started by {process}", process=parent))
    return [clip(each, ROW_WIDTH) for each in rows]


def _no_failure(report: Report) -> Explanation:
    job = report.job
    name = msg(
        "Job {id} ({program}, started {time})",
        id=job.id,
        program=job.program,
        time=times.brief(job.started),
    )
    parts: list[str]
    if job.state in ("running", "completed"):
        is_running = job.state == "running"
        parts = [
            msg("{job} is running.", job=name) if is_running else msg("{job} completed.", job=name)
        ]
        parts += [] if job.past_failures else [msg("No failure is on record.")]
        parts += [each.summary for each in job.warnings[-1:] if is_running]
        sections = {"Leftovers": gpu_leftover_rows(job), **_node_sections(report)}
        return Explanation(join(parts), sections)
    if silent := [node.name for node in getattr(report, "nodes", ()) if node.state == "silent"]:
        from rankwatch.model.folding import some_nodes

        names = some_nodes(silent)
        return Explanation(
            msg(
                "{job} was running on {nodes}, which stopped reporting. How the job ended is not "
                "known.",
                job=name,
                nodes=names,
            ),
            _node_sections(report),
            advice=[
                msg(
                    "Ask an administrator to check the power, console and network of {nodes}.",
                    nodes=names,
                )
            ],
        )
    parts = [msg("{job} has ended, but how is not known.", job=name)]
    if missing := next((each.missing[0] for each in report.findings if each.missing), None):
        parts.append(msg("Missing: {evidence}", evidence=missing))
    return Explanation(join(parts), _node_sections(report))
