"""The traceback, or where the ranks stand."""

from rankwatch.model.folding import some_ranks
from rankwatch.model.messages import join, msg, plural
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
        return section(msg("Where the ranks are"), *_groups(report, told.stall, None))
    if not finding:
        return Markup()
    others = _groups(report, told.stall, finding) if told.stall else []
    title = msg("Stack of {process}", process=finding.name)
    if finding.exception:
        title = msg("Traceback of {process}", process=finding.name)
    return joined(
        section(title, *_own(finding)), section(msg("Where the other ranks were"), *others)
    )


def _own(finding: Finding) -> list[str]:
    parts: list[str] = []
    if raised := finding.exception:
        text = f"{raised.type}: {raised.message}" if raised.message else raised.type
        parts.append(preformatted(text.split("\n")))
    if finding.stack:
        parts += [tag("p", _caveats(finding), class_="quiet"), _frames(finding.stack)]
    others = [each for each in finding.threads[1:] if each.stack]
    for thread in others[:_THREADS]:
        name = msg("Thread {name}", name=thread.name)
        name = msg("{thread} (main)", thread=name) if thread.main else name
        name = name if thread.complete else msg("{thread}, incomplete", thread=name)
        parts.append(tag("details", tag("summary", name), _frames(thread.stack)))
    if (more := len(others) - _THREADS) > 0:
        note = plural(
            more, "{count} more thread is in why --json.", "{count} more threads are in why --json."
        )
        parts.append(tag("p", note, class_="quiet"))
    return parts


def _caveats(finding: Finding) -> str:
    notes = [msg("Innermost call first; your own code is in bold.")]
    if finding.stack_age:
        notes.append(msg("Sampled {duration} earlier.", duration=duration(finding.stack_age)))
    for thread in finding.threads[:1]:
        notes += [msg("In thread {name}.", name=thread.name)] * (not thread.main)
        notes += [msg("The rest could not be read.")] * (not thread.complete)
    return join(notes)


def _groups(report: Report, stall: Stall, without: Finding | None) -> list[str]:
    groups = stack_groups(report, stall, without)
    parts: list[str] = []
    for group in groups[:_GROUPS]:
        who = sentence(some_ranks([each.rank or 0 for each in group]))
        parts += [tag("h3", who), _frames(group[0].stack)]
    if (more := len(groups) - _GROUPS) > 0:
        note = plural(
            more, "{count} more group is in why --json.", "{count} more groups are in why --json."
        )
        parts.append(tag("p", note, class_="quiet"))
    return parts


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
