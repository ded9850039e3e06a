"""The only code that looks into rankwatch's own finished sentences.

Records of the first release have no `reason`, so it is read from their summaries here. Those
phrases are the first release's, and must not follow later changes of wording.

The exchange of `why --hosts` is also that release's: a node sends finished sentences, written for
a reader on that node. The last four functions fit them to a reader elsewhere. They change only
what is shown, and a sentence that they do not recognise stays true.
"""

import re
from typing import Any

from rankwatch.model.xids import MEANINGS, reason_of_xid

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


def with_node(summary: str, pid: int | None, node: str) -> str:
    """Return a node's summary with the node's name in it."""
    own = f"pid {pid})"
    if own in summary:
        return summary.replace(own, f"pid {pid} on {node})", 1)
    return f"On {node}: {summary}"


def name_this_node(sentences: list[str], node: str) -> list[str]:
    return [sentence.replace("this node", node) for sentence in sentences]


def without_other_nodes(missing: list[str]) -> list[str]:
    """Leave out what a node found missing only because it could not see the others."""
    return [sentence for sentence in missing if "on other nodes" not in sentence]


def only_says_no_records(message: str | None) -> bool:
    """Whether a node's error adds nothing to its state `no_records`."""
    return "has no records" in (message or "")
