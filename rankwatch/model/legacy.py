"""The only code that looks into rankwatch's own finished sentences.

Records of the first release have no `reason`, so it is read from their summaries here. Those
phrases are the first release's, and must not follow later changes of wording.

The exchange of `why --hosts` is also that release's: a node sends finished sentences, written for
a reader on that node. The last four functions fit them to a reader elsewhere. They change only
what is shown, and a sentence that they do not recognise stays true.
"""

import re
from typing import Any

from rankwatch.model.messages import Message, msg, source_of, with_source
from rankwatch.model.text import name_pid
from rankwatch.model.xids import MEANINGS, reason_of_xid

_DEEPEST_SOURCE = 40
# By cause. The first phrase that the summary has decides.
_PHRASES = {
    "scheduler": {
        "reached its time limit": "slurm.time_limit",
        "was preempted": "slurm.preempted",
        "was requeued": "slurm.requeued",
        "lost one of its nodes": "slurm.node_failure",
        "a node failed": "slurm.node_failure",
        "had a task fail": "slurm.task_failure",
        "one of its tasks failed": "slurm.task_failure",
        "was cancelled": "slurm.cancelled",
        "for lack of memory": "slurm.memory",
    },
    "killed_by_process": {
        "killed itself with": "kill.self",
        "by its own launcher": "kill.launcher",
        "a part of the job itself": "kill.own_job",
    },
    "peer_lost": {
        "a peer on another node": "peer.other_node",
        "had finished and left": "peer.finished",
    },
    "gpu_fault": {
        "met an uncorrectable ECC error": "gpu.ecc",
        "met an uncorrectable NVLink error": "gpu.nvlink",
        "an uncorrectable error in its memory": "gpu.ecc_count",
        "it fell off the bus": "gpu.lost",
    },
}


def reason_of(record: Any) -> str | None:
    """Return a record's reason or, if it has none, the one that its old summary shows.

    It is a Finding, a FindingSummary or a Stall. Those import this module, so it cannot name them.
    """
    reason: str | None = record.reason
    if reason or record.cause not in _PHRASES:
        return reason
    phrases = _PHRASES[record.cause].items()
    reason = next((reason for phrase, reason in phrases if phrase in record.summary), None)
    if record.cause == "gpu_fault":
        return _gpu_reason(record.summary, reason)
    if not hasattr(record, "sender"):  # a stall
        return reason
    if record.cause == "killed_by_process":
        if record.sender and record.sender.comm == "timeout":
            return "kill.timeout"
        return reason or ("kill.outside" if record.sender else None)
    lacks_evidence = record.missing if hasattr(record, "missing") else record.lacks_evidence
    if record.cause == "scheduler":
        return reason or ("slurm.unstated" if lacks_evidence else None)
    if reason or lacks_evidence:
        return reason
    return "peer.failed" if record.caused_by else "peer.finished"


def _gpu_reason(summary: str, by_phrase: str | None) -> str | None:
    if number := re.search(r"\(Xid (\d{1,9})\)", summary):
        return reason_of_xid(int(number[1]))
    named = (reason_of_xid(xid) for xid, meaning in MEANINGS.items() if meaning.text in summary)
    return by_phrase or next(named, None)


def on_node(summary: str, node: str) -> Message:
    return msg("On {node}: {summary}", node=node, summary=summary)


def pid_on_node(pid: int | None, node: str) -> Message:
    return msg("pid {pid} on {node}", pid=pid, node=node)


def _replaced(source: Any, old: object, new: object, depth: int = _DEEPEST_SOURCE) -> Any:
    """The source is another node's, and can have any shape."""
    if source == old:
        return new
    if depth and isinstance(source, dict):
        return {name: _replaced(each, old, new, depth - 1) for name, each in source.items()}
    if depth and isinstance(source, list):
        return [_replaced(each, old, new, depth - 1) for each in source]
    return source


def with_node(summary: str, pid: int | None, node: str) -> str:
    """Return a node's summary with the node's name in it."""
    own = f"pid {pid})"
    if pid is None or own not in summary:
        return on_node(summary, node)
    placed = pid_on_node(pid, node)
    text = summary.replace(own, f"{placed})", 1)
    if type(summary) is not Message:
        return text
    source = _replaced(summary.source, source_of(name_pid(pid)), placed.source)
    return with_source(text, on_node(summary, node).source if source == summary.source else source)


def name_this_node(sentences: list[str], node: str) -> list[str]:
    """A translation cannot be edited like that, so it begins with the node's name instead."""

    def named(sentence: str) -> str:
        if "this node" not in sentence:
            return sentence
        text = sentence.replace("this node", node)
        return (
            with_source(text, on_node(sentence, node).source) if type(sentence) is Message else text
        )

    return list(map(named, sentences))


def without_other_nodes(missing: list[str]) -> list[str]:
    """Leave out what a node found missing only because it could not see the others."""
    return [sentence for sentence in missing if "on other nodes" not in sentence]


def only_says_no_records(message: str | None) -> bool:
    """Whether a node's error adds nothing to its state `no_records`."""
    return "has no records" in (message or "")
