"""Files in the encodings, and with the damage, that people's files have."""

import pytest

from rankwatch.cli.hosts.names import parse_hostfile
from rankwatch.model.errors import BadRequest
from rankwatch.render.layout import clip, columns, wrap
from rankwatch.sources.config import parse_settings
from support.logs import explain

MESSAGES = ["找不到数据集", "显存不足", "批大小必须能被 GPU 数整除"]
TRACEBACK = (
    "Traceback (most recent call last):\n"
    '  File "train.py", line 9, in <module>\n    main()\nValueError: {}\n'
)
BAR = "40%|████      | 4/10\n".encode()
FORMS = {
    "UTF-8": lambda text: BAR + text.encode(),
    "UTF-8 after a torn bar": lambda text: BAR[:6] + b"\n" + text.encode(),
    "UTF-8 before a torn bar": lambda text: text.encode() + BAR[:9],
    "UTF-8 after Latin-1": lambda text: "café\n".encode("cp1252") + text.encode(),
    "GBK": lambda text: text.encode("gbk"),
    "GBK after a torn line": lambda text: "开始".encode("gbk")[:3] + b"\n" + text.encode("gbk"),
    "GBK after a bar in UTF-8": lambda text: BAR + text.encode("gbk"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
}


@pytest.mark.parametrize("message", MESSAGES)
@pytest.mark.parametrize("form", FORMS)
def test_message_in_a_log_is_read(tmp_path, form, message):
    report = explain(tmp_path, FORMS[form](TRACEBACK.format(message)))
    assert report.root_cause.exception.message == message


@pytest.mark.parametrize(
    ("comment", "encoding"), [("für", "cp1252"), ("é", "cp1252"), ("节点", "gbk")]
)
def test_comment_in_another_encoding_does_no_harm(comment, encoding):
    first = f"# {comment}\n".encode(encoding)
    assert parse_hostfile(first + b"gpu01 slots=8\n", "f") == ["gpu01"]
    assert parse_settings(first + b"journal = false\n", "f").journal is False


def test_command_is_read_in_unicode_and_never_guessed():
    line = "on_event = 'echo für'"
    assert parse_settings(line.encode(), "f").on_event == "echo für"
    with pytest.raises(BadRequest, match="line 1: on_event cannot be"):
        parse_settings(line.encode("cp1252"), "f")


def test_wide_characters_are_never_cut_in_half():
    assert columns("a训练e\u0301") == 6
    assert clip("a训练训练训练", 7) == "a训..."
    assert wrap("a训练训练", width=4) == ["a训", "练训", "练"]
