"""Whether a retry can help, and whether the node should be avoided. From the report alone.

A retry is the same command with the same resources, perhaps on another node. Programs act on
these answers unattended, so each is None unless the evidence decides it.
"""

import re
from typing import NamedTuple, TypeVar

from rankwatch.diagnosis.known_errors import FROM_THE_GPU, LOST_CONNECTION, TIMEOUT
from rankwatch.model.report import Finding, Report, Stall
from rankwatch.model.text import printable, size

R = TypeVar("R", bound=Report)


class Answer(NamedTuple):
    value: bool | None
    reason: str


class RetryAdvice(NamedTuple):
    retry: Answer
    avoid: Answer


_NOT_THE_NODE = Answer(False, "The cause does not lie in the node.")
_NODE_UNKNOWN = Answer(None, "Nothing shows whether the node had a part in it.")
_SHARED_NODE = Answer(None, "The node is sound, but the other process may still be there.")
_BROKEN = Answer(True, "The node was at fault, not the job.")
_UNDECIDED = RetryAdvice(Answer(None, "What began the failure is not known."), _NODE_UNKNOWN)
_ELSEWHERE = RetryAdvice(
    Answer(None, "The cause lies with another rank, and was not seen here."),
    Answer(None, "The node to avoid, if there is one, was not identified."),
)
_FROM_OUTSIDE = Answer(None, "It was stopped from outside, perhaps on purpose.")
_ON_PURPOSE = Answer(False, "Someone ended it on purpose.")
_CRASH = Answer(None, "A crash in native code may or may not come again.")
_BY_CAUSE = {
    "abort": RetryAdvice(_CRASH, _NODE_UNKNOWN),
    "arithmetic_fault": RetryAdvice(_CRASH, _NOT_THE_NODE),
    "bus_error": RetryAdvice(Answer(None, "It depends on what befell the file."), _NODE_UNKNOWN),
    "collective_timeout": _ELSEWHERE,
    "container_stop": RetryAdvice(_FROM_OUTSIDE, _NODE_UNKNOWN),
    "cpu_limit": RetryAdvice(Answer(False, "It would meet the same limit."), _NOT_THE_NODE),
    "disk_full": RetryAdvice(
        Answer(False, "Not until space has been freed."),
        Answer(None, "The full disk may be the node's own or a shared one."),
    ),
    "exit_status": RetryAdvice(Answer(None, "Only its exit status is known."), _NODE_UNKNOWN),
    "hang_blocked": RetryAdvice(
        Answer(True, "What it was waiting for may be there next time."), _NODE_UNKNOWN
    ),
    "hang_mismatch": RetryAdvice(
        Answer(False, "The program makes its ranks call different collectives."), _NOT_THE_NODE
    ),
    "hang_straggler": RetryAdvice(
        Answer(None, "A rank was slow or in a loop, and may be so again."), _NODE_UNKNOWN
    ),
    "hardware_memory": RetryAdvice(_BROKEN, Answer(True, "Its RAM had an uncorrectable error.")),
    "illegal_instruction": RetryAdvice(
        Answer(False, "Not on the same kind of CPU."),
        Answer(None, "A node with a newer CPU may have the instruction."),
    ),
    "interrupted": RetryAdvice(_ON_PURPOSE, _NOT_THE_NODE),
    "node_restart": RetryAdvice(
        Answer(True, "The node went down under it."),
        Answer(None, "Whether the restart was planned is not known."),
    ),
    "parent_death": RetryAdvice(Answer(None, "It depends on why its parent ended."), _NOT_THE_NODE),
    "peer_lost": _ELSEWHERE,
    "resource_limit": RetryAdvice(
        Answer(None, "The limit stays, and others may have used a part of it."), _NODE_UNKNOWN
    ),
    "segfault": RetryAdvice(_CRASH, _NOT_THE_NODE),
    "service_stop": RetryAdvice(_FROM_OUTSIDE, _NODE_UNKNOWN),
    "shm_full": RetryAdvice(
        Answer(False, "Not until /dev/shm is larger or has been emptied."), _NOT_THE_NODE
    ),
    "terminal_hangup": RetryAdvice(Answer(True, "Only its terminal went away."), _NOT_THE_NODE),
}
# By the end of the summary, which is all that a report has of Slurm's reason.
_BY_SLURMS_REASON = {
    "was preempted.": RetryAdvice(Answer(True, "Slurm preempted it."), _NOT_THE_NODE),
    "was requeued.": RetryAdvice(Answer(True, "Slurm starts it again by itself."), _NODE_UNKNOWN),
    "lost one of its nodes.": RetryAdvice(
        Answer(True, "A node failed under it."), _ELSEWHERE.avoid
    ),
    "a node failed.": RetryAdvice(Answer(True, "A node failed under it."), _ELSEWHERE.avoid),
    "time limit.": RetryAdvice(
        Answer(None, "Only if it resumes from a checkpoint."), _NOT_THE_NODE
    ),
    "was cancelled.": RetryAdvice(_ON_PURPOSE, _NOT_THE_NODE),
}
_OUT_OF_RAM = ("oom_cgroup", "oom_daemon", "oom_host", "oom_numa")
# Where one of these comes back, the job brings it with it.
_TELLING_REPEATS = (
    *_OUT_OF_RAM, "abort", "arithmetic_fault", "cuda_oom", "exit_status", "python_exception",
    "resource_limit", "segfault",
)  # fmt: skip
_MISTAKES = (
    "AttributeError", "IndentationError", "ModuleNotFoundError", "NameError",
    "NotImplementedError", "SyntaxError", "TabError", "TypeError", "UnboundLocalError",
)  # fmt: skip
_MISTAKE_IN_TEXT = (
    r"device-side assert|Expected to have finished reduction|mark a variable ready only once"
    r"|Duplicate GPU detected|shapes cannot be multiplied|size mismatch for"
)
_PASSING = rf"EADDRINUSE|[Aa]ddress already in use|^\S*(Connection\w*|Timeout)Error|{TIMEOUT}"
_OF_THE_SURROUNDINGS = rf"{FROM_THE_GPU}|{LOST_CONNECTION}|Errno|^(OS|Import|Memory)Error"
_BAD_GPU = r"CUDA error: uncorrectable (ECC|NVLink) error"
# Of a limit, or of a GPU's memory.
_TELLING_SHARE = 0.25


