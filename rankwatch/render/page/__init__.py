"""A report as one page that runs no script and asks for nothing outside itself."""

import base64
import hashlib
from datetime import datetime

from rankwatch.model.causes import is_failure
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Report
from rankwatch.render.explanation import LABELS, Explanation, explain
from rankwatch.render.language import language
from rankwatch.render.layout import Words
from rankwatch.render.listings import STATES
from rankwatch.render.page.markup import Markup, bullets, joined, preformatted, section, tag
from rankwatch.render.page.memory import memory_charts
from rankwatch.render.page.pace import pace_charts
from rankwatch.render.page.stacks import stack_section
from rankwatch.render.page.style import STYLE
from rankwatch.render.page.timeline import timeline

# Each of these has a whole section here.
_TOLD_IN_FULL = ("Stack", "Stacks", "Meanwhile", "Output", "Later", "Warning", "Unknown")
_CONFIDENCES = Words(msg("observed"), msg("inferred"), msg("unknown"))


def render_page(report: Report, version: str) -> str:
    """In ASCII, which no locale or mail program can spoil."""
    told = explain(report)
    style_hash = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", msg("{name}: {text}", name=report.job.program, text=told.summary)),
        tag("style", Markup(STYLE)),
    )
    charts = memory_charts(report, told.finding)
    output = told.finding.output if told.finding else None
    body = tag(
        "main",
        _verdict(report, told),
        section(msg("Details"), _evidence(told)),
        section(msg("Memory"), charts),
        section(msg("Pace"), pace_charts(report)),
        section(msg("Order of events"), timeline(report)),
        stack_section(report, told),
        section(msg("Last output of {process}", process=told.finding.name), preformatted(output))
        if told.finding and output
        else "",
        section(msg("What is missing"), _missing(report, told, has_charts=bool(charts))),
        section(msg("The job"), _job(report)),
        tag(
            "footer",
            msg(
                "Made by rankwatch {version}. Times are in {zone}.",
                version=version,
                zone=_zone(report),
            ),
        ),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang=language())}"


def _verdict(report: Report, told: Explanation) -> Markup:
    job, about = report.job, told.finding
    state: str = "slow" if job.slow_now else job.state
    state = "stalled" if job.stall and job.state == "running" else state
    judged = told.stall if told.stall and not report.root_cause else about
    badges = [tag("span", STATES[state], class_="badge")]
    if judged and judged.cause and is_failure(judged.cause):
        badges.append(tag("span", msg("cause: "), tag("code", judged.cause)))
        badges += [tag("span", _CONFIDENCES[judged.confidence])] * (judged.cause != "unknown")
    advice = [tag("p", each) for each in told.advice]
    return tag(
        "header",
        tag("p", *badges, class_="badges"),
        tag("p", join(told.preface)) if told.preface else "",
        tag("h1", told.summary),
        *(tag("p", each, class_="quiet") for each in [told.when, *told.postscript] if each),
        tag("div", tag("h2", msg("What to try")), *advice, class_="advice") if advice else "",
        class_={"failed": "bad", "stalled": "bad", "completed": "good"}.get(state),
    )


def _evidence(told: Explanation) -> Markup:
    return _definitions(
        {
            LABELS[label]: [
                tag("span", row, class_="figures") if label == "Memory" else row for row in rows
            ]
            for label, rows in told.sections.items()
            if label not in _TOLD_IN_FULL
        }
    )


def _missing(report: Report, told: Explanation, has_charts: bool) -> Markup:
    finding = told.finding
    missing = [*told.sections.get("Unknown", []), *(told.stall.missing if told.stall else [])]
    if not has_charts and report.tier is None:
        missing.append(msg("A history of memory: a log has none."))
    elif not has_charts:
        missing.append(msg("A history of memory: no rank was sampled twice."))
    if finding and is_failure(finding.cause):
        name = finding.name
        missing += [msg("The Python stack of {process}.", process=name)] * (not finding.stack)
        missing += [msg("The last output of {process}.", process=name)] * (finding.output is None)
    return bullets(list(dict.fromkeys(missing))) if missing else Markup()


def _job(report: Report) -> Markup:
    job = report.job
    hosts = sorted({each.host for each in report.findings if each.host})
    facts = {
        msg("Id"): job.id if report.tier else None,
        msg("Command"): job.command and tag("code", job.command),
        msg("User"): job.user,
        msg("Host"): ", ".join(hosts)
        if len(hosts) <= 8
        else plural(len(hosts), "{count} host", "{count} hosts"),
        msg("Launcher"): job.launcher,
        msg("Ranks"): job.world_size and f"{job.world_size:,}",
        msg("Slurm job"): job.slurm_job,
        msg("Watched"): report.tier and msg("in the {tier} tier", tier=report.tier),
        msg("Retry"): _judgement(
            report.retry_can_help, msg("Can help."), msg("Will not help."), report.retry_reason
        ),
        msg("Node"): _judgement(
            report.avoid_node,
            msg("Avoid it."),
            msg("No need to avoid it."),
            report.avoid_node_reason,
        ),
    }
    return _definitions({label: [fact] for label, fact in facts.items() if fact})


def _judgement(answer: bool | None, yes: str, no: str, reason: str | None) -> str | None:
    return None if answer is None else join([yes if answer else no, reason or ""])


def _definitions(rows_by_label: dict[str, list[str]]) -> Markup:
    entries = [
        joined(tag("dt", label), tag("dd", *(tag("div", row) for row in rows)))
        for label, rows in rows_by_label.items()
        if rows
    ]
    return tag("dl", *entries) if entries else Markup()


def _zone(report: Report) -> str:
    times = [report.job.started, *(each.time for each in report.findings)]
    first = next(filter(None, times), None)
    offset = (
        (datetime.fromisoformat(first) if first else datetime.now()).astimezone().strftime("%z")
    )
    return "UTC" if offset == "+0000" else f"UTC{offset[:3]}:{offset[3:5]}"
