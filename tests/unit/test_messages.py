"""Messages: how the language is chosen, how they travel, and what a foreign source can do."""

import copy
import json
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.client import protocol
from rankwatch.model.errors import NotFound
from rankwatch.model.messages import Message, join, msg, sentence, with_source
from rankwatch.model.report import PastFailure
from rankwatch.model.text import duration, printable, rank_list
from rankwatch.render.language import language, translate
from rankwatch.render.layout import columns, wrap

VARIABLES = ("RANKWATCH_LANG", "LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")
ENGLISH, CHINESE = "The launcher run.py", "启动器 run.py"


def launcher(program="run.py"):
    return msg("The launcher {program}", program=program)


@pytest.fixture
def chinese(monkeypatch):
    monkeypatch.setenv("RANKWATCH_LANG", "zh_CN")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ENGLISH),
        *(({"RANKWATCH_LANG": each}, CHINESE) for each in ("zh_CN", "zh", "zh-CN", "zh_cn.utf8")),
        *(({"RANKWATCH_LANG": each}, ENGLISH) for each in ("en", "tlh", "zh_TW", "../zh_CN", " ")),
        ({"LANG": "zh_CN.UTF-8"}, CHINESE),
        ({"LANG": "zh_CN.UTF-8", "RANKWATCH_LANG": ""}, CHINESE),
        ({"LANG": "zh_CN.UTF-8", "RANKWATCH_LANG": "en"}, ENGLISH),
        ({"LANG": "zh_CN.UTF-8", "RANKWATCH_LANG": "fr"}, ENGLISH),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": "C", "LANGUAGE": "zh_CN"}, ENGLISH),
        ({"LANG": "en_US.UTF-8", "LC_MESSAGES": "zh_CN.UTF-8"}, CHINESE),
        ({"LANG": "de_DE.UTF-8", "LANGUAGE": "de:zh_CN"}, CHINESE),
        ({"LANG": "zh_CN.UTF-8", "LANGUAGE": "en_US:zh_CN"}, ENGLISH),
    ],
)
def test_choice_of_language(monkeypatch, variables, expected):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert translate(launcher()) == expected
    assert language() == ("en" if expected == ENGLISH else "zh-CN")


def test_english_needs_no_catalogue():
    code = (
        "import sys; from rankwatch.render.answer import wrap; from rankwatch.model.text import *;"
        "print(wrap(duration(3)), 'gettext' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['3.0 s'] False\n"


@pytest.mark.usefixtures("chinese")
def test_a_jobs_words_are_neither_translated_nor_filled_in():
    for words in ("the notebook's kernel", "{program} {0.__class__} %s \\1"):
        assert translate(launcher(words)) == f"启动器 {words}"
        assert translate(words) == words


@pytest.mark.usefixtures("chinese")
def test_escapes_stay_spelled_out_and_can_be_stored():
    shown = printable(launcher("\x1b[2J\udc80"))
    assert translate(shown) == "启动器 \\x1b[2J\\udc80"
    assert msgpack.unpackb(msgpack.packb(shown.source)) == shown.source
    assert "\x1b" not in translate(with_source(ENGLISH, launcher("\x1b[2J").source))


@pytest.mark.usefixtures("chinese")
def test_nested_and_joined_messages():
    text = join([sentence(rank_list([0, 1, 5])), duration(600)], msg(", "))
    assert (text, translate(text)) == ("Ranks 0-1, 5, 10 min", "Rank 0-1、5、10 分钟")
    assert translate(copy.deepcopy(text)) == translate(text)


@pytest.mark.usefixtures("chinese")
def test_message_of_another_release_stays_english_as_a_whole():
    assert translate(launcher(msg("an unheard-of one"))) == "The launcher an unheard-of one"


@pytest.mark.usefixtures("chinese")
def test_records_carry_messages_only_on_request():
    failure = PastFailure(None, 7, "unknown", launcher())
    assert type(failure.to_dict()["summary"]) is str and "messages" not in failure.to_dict()
    sent = json.loads(json.dumps(failure.to_dict(messages=True)))
    assert translate(PastFailure.from_dict(sent).summary) == CHINESE
    assert PastFailure.from_dict(sent) == failure


@pytest.mark.usefixtures("chinese")
@pytest.mark.parametrize(("messages", "expected"), [(True, CHINESE), (False, ENGLISH)])
def test_errors_of_the_daemon(messages, expected):
    reply = protocol.encode_error(NotFound(launcher()), messages)
    with pytest.raises(NotFound) as raised:
        protocol.decode_reply(reply[protocol.HEADER_SIZE :])
    assert translate(str(raised.value)) == expected
    assert isinstance(raised.value.args[0], Message) == messages


TEXTS = st.sampled_from(["", "program", "numbers", "The launcher {program}", "rank {numbers}"])
SOURCES = st.recursive(
    st.none() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=2),
)


@given(source=SOURCES)
def test_any_source_gives_a_short_text(source):
    plain = {"time": None, "pid": 1, "cause": "", "summary": "x", "messages": {"summary": source}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKWATCH_LANG", "zh_CN")
        assert len(translate(PastFailure.from_dict(plain).summary)) < 300


@pytest.mark.usefixtures("chinese")
def test_source_cannot_swell_or_nest_without_end():
    wide = deep = "x" * 100
    for _ in range(40):
        wide = [wide, ["", "", ""]]
    for _ in range(5000):
        deep = [None, deep]
    assert [translate(with_source("text", each)) for each in (wide, deep)] == ["text", "text"]


@pytest.mark.parametrize("width", range(20, 44))
def test_chinese_lines_break_between_words_and_keep_their_punctuation(width):
    text = "内存不足（OOM），达到了 500 MiB 的上限。请调用 init_process_group，或重试。"
    lines = wrap(text, width=width)
    assert max(map(columns, lines)) <= width
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert not any(line[0] in "，。）" or line[-1] == "（" for line in lines)
    assert any("init_process_group" in line for line in lines)