def with_retry_advice(report: R) -> R:
    """For its root cause or else its stall. To be called again whenever those are changed."""
    if outlook := _outlook(report):
        retry, avoid = outlook
        return report.replace(
            retry_can_help=retry.value,
            retry_reason=retry.reason,
            avoid_node=avoid.value,
            avoid_node_reason=avoid.reason,
        )
    return report.replace(
        retry_can_help=None, retry_reason=None, avoid_node=None, avoid_node_reason=None
    )


def _outlook(report: Report) -> RetryAdvice | None:
    root, stall = report.root_cause, report.job.stall
    if not root:
        return _of_what_stalls_have_too(report, stall) if stall else None
    retry, avoid = _of_root(report, root)
    if root.recurrence and root.cause in _TELLING_REPEATS and retry.value is None:
        retry = Answer(False, root.recurrence.summary)
    gpus = (gpu for each in report.findings if each.host == root.host for gpu in each.gpus)
    if not avoid.value and any(gpu.lost or gpu.remapping_failed for gpu in gpus):
        avoid = Answer(True, "One of its GPUs is lost, or has memory that cannot be remapped.")
    return RetryAdvice(retry, avoid)


def _of_root(report: Report, root: Finding) -> RetryAdvice:
    if root.confidence == "unknown":
        return _UNDECIDED
    if root.cause in _OUT_OF_RAM:
        return _of_oom_kill(root)
    if root.cause == "cuda_oom":
        return _of_cuda_oom(report, root)
    if root.cause == "python_exception":
        return _of_exception(root)
    if root.cause == "killed_by_process":
        return _of_kill(report, root)
    if root.cause == "scheduler":
        known = (each for end, each in _BY_SLURMS_REASON.items() if root.summary.endswith(end))
        return next(
            known, RetryAdvice(Answer(None, "It depends on Slurm's reason."), _NODE_UNKNOWN)
        )
    if root.cause == "abort" and re.search(_BAD_GPU, "\n".join(root.output or [])):
        return _of_gpu_fault(report, "")
    return _of_what_stalls_have_too(report, root)


def _of_what_stalls_have_too(report: Report, verdict: Finding | Stall) -> RetryAdvice:
    if verdict.cause == "gpu_fault":
        return _of_gpu_fault(report, verdict.summary)
    if verdict.cause == "hang_transport":
        return _of_transport(report)
    if verdict.confidence == "unknown":
        return _UNDECIDED
    return _BY_CAUSE.get(verdict.cause or "", _UNDECIDED)


def _of_oom_kill(root: Finding) -> RetryAdvice:
    memory = root.memory
    strangers = sum(each.size for each in memory.holders if each.kind == "process")
    own = sum(each.size for each in memory.holders if each.kind in ("rank", "workers", "launcher"))
    if memory.limit and strangers >= _TELLING_SHARE * memory.limit:
        # With more room, a job that keeps growing only dies later.
        helps = None if memory.pattern == "leak" and own > strangers else True
        reason = f"Processes outside the job held {size(strangers)} of the {size(memory.limit)}."
        return RetryAdvice(Answer(helps, reason), _SHARED_NODE)
    if not memory.limit or own < (1 - _TELLING_SHARE) * memory.limit:
        avoid = _NOT_THE_NODE if root.cause == "oom_cgroup" else _NODE_UNKNOWN
        return RetryAdvice(Answer(None, "It depends on what filled the memory."), avoid)
    return _of_own_appetite(root)


