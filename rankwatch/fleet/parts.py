"""Turns a node's part of a job into a row of the fleet, and back."""

import zlib
from datetime import datetime, timedelta, timezone

import msgpack

from rankwatch.fleet.schema import MAX_PART
from rankwatch.model.fleet import Change
from rankwatch.model.identity import digest
from rankwatch.model.messages import msg
from rankwatch.model.nodes import Clock, NodeReport
from rankwatch.model.record import Malformed
from rankwatch.model.report import Job
from rankwatch.model.text import printable

NAMESPACE = "ns:"
_MAX_UNPACKED = 16 * MAX_PART
_LONGEST_TEXT = 320


def row_of(change: Change, store: str, clock: Clock) -> dict[str, object]:
    """Return the columns of `parts`. Raise Malformed if the part is too large."""
    part, job, fault = change.part, change.part.job, change.fault

    def moment(time: str | None) -> datetime | None:
        return datetime.fromisoformat(time) - timedelta(seconds=clock.ahead) if time else None

    attempt = max((brief.attempt or 0 for brief in part.briefs), default=0)
    ranks = {
        brief.rank for brief in part.briefs if brief.role == "rank" and brief.attempt == attempt
    }
    root = next((brief for brief in part.briefs if brief.id == part.root_cause), None)
    exits = [brief.exit.time for brief in part.briefs if brief.exit and brief.exit.time]
    until = moment(max(exits)) if part.final and exits else datetime.now(timezone.utc)
    stalled = job.stall.since if job.stall else None
    trouble = (moment(root.time) or until) if root else moment(stalled)
    names = [_text(name) for name in job.names]
    keys = [*dict.fromkeys(map(key_of, reversed(names))), None, None]
    return {
        "host": part.host,
        "job": job.id,
        "store": store,
        "owner": _text(owner_of(job)),
        "own_name": keys[1],
        "group_name": keys[0],
        "names": names,
        "kind": digest(owner_of(job), job.program, job.world_size),
        "slurm_job": job.slurm_job and _text(job.slurm_job),
        "program": _text(job.program),
        "ranks": len(ranks),
        "world_size": job.world_size or len(ranks),
        "is_first": 0 in ranks or not ranks,
        "final": part.final,
        "started": moment(job.started),
        "trouble": trouble,
        "until": until,
        "fault": fault and _text(fault.reason),
        "fault_summary": fault and _text(fault.summary),
        "gpu": fault and fault.gpu and _text(fault.gpu),
        "clock_ahead": clock.ahead,
        "clock_uncertainty": clock.uncertainty,
        "body": _body(part),
    }


def part_in(body: bytes) -> NodeReport:
    """Raise ValueError, TypeError or zlib.error if it cannot be read."""
    unpacking = zlib.decompressobj()
    packed = unpacking.decompress(body, _MAX_UNPACKED)
    if not unpacking.eof:
        raise Malformed(msg("it is truncated, or too large"))
    return NodeReport.from_dict(msgpack.unpackb(packed))


def owner_of(job: Job) -> str:
    """Return the name of the role that may read it. No user's name has a colon."""
    if job.pod:
        return f"{NAMESPACE}{job.pod.namespace}" if job.pod.namespace else f"pod:{job.pod.uid}"
    return job.user or ""


def key_of(name: str) -> str:
    """Return the indexed start of a name: a Slurm id without its task and step."""
    return name if "/" in name else name.partition(".")[0].partition("_")[0]


def _body(part: NodeReport) -> bytes:
    for kept in (part, part.replace(stacks=[]), part.replace(stacks=[], in_full={})):
        plain = kept.to_dict(messages=True)
        plain["briefs"] = [
            {key: value for key, value in brief.items() if value is not None}
            for brief in plain["briefs"]
        ]
        packed = msgpack.packb(plain)
        if len(packed) <= _MAX_UNPACKED and len(body := zlib.compress(packed)) <= MAX_PART:
            return body
    raise Malformed(msg("it is larger than {mebibytes} MiB", mebibytes=MAX_PART >> 20))


def _text(text: str) -> str:
    return printable(text)[:_LONGEST_TEXT]
