"""A node's finished sentences, fitted to a reader on another node."""

import pytest

from rankwatch.model.legacy import name_this_node, with_node
from rankwatch.model.messages import msg, with_source
from rankwatch.model.text import name_pid
from rankwatch.render.language import translate

WHO = msg("{name} ({details})", name="train.py", details=name_pid(42))
SUMMARY = msg(
    "{process} failed after {worker} ({pid}) died.", process=WHO, worker="ffmpeg", pid=name_pid(421)
)
ADVICE = msg("A rank on this node being killed, by a process or by the OOM killer.")


def nested(wrap):
    source = name_pid(42).source
    for _ in range(20_000):
        source = wrap(source)
    return source


BAD_SOURCES = {
    "null": None,
    "a number": 7,
    "empty": [],
    "no values": ["pid {pid}"],
    "a missing value": ["pid {pid}", {"other": "x"}],
    "wrong types": [7, {"pid": None}, "many"],
    "a mapping": {"pid": [[], {}]},
    "an unknown template": ["from a later release {pid}", {"pid": name_pid(42).source}],
    "deep lists": nested(lambda inner: [None, inner]),
    "deep values": nested(lambda inner: ["pid {pid}", {"pid": inner}]),
}


@pytest.fixture(autouse=True)
def in_chinese(monkeypatch):
    monkeypatch.setenv("RANKWATCH_LANG", "zh_CN")


def test_node_is_named_beside_the_pid():
    placed = with_node(SUMMARY, 42, "gpu7")
    assert placed == "train.py (pid 42 on gpu7) failed after ffmpeg (pid 421) died."
    assert "（gpu7 上的 pid 42）" in translate(placed)
    assert translate(placed).replace("gpu7 上的 ", "", 1) == translate(SUMMARY)
    assert "gpu7" not in translate(SUMMARY)


@pytest.mark.parametrize("pid", [None, 4])
def test_summary_without_the_pid_begins_with_the_node(pid):
    placed = with_node(SUMMARY, pid, "gpu7")
    assert placed == f"On gpu7: {SUMMARY}"
    assert translate(placed) == f"在 gpu7 上：{translate(SUMMARY)}"


def test_translation_begins_with_the_node_if_the_pid_is_plain_text():
    summary = msg("{name} ({details})", name="train.py", details="pid 42")
    placed = with_node(summary, 42, "gpu7")
    assert placed == "train.py (pid 42 on gpu7)"
    assert translate(placed) == f"在 gpu7 上：{translate(summary)}"


def test_this_node_is_named():
    named, other = name_this_node([ADVICE, SUMMARY], "gpu7")
    assert named == "A rank on gpu7 being killed, by a process or by the OOM killer."
    assert translate(named) == f"在 gpu7 上：{translate(ADVICE)}"
    assert "killed" not in translate(named)
    assert other is SUMMARY


def test_sentences_of_an_old_node_stay_english_and_name_it():
    assert translate(with_node("A (pid 42) died.", 42, "gpu7")) == "A (pid 42 on gpu7) died."
    assert list(map(translate, name_this_node(["Check this node."], "gpu7"))) == ["Check gpu7."]


@pytest.mark.parametrize("name", BAD_SOURCES)
def test_bad_source_raises_nothing_and_the_node_is_still_named(name):
    text = with_source("A (pid 42) died on this node.", BAD_SOURCES[name])
    results = {
        "A (pid 42 on gpu7) died on this node.": with_node(text, 42, "gpu7"),
        "On gpu7: A (pid 42) died on this node.": with_node(text, None, "gpu7"),
        "A (pid 42) died on gpu7.": name_this_node([text], "gpu7")[0],
    }
    for english, result in results.items():
        assert result == translate(result) == english