def _of_cuda_oom(report: Report, root: Finding) -> RetryAdvice:
    if not root.gpus or not root.gpus[0].total:
        return RetryAdvice(Answer(None, "Who else used the GPU is not known."), _NODE_UNKNOWN)
    gpu, own = root.gpus[0], {each.pid for each in report.findings}
    rivals = [each for each in gpu.others if each.rank is None and each.pid not in own]
    held = sum(each.used or 0 for each in rivals)
    if held < _TELLING_SHARE * (gpu.total or 0):
        return _of_own_appetite(root)
    # The workers of a job of one have no rank to tell them by.
    if not report.job.launcher and root.workers:
        return RetryAdvice(Answer(None, f"Other processes held {size(held)} of it."), _NODE_UNKNOWN)
    return RetryAdvice(Answer(True, f"Other processes held {size(held)} of its GPU."), _SHARED_NODE)


def _of_own_appetite(root: Finding) -> RetryAdvice:
    if root.phase and root.phase.name == "loading" and not root.stack_age:
        return RetryAdvice(Answer(False, "What it loads does not fit."), _NOT_THE_NODE)
    reason = "The job itself filled the memory, and may well do so again."
    return RetryAdvice(Answer(None, reason), _NOT_THE_NODE)


def _of_exception(root: Finding) -> RetryAdvice:
    kind = root.exception.type if root.exception else ""
    text = f"{kind}: {root.exception.message}" if root.exception else ""
    if re.search(_BAD_GPU, text):
        return RetryAdvice(_BROKEN, Answer(True, "CUDA reported an uncorrectable error."))
    if kind in _MISTAKES or re.search(_MISTAKE_IN_TEXT, text):
        return RetryAdvice(Answer(False, "The program or its setup has a mistake."), _NOT_THE_NODE)
    if re.search(_PASSING, text):
        return RetryAdvice(
            Answer(True, "A port or a connection may work next time."), _NODE_UNKNOWN
        )
    avoid = _NODE_UNKNOWN if re.search(_OF_THE_SURROUNDINGS, text) else _NOT_THE_NODE
    return RetryAdvice(Answer(None, "The exception may depend on the data or on chance."), avoid)


def _of_kill(report: Report, root: Finding) -> RetryAdvice:
    sender = root.sender
    if not sender:
        return RetryAdvice(_FROM_OUTSIDE, _NODE_UNKNOWN)
    if sender.comm == "timeout":
        return RetryAdvice(Answer(None, "Only if it resumes from a checkpoint."), _NOT_THE_NODE)
    own = {each.pid for each in report.findings if each.host == root.host}
    if sender.pid in own or root.summary.endswith("a part of the job itself."):
        return RetryAdvice(
            Answer(None, "It depends on why the job itself sent that."), _NODE_UNKNOWN
        )
    if root.recurrence:
        return RetryAdvice(Answer(None, root.recurrence.summary), _NODE_UNKNOWN)
    reason = "The job did nothing wrong, though the sender may have meant to end it."
    return RetryAdvice(Answer(True, reason), _NOT_THE_NODE)


def _of_gpu_fault(report: Report, summary: str) -> RetryAdvice:
    """The summary names the error that counts. With none, CUDA itself blamed the hardware."""
    errors = (error for each in report.findings for gpu in each.gpus for error in gpu.errors)
    error = next((each for each in errors if each.action and each.meaning in summary), None)
    if not error:
        return RetryAdvice(_BROKEN, Answer(True, "CUDA reported an uncorrectable error."))
    what = f"{error.meaning} (Xid {error.xid})" if error.xid else error.meaning
    if error.blame in ("hardware", "driver"):
        return RetryAdvice(_BROKEN, Answer(True, f"One of its GPUs failed: {what}."))
    if error.blame == "program":
        return RetryAdvice(
            Answer(False, f"The program is most likely at fault: {what}."), _NOT_THE_NODE
        )
    return RetryAdvice(
        Answer(True, f"It may have been the GPU: {what}."),
        Answer(None, "Either the program or the GPU can be to blame."),
    )


def _of_transport(report: Report) -> RetryAdvice:
    retry = Answer(True, "The ranks agreed on the collective, and it did not get through.")
    for link in report.job.stall.links if report.job.stall else []:
        if not link.up:
            return RetryAdvice(retry, Answer(True, f"Its link {printable(link.name)} is down."))
    return RetryAdvice(retry, Answer(None, "The fault may be at either end, or in between."))
