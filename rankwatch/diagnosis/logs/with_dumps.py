"""Adds Flight Recorder dumps to the failure of a log, or makes a failure of them alone."""

from rankwatch.diagnosis.dumps import last_timeout, of_last_timeout
from rankwatch.diagnosis.logs.last_failure import Episode
from rankwatch.model.dumps import Dump
from rankwatch.model.logs import Clue, Log, Stamp
from rankwatch.model.messages import msg, plural
from rankwatch.model.process import SECOND


def with_dumps(episode: Episode | None, dumps: list[Dump]) -> tuple[Episode | None, list[str]]:
    """Return the failure, and sentences on the dumps that are not part of it."""
    if not (found := last_timeout(dumps)):
        return episode, [msg("No Flight Recorder dump has a call that timed out.")]
    dump, call = found
    if episode:
        logged = {each.number for each in episode.waits if each.number is not None}
        episode.dumps = of_last_timeout(dumps, logged) if logged else {}
    else:
        text, when = f"Rank {dump.rank} timed out at {call.queued}", dump.written / SECOND
        facts = {"limit": str(call.timeout * 1000 // SECOND), "operation": call.call.op}
        clue = Clue("NCCL", "timeout", 0, 0, text, rank=dump.rank, facts=facts)
        clue.stamp = Stamp(when, when, zoned=True)
        episode = Episode(Log(" ", [clue], [], [], []), [clue.replace(end=1)])
        episode.dumps = of_last_timeout(dumps, set())
    others = len(dumps) - len(episode.dumps)
    gap = plural(
        others,
        "Ignored: {count} Flight Recorder dump that is not from this failure.",
        "Ignored: {count} Flight Recorder dumps that are not from this failure.",
    )
    return episode, [gap] * bool(others)
