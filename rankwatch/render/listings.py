"""The tables of `rankwatch jobs`, `ps` and `events`."""

from __future__ import annotations

import time
from collections.abc import Callable

from rankwatch.model.listings import EventRow, JobRow, RankRow
from rankwatch.model.messages import msg
from rankwatch.model.text import duration, rank_list, seconds_between, size, timestamp
from rankwatch.render import times
from rankwatch.render.colour import paint_start, plain
from rankwatch.render.layout import NARROWEST, Words, columns, table, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint, Tone

# Enough for `why --job`, which takes the start of an id.
SHOWN_ID = 8
HEADINGS = Words(
    msg("JOB"),
    msg("NAME"),
    msg("STARTED"),
    msg("USER"),
    msg("RANKS"),
    msg("OUTCOME"),
    msg("COMMAND"),
    msg("STATE"),
    msg("WORKERS"),
    msg("LAST COLLECTIVE"),
    msg("NODE"),
    msg("FAULTS"),
    msg("JOBS"),
    msg("USERS"),
    msg("LATEST"),
)
STATES = Words(
    msg("running"),
    msg("completed"),
    msg("failed"),
    msg("stalled"),
    msg("waiting"),
    msg("slow"),
    msg("unknown"),
    msg("growing"),
    msg("ended"),
    msg("done"),
)
_ROLES = Words(msg("launcher"))
_RANK_COLUMNS: dict[str, Callable[[RankRow], str]] = {
    "JOB": lambda row: row.job[:SHOWN_ID],
    "USER": lambda row: row.user,
    "RANK": lambda row: _ROLES[row.role] if row.rank is None else str(row.rank),
    "PID": lambda row: str(row.pid),
    "STATE": lambda row: STATES[_state(row)],
    "RSS": lambda row: "?" if row.rss is None else size(row.rss),
    "WORKERS": lambda row: str(row.workers) if row.role == "rank" else "",
    "GPU": lambda row: _gpu(row),
    "LAST COLLECTIVE": lambda row: _collective(row),
    "COMMAND": lambda row: _without_interpreter(row.command),
}
_OPTIONAL = ("GPU", "LAST COLLECTIVE")
# On a narrow terminal.
_FIRST_TO_GO = ("COMMAND", "WORKERS", "USER", "RSS")
_EVENT_TONES: dict[str, Tone] = {
    "death": "bad",
    "stall": "bad",
    "stall_cleared": "good",
    "slow_cleared": "good",
}
# Any other is a cause of failure.
_STATE_TONES: dict[str, Tone] = {
    "running": "",
    "slow": "warning",
    "completed": "good",
    "waiting": "warning",
    "unknown": "warning",
}


def render_jobs(jobs: list[JobRow], width: int, paint: Paint = plain) -> str:
    if not jobs:
        return msg("No jobs are on record.")
    rows = [
        [
            job.id[:SHOWN_ID],
            times.brief(job.started),
            job.user or "",
            str(job.world_size or "?"),
            STATES[_outcome(job)],
            _without_interpreter(job.command),
        ]
        for job in jobs
    ]
    header = ["JOB", "STARTED", "USER", "RANKS", "OUTCOME", "COMMAND"]
    if any(job.names for job in jobs):
        header.insert(1, "NAME" if any(job.pod for job in jobs) else "SLURM")
        for row, job in zip(rows, jobs, strict=True):
            row.insert(1, "".join(job.names[-1:]))
    tones = {HEADINGS["OUTCOME"]: _tones([_outcome(job) for job in jobs])}
    return table([HEADINGS[each] for each in header], rows, width, paint, tones)


def render_ranks(ranks: list[RankRow], width: int, paint: Paint = plain) -> str:
    if not ranks:
        return msg("No jobs are running.")
    cells = {name: [column(row) for row in ranks] for name, column in _RANK_COLUMNS.items()}
    cells = {name: each for name, each in cells.items() if any(each) or name not in _OPTIONAL}
    for name in _FIRST_TO_GO:
        widths = (
            max(map(columns, [HEADINGS[each], *cells[each]])) + 2
            for each in cells
            if each != "COMMAND"
        )
        if sum(widths) + (NARROWEST if "COMMAND" in cells else -2) > width:
            cells.pop(name, None)
    header = [HEADINGS[each] for each in cells]
    rows = [list(each) for each in zip(*cells.values(), strict=True)]
    staying: dict[tuple[str, str], list[int]] = {}
    for row in ranks:
        if row.rank is not None and row.placement.reason:
            staying.setdefault((row.job[:SHOWN_ID], row.placement.reason), []).append(row.rank)
    notes = [
        line
        for (job, reason), numbers in staying.items()
        for line in wrap(
            msg(
                "No separate cgroup for {ranks}: {reason}.", ranks=rank_list(numbers), reason=reason
            ),
            f"{job}  ",
        )
    ]
    tones = {HEADINGS["STATE"]: _tones([_state(row) for row in ranks])}
    listing = table(header, rows, width, paint, tones)
    return "\n".join([listing, *[""] * bool(notes), *notes])


def render_events(events: list[EventRow], paint: Paint = plain) -> str:
    lines = []
    for event in events:
        heading = f"{times.brief(event.time)}  {event.job[:SHOWN_ID]}  "
        wrapped = wrap(_event(event), heading)
        lines += paint_start(
            wrapped, heading.rstrip(), _EVENT_TONES.get(event.kind, "warning"), paint
        )
    return "\n".join(lines) or msg("No events are on record.")


def _event(event: EventRow) -> str:
    if event.kind == "memory_warning":
        return msg("Warning: {summary}", summary=event.summary)
    if event.kind == "stall":
        return msg("Stalled: {summary}", summary=event.summary)
    return event.summary


def _tones(states: list[str]) -> list[Tone]:
    return [_STATE_TONES.get(each, "bad") for each in states]


def _outcome(job: JobRow) -> str:
    if job.cause and job.cause != "unknown":
        return job.cause
    if job.stall and job.state == "running":
        return "stalled"
    return "slow" if job.slow_now else job.state


def _state(row: RankRow) -> str:
    if row.stalled or row.waiting:
        return "stalled" if row.stalled else "waiting"
    return "slow" if row.slow else row.cause


def _gpu(row: RankRow) -> str:
    memory = f": {size(row.gpu_memory)}" if row.gpu_memory else ""
    return ",".join(map(str, row.gpus)) + memory


def _collective(row: RankRow) -> str:
    if not (last := row.collective):
        return ""
    age = duration(seconds_between(last.time, timestamp(time.time_ns())))
    amount = f" {size(last.size)}" if last.size else ""
    call = f"#{last.count}{'' if last.exact else '+'} {last.op}{amount}"
    return msg("{call}, {duration} ago", call=call, duration=age)


def _without_interpreter(command: str | None) -> str:
    """Long paths to Python and to the script would use up the column."""
    words = (command or "?").split(" ")
    if words[0].rpartition("/")[2].startswith("python") and words[1:2] not in ([], ["-c"], ["-m"]):
        words = words[2:] if words[1] == "-u" and words[2:] else words[1:]
    return " ".join([words[0] if "'" in words[0] else words[0].rpartition("/")[2], *words[1:]])
