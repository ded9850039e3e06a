"""What `rankwatch doctor` prints."""

from __future__ import annotations

from rankwatch.model.checkup import Checkup, DaemonStatus
from rankwatch.model.messages import listed, msg, plural
from rankwatch.model.text import printable
from rankwatch.render.colour import paint_start, plain
from rankwatch.render.language import translate
from rankwatch.render.layout import pad, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint, Tone

_SEES = {
    "libbpf": msg("everything that rankwatch can"),
    "bcc": msg("everything that rankwatch can, after compiling its probes at each start"),
    "netlink": msg("every exit, OOM kills, memory and output, but not who sent a signal"),
    "procfs": msg("exits, OOM kills by their count, memory and output, but not who sent a signal"),
}
_CALL_PROBES = {
    "fexit": msg(
        "Output and failed calls are seen through fexit. While a job runs, 17 kinds of call, such "
        "as write and open, take longer in any process: the smallest write by about 40%. Others, "
        "such as read, cost nothing."
    ),
    "kprobes": msg(
        "Output and failed calls are seen through kprobes. While a job runs, 17 kinds of call, "
        "such as write and open, take longer in any process, by more than fexit would add. "
        "Others, such as read, cost nothing."
    ),
    "tracepoint": msg(
        "Output and failed calls are seen through a tracepoint, since this kernel allows neither "
        "fexit nor kprobes. While a job runs, every system call on the node takes about 0.1 µs "
        "longer. `system_calls = false` removes that cost, but then rankwatch cannot read "
        "exceptions."
    ),
}


def render_checkup(checkup: Checkup, paint: Paint = plain) -> str:
    def labelled(label: str, tone: Tone, text: str, indent: str = "") -> list[str]:
        label = indent + translate(label)
        return paint_start(wrap(text, pad(label, 9)), label, tone, paint)

    tier, daemon = printable(checkup.tier), checkup.daemon
    sees = _SEES.get(tier, msg("less than libbpf"))
    if daemon:
        text = msg(
            "The daemon watches in the {tier} tier, which sees {things}.", tier=tier, things=sees
        )
    else:
        text = msg(
            "No daemon is running. `rankwatch run` gets the {tier} tier, which sees {things}.",
            tier=tier,
            things=sees,
        )
    lines = [paint(line, "strong") for line in wrap(text)]
    if how := _CALL_PROBES.get(checkup.call_probes or ""):
        lines += wrap(how)
    if daemon:
        lines += [paint(line, "warning") for note in _troubles(daemon) for line in wrap(note)]
    if present := [each.name for each in checkup.pieces if each.present]:
        lines += ["", *labelled(msg("Present"), "good", listed(present))]
    for piece in checkup.pieces:
        if not piece.present:
            problem = msg("{name}: {text}", name=piece.name, text=piece.problem)
            lines += ["", *labelled(msg("Missing"), "warning", problem)]
            lines += labelled(msg("Adds"), "label", piece.adds, "  ")
            lines += labelled(msg("Get it"), "label", piece.command, "  ") if piece.command else []
    return "\n".join(lines)


def _troubles(daemon: DaemonStatus) -> list[str]:
    notes: list[str] = []
    if reason := daemon.tier_reason:
        notes.append(msg("The daemon does not use libbpf: {reason}.", reason=reason))
    if lost := daemon.lost_events:
        notes.append(
            plural(
                lost,
                "The daemon has lost {count} event, and read /proc again.",
                "The daemon has lost {count} events, and read /proc again.",
            )
        )
    if problem := daemon.store_problem:
        notes.append(msg("The daemon answers from memory: {problem}.", problem=problem))
    if dropped := daemon.dropped_jobs:
        notes.append(
            plural(
                dropped,
                "The daemon has dropped {count} job that it could not save.",
                "The daemon has dropped {count} jobs that it could not save.",
            )
        )
    return notes + [
        msg("The daemon replaced a damaged store: {details}", details=each)
        for each in daemon.damaged_stores
    ]
