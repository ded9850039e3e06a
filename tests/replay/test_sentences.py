"""Nothing is decided from rankwatch's own sentences, except for records that have no reason."""

import ast
import gzip
import itertools
import json

import pytest

from rankwatch.diagnosis import with_retry_advice
from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.nodes import Match, condense, merge
from rankwatch.diagnosis.nodes.node_report import NodeView
from rankwatch.model.bundle import Bundle
from rankwatch.model.nodes import Clock, NodeReport, NodeResult
from rankwatch.model.report import Report
from rankwatch.query.bundles import diagnose_bundle
from support import replays
from support.logs import SAMPLES, explain
from support.machine import CHECKOUT

SENTENCES = {"summary", "advice", "basis", "ruled_out", "missing"}
OF_A_GPU = {"meaning", "action"}
# They have every reason of Slurm's, and the nodes of a job that has two.
OLD_BUNDLES = sorted(CHECKOUT.glob("tests/compat/releases/*/bundles/*.json.gz"))


def scramble(value):
    """Leaves no word of a sentence, and keeps different ones different."""
    if isinstance(value, list):
        return list(map(scramble, value))
    return value and value.encode().hex()


def scrambled(plain):
    if isinstance(plain, list):
        return list(map(scrambled, plain))
    if not isinstance(plain, dict):
        return plain
    return {
        key: scramble(value) if key in SENTENCES | OF_A_GPU else scrambled(value)
        for key, value in plain.items()
    }


def without_reasons(plain):
    if isinstance(plain, list):
        return list(map(without_reasons, plain))
    if not isinstance(plain, dict):
        return plain
    dropped = "reason" if "cause" in plain else None
    return {key: without_reasons(value) for key, value in plain.items() if key != dropped}


def decisions(report):
    findings = [(one.id, one.cause, one.confidence, one.caused_by) for one in report.findings]
    root, stall = report.root_cause and report.root_cause.id, report.job.stall
    return root, stall and stall.cause, report.retry_can_help, report.avoid_node, findings


@pytest.fixture(scope="module")
def bundles():
    old = [json.loads(gzip.decompress(file.read_bytes())) for file in OLD_BUNDLES]
    return [*map(Bundle.from_dict, old), *map(replays.bundle, replays.names())]


def diagnose_all(bundles, folder):
    logged = (explain(folder, file.read_bytes()) for file in sorted(SAMPLES.glob("*.log")))
    return [*map(diagnose_bundle, bundles), *filter(None, logged)]


@pytest.fixture(scope="module")
def reports(bundles, tmp_path_factory):
    return diagnose_all(bundles, tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def one_of_each(reports):
    """A watched job for each kind of root cause that a merge tells apart by more than its cause."""
    kinds = {
        (root.cause, root.reason): report
        for report in reports
        if (root := report.root_cause) and report.tier
        if root.cause in ("scheduler", "peer_lost", "exit_status", "segfault")
    }
    return list(kinds.values())


def merged(*parts):
    views = [
        NodeView(
            part, f"gpu{index}", NodeResult(f"gpu{index}", clock=Clock(0, 0)), part.job.started
        )
        for index, part in enumerate(parts)
    ]
    return merge(Match(views[0], views, []), [])


def merges(reports, received=lambda part: part):
    parts = [received(condense(report, "host")) for report in reports]
    return [decisions(merged(*pair)) for pair in itertools.combinations(parts, 2)]


@pytest.mark.slow
def test_rewording_every_verdict_changes_no_diagnosis(bundles, reports, tmp_path, monkeypatch):
    def reword(verdict, name, value):
        vars(verdict)[name] = scramble(value) if name in SENTENCES else value

    monkeypatch.setattr(Verdict, "__setattr__", reword)
    reworded = diagnose_all(bundles, tmp_path)
    assert not any(" was killed " in one.summary for report in reworded for one in report.findings)
    assert list(map(decisions, reworded)) == list(map(decisions, reports))


@pytest.mark.slow
def test_rewording_a_report_changes_no_retry_advice(reports):
    reworded = (Report.from_dict(scrambled(report.to_dict())) for report in reports)
    assert [decisions(with_retry_advice(one)) for one in reworded] == list(map(decisions, reports))


def test_rewording_the_reports_of_nodes_changes_no_merged_root_cause(one_of_each):
    assert {"slurm.node_failure", "peer.other_node"} <= {
        report.root_cause.reason for report in one_of_each
    }
    reworded = [Report.from_dict(scrambled(report.to_dict())) for report in one_of_each]
    assert merges(reworded) == merges(one_of_each)


def test_old_report_gets_its_reason_and_retry_advice_from_its_words(reports):
    for report in reports:
        old = Report.from_dict(without_reasons(report.to_dict()))
        assert decisions(with_retry_advice(old)) == decisions(report)
        root = report.root_cause
        if root and root.cause in ("scheduler", "killed_by_process", "gpu_fault"):
            assert old.root_cause.reason == root.reason


def test_old_nodes_are_merged_like_new_ones(one_of_each):
    def from_an_old_node(part):
        plain = without_reasons(part.to_dict())
        plain["in_full"] = [
            [key, json.dumps(without_reasons(json.loads(text)))] for key, text in plain["in_full"]
        ]
        return NodeReport.from_dict(plain)

    assert merges(one_of_each, from_an_old_node) == merges(one_of_each)


def test_only_the_legacy_module_searches_or_cuts_a_summary():
    def is_summary(node):
        return isinstance(node, ast.Attribute) and node.attr == "summary"

    def looks_inside(node):
        if isinstance(node, ast.Compare):
            return any(map(is_summary, [node.left, *node.comparators]))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
            "search",
            "match",
            "sub",
        ):
            return any(map(is_summary, node.args))
        return isinstance(node, ast.Attribute | ast.Subscript) and is_summary(node.value)

    readers = {
        file.name
        for file in (CHECKOUT / "rankwatch").rglob("*.py")
        if ".summary" in (source := file.read_text())
        if any(map(looks_inside, ast.walk(ast.parse(source))))
    }
    assert readers == {"legacy.py"}
