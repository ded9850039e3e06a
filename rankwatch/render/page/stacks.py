"""The traceback, or where the ranks stand."""

from rankwatch.model.folding import some_ranks
from rankwatch.model.report import Finding, Frame, Report, Stall
from rankwatch.model.text import duration, is_library, sentence
from rankwatch.render.explanation import Explanation
from rankwatch.render.page.markup import Markup, joined, preformatted, section, tag
from rankwatch.render.stalls import stack_groups

_GROUPS = 8
_THREADS = 16


def stack_section(report: Report, told: Explanation) -> Markup:
    finding = told.finding
    if told.stall and not report.root_cause:
        return section("Where the ranks are", *_groups(report, told.stall, None))
    if not finding:
        return Markup()
    others = _groups(report, told.stall, finding) if told.stall else []
    title = f"{'Traceback' if finding.exception else 'Stack'} of {finding.name}"
    return joined(section(title, *_own(finding)), section("Where the other ranks were", *others))


def _own(finding: Finding) -> list[str]:
    parts: list[str] = []
    if raised := finding.exception:
        text = f"{raised.type}: {raised.message}" if raised.message else raised.type
        parts.append(preformatted(text.split("\n")))
    if finding.stack:
        parts += [tag("p", _caveats(finding), class_="quiet"), _frames(finding.stack)]
    others = [each for each in finding.threads[1:] if each.stack]
    for thread in others[:_THREADS]:
        name = f"Thread {thread.name}{' (main)' * thread.main}{', in part' * (not thread.complete)}"
        parts.append(tag("details", tag("summary", name), _frames(thread.stack)))
    return [*parts, _left_out(len(others) - _THREADS, "threads")]


def _caveats(finding: Finding) -> str:
    notes = ["Innermost call first; your own code is in bold."]
    if finding.stack_age:
        notes.append(f"Sampled {duration(finding.stack_age)} earlier.")
    for thread in finding.threads[:1]:
        notes += [f"In thread {thread.name}."] * (not thread.main)
        notes += ["The rest could not be read."] * (not thread.complete)
    return " ".join(notes)


def _groups(report: Report, stall: Stall, without: Finding | None) -> list[str]:
    groups = stack_groups(report, stall, without)
    parts: list[str] = []
    for group in groups[:_GROUPS]:
        who = sentence(some_ranks([each.rank or 0 for each in group]))
        parts += [tag("h3", who), _frames(group[0].stack)]
    return [*parts, _left_out(len(groups) - _GROUPS, "groups")]


def _left_out(count: int, what: str) -> str:
    return (
        tag("p", f"{count:,} more {what} are in why --json.", class_="quiet") if count > 0 else ""
    )


def _frames(stack: list[Frame]) -> Markup:
    items = (
        tag(
            "li",
            tag("span", frame.function),
            " ",
            tag("span", f"{frame.file}:{frame.line}" if frame.line else frame.file, class_="quiet"),
            class_=None if is_library(frame.file) else "own",
        )
        for frame in stack
    )
    return tag("ol", *items, class_="stack")
