"""What `rankwatch doctor` prints."""

from __future__ import annotations

from rankwatch.model.checkup import Checkup
from rankwatch.model.text import printable
from rankwatch.render.colour import paint_start, plain
from rankwatch.render.layout import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint, Tone

_SEES = {
    "libbpf": "everything that rankwatch can",
    "bcc": "everything that rankwatch can, after compiling its probes at each start",
    "netlink": "every exit, OOM kills, memory and output, but no signal's sender",
    "procfs": "exits, OOM kills by their count, memory and output, but no signal's sender",
}
_CALL_PROBES = {
    "fexit": "fexit. While a job runs, 17 kinds of call, such as write and open, take longer in "
    "any process: the smallest write by about 40%. Others, such as read, cost nothing.",
    "kprobes": "kprobes. While a job runs, 17 kinds of call, such as write and open, take longer "
    "in any process, by more than fexit would add. Others, such as read, cost nothing.",
    "tracepoint": "a tracepoint, since this kernel allows neither fexit nor kprobes. While a job "
    "runs, every system call on the node takes about 0.1 µs longer. `system_calls = false` ends "
    "that, and with it the reading of exceptions.",
}


def render_checkup(checkup: Checkup, paint: Paint = plain) -> str:
    def labelled(label: str, tone: Tone, text: str) -> list[str]:
        return paint_start(wrap(text, label.ljust(9)), label, tone, paint)

    tier, daemon = printable(checkup.tier), checkup.daemon
    who = "The daemon watches in" if daemon else "No daemon is running. `rankwatch run` gets"
    lines = wrap(f"{who} the {tier} tier, which sees {_SEES.get(tier, 'less than libbpf')}.")
    lines = [paint(line, "strong") for line in lines]
    if how := _CALL_PROBES.get(checkup.call_probes or ""):
        lines += wrap(f"Output and failed calls are seen through {how}")
    if daemon:
        lost, dropped = daemon.lost_events, daemon.dropped_jobs
        notes = [
            daemon.tier_reason and f"It does not use libbpf: {daemon.tier_reason}.",
            lost and f"It has lost {lost:,} events, and read /proc again.",
            daemon.store_problem and f"It answers from memory: {printable(daemon.store_problem)}.",
            dropped and f"It has dropped {dropped:,} jobs that it could not save.",
            *(f"It set a damaged store aside: {printable(each)}" for each in daemon.damaged_stores),
        ]
        lines += [paint(line, "warning") for note in notes if note for line in wrap(note)]
    if present := [each.name for each in checkup.pieces if each.present]:
        lines += ["", *labelled("Present", "good", ", ".join(present))]
    for piece in checkup.pieces:
        if not piece.present:
            lines += ["", *labelled("Missing", "warning", f"{piece.name}: {piece.problem}")]
            lines += labelled("  Adds", "label", piece.adds)
            lines += labelled("  Get it", "label", piece.command) if piece.command else []
    return "\n".join(lines)
