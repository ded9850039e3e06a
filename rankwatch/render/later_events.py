"""The rows of an answer on what else ended."""

from __future__ import annotations

from rankwatch.model.causes import CAUSES, cause_info
from rankwatch.model.messages import msg
from rankwatch.model.report import Exit, Finding, Report
from rankwatch.model.text import duration, name_pid, rank_list, seconds_between
from rankwatch.render.language import translate
from rankwatch.render.layout import clip, columns, pad

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeGuard

    from rankwatch.model.nodes import MergedReport

_CLOCKS_DIFFER = 1.0
_MAX_LATER_EVENTS = 4
_DELAY_WIDTH = 8


def spans_nodes(report: Report) -> TypeGuard[MergedReport]:
    """Without an import that an answer from one node would wait for."""
    return hasattr(report, "nodes")


def later_events(report: Report, first: Finding) -> list[str]:
    """With ranks that ended alike on one row, as are the launchers of many nodes."""
    launcher = next((each.name for each in report.findings if each.role == "launcher"), None)
    launcher = launcher or {"lightning": "Lightning", "srun": "Slurm"}.get(
        report.job.launcher or ""
    )
    many = spans_nodes(report)
    groups: dict[tuple[str, str], list[Finding]] = {}
    for each in report.findings[report.findings.index(first) + 1 :]:
        # Each node counts its own attempts.
        follows = many and each.caused_by == first.id
        same_attempt = None in (each.attempt, first.attempt) or each.attempt == first.attempt
        has_failed = each.exit and each.time and each.cause != "completed"
        if has_failed and first.time and (same_attempt or follows):
            kind = each.role if each.role == "rank" or many else each.id
            groups.setdefault((kind, _what_happened(each, "", launcher, many)), []).append(each)

    def when(key: tuple[str, str]) -> str:
        """The last of many launchers, so that none seems to end before its ranks."""
        return groups[key][-1 if key[0] == "launcher" else 0].time or ""

    events = []
    for key in (sorted(groups, key=when) if many else list(groups))[:_MAX_LATER_EVENTS]:
        group, seconds = groups[key], seconds_between(first.time or "", when(key))
        sign, span = ("-", -seconds) if seconds < -_CLOCKS_DIFFER else ("+", seconds)
        what = _what_happened(group[0], _who(report, key[0], group), launcher, many)
        events.append((sign + translate(duration(span)), translate(what)))
    width = max([_DELAY_WIDTH, *(columns(delay) for delay, _ in events)])
    rows = [f"{pad(delay, width)} {what}" for delay, what in events]
    if len(groups) > _MAX_LATER_EVENTS:
        rows[-1] = msg("and {number} more; see --json", number=len(groups) - _MAX_LATER_EVENTS + 1)
    return rows


def how_it_ended(end: Exit) -> str:
    """To follow the name of a process."""
    if end.signal:
        return msg("died of {signal}", signal=end.signal)
    return msg("ended") if end.code is None else msg("exited with status {code}", code=end.code)


def _who(report: Report, kind: str, group: list[Finding]) -> str:
    if spans_nodes(report):
        from rankwatch.render.nodes import name_findings

        return name_findings(report, group)
    ranks = [each.rank for each in group if each.rank is not None]
    return rank_list(ranks) if kind == "rank" and len(group) > 1 else group[0].name


def _what_happened(finding: Finding, who: str, launcher: str | None, many: bool) -> str:
    assert finding.exit
    info, sender = cause_info(finding.cause), finding.sender
    if finding.cause == "launcher_teardown":
        return _teardown(finding, who, launcher or msg("its wrapper"))
    if info.lacked_a_peer:
        what, end = _without_a_peer(finding, who), finding.exit
        # With many nodes, how they then ended would only split the row.
        if many or (not end.signal and end.code is None):
            return what
        status = how_it_ended(end) if end.signal else msg("exit status {code}", code=end.code)
        return msg("{name} ({details})", name=what, details=status)
    if finding.cause == "interrupted":
        if finding.confidence == "observed":
            return msg("{process} got Ctrl-C", process=who)
        return msg("Ctrl-C probably stopped {process}", process=who)
    if info.by_oom_killer:
        return msg("the OOM killer killed {process}", process=who)
    if info.stopper and sender:
        return msg("{stopper} stopped {process}", stopper=info.stopper, process=who)
    lost_a_worker = finding.cause == "worker_lost"
    if finding.exception and (finding.cause == "python_exception" or lost_a_worker):
        kind = clip(finding.exception.type.rpartition(".")[2], 30)
        return msg("{process} raised {exception}", process=who, exception=kind)
    if finding.cause == "killed_by_process" and sender:
        name = (many and sender.comm) or name_pid(sender.pid or "?")
        return msg(
            "{sender} sent {signal} to {process}", sender=name, signal=finding.signal, process=who
        )
    what = msg("{process} {predicate}", process=who, predicate=how_it_ended(finding.exit))
    if lost_a_worker or (info.family == "undecided" and finding.cause in CAUSES):
        return what
    return msg("{name} ({details})", name=what, details=finding.cause)


def _teardown(finding: Finding, who: str, stopper: str) -> str:
    signal = finding.signal
    if finding.exit and finding.exit.signal == "SIGKILL" != signal:
        signal = msg("{signal}, then SIGKILL", signal=signal)
    if finding.confidence == "inferred":
        return msg(
            "{stopper} probably stopped {process} with {signal}",
            stopper=stopper,
            process=who,
            signal=signal,
        )
    return msg(
        "{stopper} stopped {process} with {signal}", stopper=stopper, process=who, signal=signal
    )


def _without_a_peer(finding: Finding, who: str) -> str:
    return {
        "network_error": msg("{process} had a network error", process=who),
        "rendezvous_failed": msg("{process} could not join the job", process=who),
        "peer_lost": msg("{process} lost connection to another rank", process=who),
    }.get(finding.cause) or msg("{process} timed out", process=who)
