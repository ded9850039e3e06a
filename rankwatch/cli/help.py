"""argparse's own words as messages, and its help in the reader's language."""

import argparse
import re
import sys
from typing import Any

from rankwatch.model.messages import msg
from rankwatch.render.language import translate
from rankwatch.render.layout import WIDTH, columns, wrap

# Each equals argparse's text, which finds it. Another Python's wording stays English.
_OWN_WORDS: dict[str, str] = {
    text: text
    for text in (
        msg("positional arguments"),
        msg("options"),
        msg("show this help message and exit"),
        msg("show program's version number and exit"),
        msg("expected one argument"),
        msg("expected at least one argument"),
    )
}


class TranslatingFormatter(argparse.HelpFormatter):
    """Also wraps by columns, where argparse counts characters."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=WIDTH)

    def start_section(self, heading: str | None) -> None:
        super().start_section(heading and _translated(heading))

    def _format_usage(self, usage: Any, actions: Any, groups: Any, prefix: str | None) -> str:
        prefix = translate(msg("usage: "))
        indent = " " * columns(prefix)
        return prefix + super()._format_usage(usage, actions, groups, indent).removeprefix(indent)

    def _get_help_string(self, action: argparse.Action) -> str:
        return _translated(action.help or "")

    def _split_lines(self, text: str, width: int) -> list[str]:
        return wrap(text, width=width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(wrap(text, indent, width=width))


def usage_error(text: str) -> str:
    """Returns what argparse passes to `error` as a message, if it is a common one."""
    # Our own messages are still whole only in the exception that it is handling.
    error = sys.exc_info()[1]
    if isinstance(error, argparse.ArgumentError) and error.argument_name:
        problem = _problem(error.message)
        return msg("argument {name}: {problem}", name=error.argument_name, problem=problem)
    return _problem(text)


def _problem(text: str) -> str:
    if found := re.fullmatch(r"the following arguments are required: (.*)", text):
        return msg("the following arguments are required: {names}", names=found[1])
    if found := re.fullmatch(r"unrecognized arguments: (.*)", text):
        return msg("unrecognized arguments: {words}", words=found[1])
    if found := re.fullmatch(r"invalid choice: (.*) \(choose from (.*)\)", text):
        return msg(
            "invalid choice: {word} (choose from {choices})", word=found[1], choices=found[2]
        )
    if found := re.fullmatch(r"not allowed with argument (.*)", text):
        return msg("not allowed with argument {name}", name=found[1])
    if found := re.fullmatch(r"ignored explicit argument (.*)", text):
        return msg("takes no value, but got {word}", word=found[1])
    return _OWN_WORDS.get(text, text)


def _translated(text: str) -> str:
    return translate(_OWN_WORDS.get(text, text))
