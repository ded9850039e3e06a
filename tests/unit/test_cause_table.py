"""The table of causes is the only list of them, and the code and the manual agree with it."""

import ast
import re
from collections import Counter

import pytest

from rankwatch.diagnosis import diagnose, with_retry_advice
from rankwatch.diagnosis.known_errors import BY_REASON
from rankwatch.model.causes import CAUSES, REASONS, cause_info, is_failure
from rankwatch.model.report import Report
from rankwatch.model.xids import meaning_of_reason
from rankwatch.render.answer import render_answer
from support.endings import job_that_raised
from support.machine import CHECKOUT

TABLE = CHECKOUT / "rankwatch/model/causes.py"
WORDS = {"Yes": True, "No": False, "Not known": None}


@pytest.fixture(scope="module")
def nodes():
    """Every node of the syntax of the packages that deal in causes, with its place."""
    packages = ("diagnosis", "render", "model", "daemon", "query", "cli")
    files = [file for name in packages for file in (CHECKOUT / "rankwatch" / name).rglob("*.py")]
    return [
        (f"{file.relative_to(CHECKOUT)}:{node.lineno}", node)
        for file in files
        if file != TABLE
        for node in ast.walk(ast.parse(file.read_text()))
        if hasattr(node, "lineno")
    ]


def texts(values):
    return [node.value for node in values if isinstance(getattr(node, "value", None), str)]


def rows_of(page, heading):
    """The rows of that page's tables whose heading starts so, as lists of cells."""
    tables = re.findall(r"(?:^\|.*\n)+", (CHECKOUT / "docs" / page).read_text(), re.MULTILINE)
    lines = [
        line for table in tables if table.startswith(heading) for line in table.splitlines()[2:]
    ]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def ids(cell):
    return re.findall(r"`([\w.]+)`", cell)


def test_no_other_module_keeps_a_list_of_causes(nodes):
    # These are also a job's states.
    causes = CAUSES.keys() - {"running", "completed", "unknown"}
    lists = [
        place
        for place, node in nodes
        if isinstance(node, ast.Tuple | ast.List | ast.Set)
        and len(causes.intersection(texts(node.elts))) > 1
    ]
    assert lists == []


def test_every_cause_and_reason_in_the_code_has_a_row(nodes):
    topics = {reason.partition(".")[0] for reason in (*REASONS, *BY_REASON)} - {"python", "memory"}
    unknown = []
    for place, node in nodes:
        causes = []
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Verdict":
            causes = texts(node.args[:1])
        elif isinstance(node, ast.keyword) and node.arg == "cause":
            causes = texts([node.value])
        elif isinstance(node, ast.Compare) and getattr(node.left, "attr", None) == "cause":
            causes = texts(node.comparators)
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", None) == "cause":
            causes = texts([node.value])
        unknown += [(place, cause) for cause in causes if cause not in CAUSES]
        unknown += [
            (place, reason)
            for reason in texts([node])
            if "diagnosis/" in place or "legacy" in place
            if re.fullmatch(rf"({'|'.join(topics)})\.[a-z_]+", reason)
            if reason not in {*REASONS, *BY_REASON} and not meaning_of_reason(reason)[0]
        ]
    assert unknown == []


def test_manual_describes_every_cause_once():
    rows = rows_of("causes.md", "| Cause | What happened | How it is recognised |")
    assert Counter(cause for row in rows for cause in ids(row[0])) == Counter(CAUSES.keys())


def test_manual_has_the_retry_advice_of_every_cause():
    documented = [
        (cause, WORDS[retry], WORDS[avoid])
        for causes, retry, avoid in rows_of("report.md", "| Cause | A retry")
        for cause in ids(causes)
    ]
    assert Counter(documented) == Counter(
        (cause, CAUSES[cause].retry[0], CAUSES[cause].avoid_node[0])
        for cause in filter(is_failure, CAUSES)
    )


def test_manual_has_every_reason_with_its_retry_advice():
    documented = {
        reason: (*ids(cause), WORDS[retry], WORDS[avoid])
        for reasons, cause, _, retry, avoid in rows_of("report.md", "| Reason |")
        for reason in ids(reasons)
    }
    assert documented == {
        reason: (
            row.cause,
            (row.retry or CAUSES[row.cause].retry)[0],
            (row.avoid_node or CAUSES[row.cause].avoid_node)[0],
        )
        for reason, row in REASONS.items()
    }


@pytest.mark.parametrize(
    "newer",
    [{"cause": "sunspots", "reason": None}, {"reason": "python.new"}, {"reason": "gpu.xid_999"}],
)
def test_cause_or_reason_of_a_newer_daemon_is_shown_and_judged_like_unknown(newer):
    plain = diagnose(job_that_raised("NameError: x")).to_dict()
    assert (plain["retry_can_help"], plain["avoid_node"]) == (False, False)
    for finding in (plain["root_cause"], *plain["findings"]):
        finding.update(newer)
    report = with_retry_advice(Report.from_dict(plain))
    assert (report.retry_can_help, report.avoid_node) == (None, None)
    assert report.root_cause.to_dict().items() >= newer.items()
    assert "raised NameError: x" in render_answer(report)
    assert cause_info("sunspots") is CAUSES["unknown"]
