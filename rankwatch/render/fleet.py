"""`rankwatch fleet nodes` as a table, as one node's check, and as metrics."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankwatch.model.fleet import NodeRow
from rankwatch.model.messages import msg
from rankwatch.model.text import printable
from rankwatch.render import times
from rankwatch.render.layout import Words, clip, table, wrap
from rankwatch.render.listings import HEADINGS

if TYPE_CHECKING:
    from rankwatch.render.colour import Paint, Tone

_SHOWN_ID = 8
_EXPLAINED = 3
_TONES: dict[str, Tone] = {"bad": "bad", "suspect": "warning", "silent": "warning"}
_STATES = Words(msg("bad"), msg("suspect"), msg("silent"), msg("ok"))
# node-problem-detector keeps no more.
_CHECK_WIDTH = 80
_METRICS = {
    "bad": "1 if the node's own faults ended too many jobs of several users.",
    "faults": "Root causes that were the node's own fault, in 28 days.",
    "jobs": "Jobs that the node ran, in 28 days.",
    "silent": "1 if the node has stopped reporting.",
}


def render_nodes(nodes: list[NodeRow], width: int, paint: Paint) -> str:
    if not nodes:
        return msg("No node has caused a failure in 28 days, and none has stopped reporting.")
    rows = [
        [
            node.host,
            _STATES[node.state],
            *map(str, (node.faults, node.jobs, node.users)),
            _latest(node),
        ]
        for node in nodes
    ]
    header = [HEADINGS[each] for each in ("NODE", "STATE", "FAULTS", "JOBS", "USERS", "LATEST")]
    tones = {HEADINGS["STATE"]: [_TONES.get(node.state, "") for node in nodes]}
    lines = [table(header, rows, width, paint, tones)]
    for node in [node for node in nodes if node.faults][:_EXPLAINED]:
        lines += ["", paint(printable(node.host), "strong")]
        for gpu in node.gpus:
            lines += wrap(
                msg(
                    "{gpu}: {number} of the node's {total} faults",
                    gpu=gpu.id,
                    number=gpu.faults,
                    total=node.faults,
                ),
                "  ",
            )
        for fault in node.evidence:
            text = msg(
                "{time}, job {id} of {user}: {summary}",
                time=times.brief(fault.time),
                id=fault.job[:_SHOWN_ID],
                user=fault.owner,
                summary=fault.summary,
            )
            lines += wrap(text, "  ", "    ")
    return "\n".join(lines)


def render_check(node: NodeRow) -> str:
    """For a program to read, so it is not translated."""
    counts = f"faults={node.faults} jobs={node.jobs} users={node.users}"
    latest = f" {node.evidence[0].reason}" if node.faults else ""
    return clip(printable(f"{node.host} is {node.state}: {counts}{latest}"), _CHECK_WIDTH)


def render_metrics(nodes: list[NodeRow]) -> str:
    def label(text: str) -> str:
        return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"') + '"'

    def family(name: str, meaning: str, values: dict[str, int]) -> list[str]:
        name = f"rankwatch_fleet_{name}"
        samples = (f"{name}{{{labels}}} {value}" for labels, value in values.items())
        return [f"# HELP {name} {meaning}", f"# TYPE {name} gauge", *samples]

    lines = []
    for name, meaning in _METRICS.items():
        values = {
            f"node={label(node.host)}": int(getattr(node, name, node.state == name))
            for node in nodes
        }
        lines += family(f"node_{name}", meaning, values)
    of_gpus = {
        f"node={label(node.host)},gpu={label(gpu.id)}": gpu.faults
        for node in nodes
        for gpu in node.gpus
    }
    return "\n".join(lines + family("gpu_faults", "Those faults, by GPU.", of_gpus))


def _latest(node: NodeRow) -> str:
    if node.faults:
        return node.evidence[0].summary
    return msg("Last report: {time}", time=times.brief(node.last_report))
