"""The help of every command, in Chinese."""

import argparse

import pytest

from rankwatch.cli import main
from rankwatch.cli.arguments import grammar
from rankwatch.render.layout import columns

ARGPARSE_WORDS = (
    "usage:",
    "positional arguments",
    "optional arguments",
    "options:",
    "show this help message",
    "show program's version",
)


def commands(parser, words=()):
    yield words
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from commands(inner, (*words, name))


COMMANDS = list(commands(grammar()[0]))


def test_nested_commands_are_found():
    assert {(), ("why",), ("fleet", "init")} <= set(COMMANDS)


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: " ".join(["rankwatch", *words]))
def test_help_fits_and_has_no_english_heading(words, monkeypatch, capsys):
    monkeypatch.setenv("RANKWATCH_LANG", "zh_CN")
    with pytest.raises(SystemExit) as stopped:
        main([*words, "--help"])
    text = capsys.readouterr().out
    assert stopped.value.code == 0
    assert text.startswith("用法：rankwatch") and "\n选项" in text
    assert [line for line in text.splitlines() if columns(line) > 80] == []
    assert [each for each in ARGPARSE_WORDS if each in text] == []
