"""Whether a retry can help, and whether the node should be avoided. From the report alone.

A retry is the same command with the same resources, perhaps on another node. Programs act on
these answers unattended, so each is None unless the evidence decides it. They come from the row
of the reason, or else of the cause, and the evidence in the report refines some of those.
"""

from typing import NamedTuple, TypeVar

from rankwatch.diagnosis.known_errors import BY_REASON, KnownError, classify
from rankwatch.model import legacy
from rankwatch.model.causes import (
    CAUSES,
    NODE_AT_FAULT,
    NODE_UNKNOWN,
    NOT_THE_NODE,
    REASONS,
    SENT_BY_THE_JOB,
    Judgement,
    ReasonInfo,
    cause_info,
)
from rankwatch.model.messages import msg
from rankwatch.model.report import Finding, Report, Stall
from rankwatch.model.text import printable, size
from rankwatch.model.xids import meaning_of_reason

R = TypeVar("R", bound=Report)


class Answer(NamedTuple):
    value: bool | None
    reason: str


class RetryAdvice(NamedTuple):
    retry: Answer
    avoid: Answer


_SHARED_NODE = None, msg("The node is healthy, but the other process may still be running.")
_NEEDS_REBOOT = msg("The driver of one of the node's GPUs asks for a reboot.")
_NEEDS_RESET = msg("The driver of one of the node's GPUs asks for a reset.")
# Of a limit, or of a GPU's memory.
_TELLING_SHARE = 0.25


def with_retry_advice(report: R) -> R:
    """Judge the root cause, or else the stall. To be called again whenever those are changed."""
    verdict = report.root_cause or report.job.stall
    if not verdict:
        return report.replace(
            retry_can_help=None, retry_reason=None, avoid_node=None, avoid_node_reason=None
        )
    retry, avoid = _judge(report, verdict)
    if report.root_cause and not avoid.value and _has_a_broken_gpu(report, report.root_cause):
        avoid = Answer(
            True, msg("One of the node's GPUs is lost, or has memory that cannot be remapped.")
        )
    if not avoid.value and (recovery := _recovery_asked(report)):
        avoid = Answer(True, _NEEDS_REBOOT if recovery == "reboot" else _NEEDS_RESET)
        if verdict.cause == "gpu_fault" and retry.value is False:
            retry = Answer(None, msg("The program seems at fault, but its GPU has failed too."))
    return report.replace(
        retry_can_help=retry.value,
        retry_reason=retry.reason,
        avoid_node=avoid.value,
        avoid_node_reason=avoid.reason,
    )


def _judge(report: Report, verdict: Finding | Stall) -> RetryAdvice:
    info, reason = cause_info(verdict.cause), _reason_info(verdict)
    if not reason or verdict.confidence == "unknown":
        return _advice(CAUSES["unknown"].retry, CAUSES["unknown"].avoid_node)
    advice = _advice(reason.retry or info.retry, reason.avoid_node or info.avoid_node)
    if verdict.cause == "hang_transport":
        return _of_transport(report, advice)
    if isinstance(verdict, Stall):
        return advice
    advice = _by_evidence(report, verdict) or advice
    if verdict.recurrence and info.repeats and advice.retry.value is None:
        return advice._replace(retry=Answer(False, verdict.recurrence.summary))
    return advice


def _reason_info(verdict: Finding | Stall) -> ReasonInfo | KnownError | None:
    """Return the row of its reason, or None for one that only a newer release knows."""
    plain, reason = ReasonInfo(verdict.cause or "unknown"), legacy.reason_of(verdict)
    if not reason:
        return (isinstance(verdict, Finding) and _error_without_reason(verdict)) or plain
    row = REASONS.get(reason) or BY_REASON.get(reason) or _of_gpu_error(reason)
    return row if not row or row.cause == verdict.cause else plain


def _error_without_reason(root: Finding) -> KnownError | None:
    """An old record has no reason, but still has the job's own words."""
    if root.cause == "python_exception" and root.exception:
        known = classify(f"{root.exception.type}: {root.exception.message}")
        return known if known and known.cause in (root.cause, "gpu_fault") else None
    known = classify("\n".join(root.output or [])) if root.cause == "abort" else None
    return known if known and known.cause == "gpu_fault" else None


