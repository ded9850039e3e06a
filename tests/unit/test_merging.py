"""Merges the reports of one real crash, moved to other nodes and other times."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.cli.hosts.exchange import REPLY, Exchange, line
from rankwatch.diagnosis.nodes import condense, find_job, merge
from rankwatch.diagnosis.nodes.node_report import corrected
from rankwatch.model.nodes import NO_RANKWATCH, SILENT, Clock, NodeResult, Reply
from rankwatch.model.report import Report
from rankwatch.render.answer import render_answer


@pytest.fixture(scope="module")
def real():
    """The texts of the reports of a node that lost its peer, and of the one that crashed.

    Each is `run --report` of `launch_node.py NODE 2 1 ADDRESS python rank.py segfault`.
    """
    folder = Path(__file__).with_name("two_nodes")
    return {name: (folder / f"{name}.json").read_text() for name in ("lost", "crashed")}


def node(text, number, of, later=0.0, uncertainty=0.001, job=None, **root):
    """That report as node `number`'s, with all that it saw `later`, and its root cause changed."""

    def move(record):
        for key, value in record.items():
            if key in ("time", "started") and value:
                record[key] = corrected(value, -later)
            elif key in ("id", "caused_by") and isinstance(value, str):
                record[key] = f"{value}{number}"
            elif key == "rank" and value is not None:
                record[key] = number
        return record

    report, name = Report.from_dict(json.loads(text, object_hook=move)), f"gpu{number:04}"
    report.job = report.job.replace(**{"world_size": of, "rendezvous": "gpu0000:1", **(job or {})})
    for finding in (report.root_cause, report.finding(report.root_cause.id)):
        vars(finding).update(root)
    asked_at = corrected(report.root_cause.time, -10)
    reply = Reply(name, asked_at, parts=[condense(report, name)])
    return NodeResult(name, reply, Clock(0.0, uncertainty))


def merged(*heard):
    report = merge(find_job(list(heard)), list(heard))
    lines = render_answer(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80, "\n".join(lines)
    assert all(each.isprintable() for each in lines)
    return report, " ".join(" ".join(lines).split())


def began_earlier(text, seconds):
    return {"started": corrected(json.loads(text)["job"]["started"], seconds)}


def test_lost_peer_never_beats_a_cause_whatever_the_clocks_say(real):
    crashed = node(real["crashed"], 1, 2, later=5, job=began_earlier(real["crashed"], 9))
    report, _ = merged(node(real["lost"], 0, 2), crashed)
    assert (report.root_cause.cause, report.root_cause.confidence) == ("segfault", "observed")
    assert report.findings[0].id == report.root_cause.id
    assert [each.caused_by for each in report.findings if each.rank == 0] == [report.root_cause.id]


def test_kill_long_after_the_loss_is_the_cleaning_up(real):
    early = began_earlier(real["crashed"], 9)
    killed = node(real["crashed"], 1, 3, later=600, job=early, cause="killed_by_process")
    report, _ = merged(node(real["lost"], 0, 3), killed, NodeResult("gpu0002", state=SILENT))
    assert (report.root_cause.host, report.root_cause.rank) == ("gpu0002", 2)


@pytest.mark.parametrize(("uncertainty", "confidence"), [(0.001, "observed"), (0.1, "inferred")])
def test_two_causes_are_ordered_only_beyond_the_uncertainty(real, uncertainty, confidence):
    early = began_earlier(real["crashed"], 9)
    second = node(real["crashed"], 0, 2, 0.05, uncertainty, early, cause="cuda_oom")
    report, text = merged(second, node(real["crashed"], 1, 2, job=early))
    assert (report.root_cause.cause, report.root_cause.confidence) == ("segfault", confidence)
    assert ("Whether this came first (the clocks may differ by" in text) == (
        confidence == "inferred"
    )


@pytest.mark.parametrize(
    "differs",
    [
        {"later": -30},
        {"job": {"rendezvous": "gpu0000:2"}},
        {"job": {"rendezvous": "another:1"}},
        {"job": {"user": "bob"}},
        {"job": {"program": "other.py"}},
        {"job": {"world_size": 3}},
    ],
)
def test_other_job_is_not_merged(real, differs):
    report, _ = merged(node(real["lost"], 0, 2), node(real["crashed"], 1, 2, **differs))
    assert (report.root_cause.cause, report.missing_ranks) == ("peer_lost", [1])


def test_silent_node_is_no_suspect_if_another_may_hold_the_ranks(real):
    others = NodeResult("gpu0001", state=NO_RANKWATCH), NodeResult("gpu0002", state=SILENT)
    report, text = merged(node(real["lost"], 0, 2), *others)
    assert report.root_cause.cause == "peer_lost"
    assert not any(each.suspect for each in report.nodes)
    assert "What happened to rank 1, perhaps on gpu[0001-0002]." in text


def test_many_nodes_fit_the_screen(real):
    def one(number):
        if number % 50 == 7:
            state = ["silent", "ssh_failed", "no_rankwatch", "bad_reply"][number // 50 % 4]
            return NodeResult(f"gpu{number:04}", state=state, reason=f"reason {number} " * 9)
        return node(real["crashed" if number == 1300 else "lost"], number, 2048)

    report, text = merged(*map(one, range(2048)))
    assert (report.root_cause.rank, len(report.missing_ranks)) == (1300, 41)
    assert "gpu[0007,0207," in text


@given(st.data())
def test_damaged_reply_is_refused_or_merged(real, data):
    plain = node(real["crashed"], 1, 2).reply.to_dict()
    part = plain["parts"][0]
    record = data.draw(st.sampled_from([plain, part, part["job"], *part["briefs"]]))
    key = data.draw(st.sampled_from([*record, "from_a_later_release"]))
    record[key] = data.draw(st.sampled_from([None, "", "\x1b[2J{}", -1, 1 << 70, [], [[]], {}]))
    exchange = Exchange("gpu0001", b"")
    exchange.hear(line(REPLY, json.dumps(plain).encode()), 0)
    heard = exchange.outcome(0, 1)
    assert heard.reply or (heard.state == "bad_reply" and key != "from_a_later_release")
    assert merged(node(real["lost"], 0, 2), heard)[0].findings
