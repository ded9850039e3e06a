"""What `rankwatch doctor` prints."""

from rankwatch.model.checkup import Checkup
from rankwatch.model.text import printable
from rankwatch.render.layout import wrap

_SEES = {
    "libbpf": "everything that rankwatch can",
    "bcc": "everything that rankwatch can, after compiling its probes at each start",
    "netlink": "every exit, OOM kills, memory and output, but no signal's sender",
    "procfs": "exits, OOM kills by their count, memory and output, but no signal's sender",
}


def render_checkup(checkup: Checkup) -> str:
    tier, daemon = printable(checkup.tier), checkup.daemon
    who = "The daemon watches in" if daemon else "No daemon is running. `rankwatch run` gets"
    lines = wrap(f"{who} the {tier} tier, which sees {_SEES.get(tier, 'less than libbpf')}.")
    if daemon:
        lost = daemon.lost_events
        notes = [
            daemon.tier_reason and f"It does not use libbpf: {daemon.tier_reason}.",
            lost and f"It has lost {lost:,} events, and read /proc again.",
            daemon.store_problem and f"It answers from memory: {daemon.store_problem}.",
        ]
        lines += [line for note in notes if note for line in wrap(printable(note))]
    if present := [each.name for each in checkup.pieces if each.present]:
        lines += ["", *wrap(", ".join(present), "Present  ", " " * 9)]
    for piece in checkup.pieces:
        if not piece.present:
            lines += ["", *wrap(printable(f"{piece.name}: {piece.problem}"), "Missing  ", " " * 9)]
            lines += wrap(piece.adds, "  Adds   ", " " * 9)
            lines += wrap(printable(piece.command), "  Get it ", " " * 9) if piece.command else []
    return "\n".join(lines)