def _of_gpu_error(reason: str) -> ReasonInfo | None:
    meaning, xid = meaning_of_reason(reason)
    if not meaning or not meaning.action:
        return None
    what = msg("{error} (Xid {xid})", error=meaning.text, xid=xid) if xid else meaning.text
    retry: Judgement = NODE_AT_FAULT
    avoid: Judgement = True, msg("One of the node's GPUs failed: {error}.", error=what)
    if reason.startswith("gpu.sxid_"):
        avoid = True, msg("The node had {error}.", error=what)
    if meaning.blame == "program":
        retry = False, msg("The program is most likely at fault: {error}.", error=what)
        avoid = NOT_THE_NODE
    elif meaning.blame == "unclear":
        retry = True, msg("The GPU may be at fault: {error}.", error=what)
        avoid = None, msg("Either the program or the GPU may be at fault.")
    elif meaning.one_process:
        avoid = False, msg("The GPU remains usable after {error}.", error=what)
    return ReasonInfo("gpu_fault", retry, avoid)


def _has_a_broken_gpu(report: Report, root: Finding) -> bool:
    gpus = (gpu for finding in report.findings if finding.host == root.host for gpu in finding.gpus)
    return any(gpu.lost or gpu.remapping_failed for gpu in gpus)


def _recovery_asked(report: Report) -> str | None:
    root = report.root_cause
    here = (each for each in report.findings if root and each.host == root.host)
    return next((gpu.recovery for each in here for gpu in each.gpus if gpu.recovery), None)


def _of_transport(report: Report, advice: RetryAdvice) -> RetryAdvice:
    for link in report.job.stall.links if report.job.stall else []:
        if not link.up:
            why = msg("The node's network link {link} is down.", link=printable(link.name))
            return advice._replace(avoid=Answer(True, why))
    return advice


def _of_oom_kill(root: Finding) -> RetryAdvice | None:
    memory = root.memory
    if not memory.limit:
        return None
    strangers = sum(holder.size for holder in memory.holders if holder.kind == "process")
    own = sum(
        holder.size for holder in memory.holders if holder.kind in ("rank", "workers", "launcher")
    )
    if strangers >= _TELLING_SHARE * memory.limit:
        # With more room, a job that keeps growing only dies later.
        helps = None if memory.pattern == "leak" and own > strangers else True
        why = msg(
            "Processes outside the job held {size} of the {limit}.",
            size=size(strangers),
            limit=size(memory.limit),
        )
        return _advice((helps, why), _SHARED_NODE)
    return _filled_by_the_job(root) if own >= (1 - _TELLING_SHARE) * memory.limit else None


def _of_cuda_oom(report: Report, root: Finding) -> RetryAdvice | None:
    if not root.gpus or not root.gpus[0].total:
        return None
    gpu, own = root.gpus[0], {finding.pid for finding in report.findings}
    rivals = [other for other in gpu.others if other.rank is None and other.pid not in own]
    held = sum(rival.used or 0 for rival in rivals)
    if held < _TELLING_SHARE * (gpu.total or 0):
        return _filled_by_the_job(root)
    why = msg("Other processes held {size} of the GPU's memory.", size=size(held))
    # The workers of a job of one have no rank to tell them by.
    if not report.job.launcher and root.workers:
        return _advice((None, why), NODE_UNKNOWN)
    return _advice((True, why), _SHARED_NODE)


def _filled_by_the_job(root: Finding) -> RetryAdvice:
    if root.phase and root.phase.name == "loading" and not root.stack_age:
        return _advice((False, msg("What the job loads does not fit in memory.")), NOT_THE_NODE)
    why = msg("The job itself filled the memory, and may do so again.")
    return _advice((None, why), NOT_THE_NODE)


def _of_kill(report: Report, root: Finding) -> RetryAdvice | None:
    if not root.sender or legacy.reason_of(root) != "kill.outside":
        return None
    # A shell counts as outside, since it may be the user's, even if it launched the job.
    if root.sender.pid in {finding.pid for finding in report.findings if finding.host == root.host}:
        return _advice(SENT_BY_THE_JOB, NODE_UNKNOWN)
    return _advice((None, root.recurrence.summary), NODE_UNKNOWN) if root.recurrence else None


def _by_evidence(report: Report, root: Finding) -> RetryAdvice | None:
    if cause_info(root.cause).family == "memory":
        return _of_oom_kill(root)
    if root.cause == "cuda_oom":
        return _of_cuda_oom(report, root)
    return _of_kill(report, root) if root.cause == "killed_by_process" else None


def _advice(retry: Judgement, avoid: Judgement) -> RetryAdvice:
    return RetryAdvice(Answer(*retry), Answer(*avoid))
