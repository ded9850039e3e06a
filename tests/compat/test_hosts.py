"""`why --hosts` between today's code and a release's, in both directions."""

import io
import json
import os
import sys

import pytest

from compat.recordings import SENTENCES, differences
from rankwatch.cli import main
from rankwatch.cli.hosts import ssh
from rankwatch.cli.hosts.exchange import Exchange, encode

# A 511e607 node that asks has no `reason` to go by. It searches the root cause's sentences for
# these, to choose the root among the nodes, to advise on a retry, and to put in the node's name.
SUMMARY_ENDS = {
    "slurm-preempted": "was preempted.",
    "slurm-requeued": "was requeued.",
    "slurm-node-failure": "lost one of its nodes.",
    "slurm-time-limit": "time limit.",
    "slurm-cancelled": "was cancelled.",
    "killed-by-its-child": "a part of the job itself.",
}
PHRASES = [
    ("slurm-task-failure", "summary", "had a task fail"),
    ("peer-on-another-node", "summary", "a peer on another node"),
    ("peer-on-another-node", "ruled_out", "this node"),
    ("exit-with-ranks-elsewhere", "missing", "on other nodes"),
]
# They come from comparing the clocks.
_TIMES = frozenset({"time", "since", "started", "clock_offset", "clock_uncertainty"})


def content_of(line):
    """With the JSON texts inside a reply parsed too, so that they may gain keys."""
    message = json.loads(line.split(" ", 2)[2])
    for part in message.get("parts", ()):
        part["stacks"] = list(map(json.loads, part["stacks"]))
        part["in_full"] = {key: json.loads(text) for key, text in part["in_full"]}
    return message


def replaying(exchanges):
    """Stands in for ssh.ask: each node says what it said then, and must be asked the same."""

    def ask(names, question, timeout):
        results = []
        for name in names:
            recorded = next(exchange for exchange in exchanges if exchange["node"] == name)
            exchanges.remove(recorded)
            exchange, sent = Exchange(name, encode(question)), b""
            now = int(recorded["received"][1].split()[2])
            for line in recorded["received"]:
                sent += exchange.hear(f"{line}\n".encode(), now)
            *readings, asked = sent.decode().splitlines()
            assert readings == recorded["sent"][:-1]
            assert differences(content_of(recorded["sent"][-1]), content_of(asked), _TIMES) == []
            results.append(exchange.outcome(0, timeout))
        return results

    return ask


def test_replies_of_old_nodes_merge_into_the_same_report(release, command, monkeypatch):
    for session in release.load("hosts.json.gz"):
        exchanges = session.pop("exchanges")
        monkeypatch.setattr(ssh, "ask", replaying(exchanges))
        today = command(*session.pop("arguments"))
        assert (differences(session, today, SENTENCES | _TIMES), exchanges) == ([], [])
        assert today["status"] or today["output"]["root_cause"]["host"] == "gpu03"


@pytest.mark.usefixtures("as_root", "command")
def test_questions_of_an_old_node_get_the_same_replies(release, tmp_path, monkeypatch, capsys):
    exchanges = [one for session in release.load("hosts.json.gz") for one in session["exchanges"]]
    for exchange in exchanges:
        release.unpack_store(exchange["node"], tmp_path)
        uname = os.uname_result(["Linux", exchange["node"], "", "", "x86_64"])
        monkeypatch.setattr(os, "uname", lambda uname=uname: uname)
        asked = "".join(f"{line}\n" for line in exchange["sent"]).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(asked)))
        assert main(["why", "--hosts=:reply"]) == 0

        said, recorded = capsys.readouterr().out.splitlines(), exchange["received"]
        assert [line.split()[:2] for line in said] == [line.split()[:2] for line in recorded]
        reply, expected = content_of(said[-1]), content_of(recorded[-1])
        expected["time"] = reply["time"]
        assert differences(expected, reply, {"addresses", "message"}) == []


@pytest.fixture
def root_cause_of(release, command):
    def diagnose(name):
        path = release.folder / f"bundles/{name}.json.gz"
        return command("why", "--bundle", path, "--json")["output"]["root_cause"]

    return diagnose


@pytest.mark.parametrize(("name", "end"), SUMMARY_ENDS.items())
def test_summary_ends_as_old_nodes_expect(root_cause_of, name, end):
    root = root_cause_of(name)
    assert root["summary"].endswith(end)
    assert f"pid {root['pid']})" in root["summary"]


@pytest.mark.parametrize(("name", "field", "phrase"), PHRASES)
def test_sentence_has_the_phrase_that_old_nodes_search_for(root_cause_of, name, field, phrase):
    assert phrase in str(root_cause_of(name)[field])


def test_summary_of_a_gpu_fault_has_the_meaning_of_its_xid(root_cause_of):
    root = root_cause_of("gpu-fault")
    (error,) = root["gpus"][0]["errors"]
    assert error["meaning"] in root["summary"]
