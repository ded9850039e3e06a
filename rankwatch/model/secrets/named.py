"""Finds the values of names such as `password` and `HF_TOKEN`, in any layout.

Training code says "key" and "token" all the time. So the less sure the name or the layout, the
more the value itself has to look like a secret.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.model.secrets.patterns import Spans, compiled, lowered
from rankwatch.model.secrets.randomness import is_path, looks_generated

# The shortest generated run that makes a value secret.
ANY_VALUE, _SHORT_RUN, LONG_RUN = 0, 1, 8

_WORD = (
    r"(token|secret|pass(?:word|wd|phrase|code)?|pwd|pw|credential|cred|key|auth(?:orization)?)"
    r"(s?)(?:(?<=key|ret)[-_]id\b)?"
)
_PASSWORDS = ("password", "passwd", "passphrase", "passcode", "secret", "credential", "pwd")
_FURTHER_WORDS = r"(?:[-_]?\d|[-_][A-Za-z]|(?<=[a-z])[A-Z])[\w-]{0,24}|(?![A-Za-z])"
_NOT_THE_SECRET = r"file|path|dir|name|ur[il]|type|sha|digest"
_SERVICES = "api|access|auth|secret|private|client|app|account|bearer|refresh|session|master|admin"
_SERVICES += "|license|signing|encryption|db|pg|hf|hub|wandb|openai|aws|github|gh|bot|slack|ssh"
# What comes before the word: one that makes it sure, unlikely, or no secret at all.
_SURE_BEFORE = rf"(?:{_SERVICES})[-_. ]?$"
_OF_A_MODEL = "pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|image|first|next|last|per|max"
_MODEL_BEFORE = rf"(?<![a-z])(?:{_OF_A_MODEL}|forward|backward)[-_ ]$"
_HARMLESS_BEFORE = r"(?:cache|public)[-_ ]$"
_ESCAPE_BEFORE = r"(?:\\[nrt]|%[0-9a-f]{2}|[\d\[]m)$"
_LOOK_BACK = 12
_FLAG_BEFORE = r"""(?<![^\s"'\[])--?(?:\w[\w.-]*)?$"""

_QUOTE = r"""(?:\\{0,3}["'`])"""
_THEN_ITS_VALUE = rf"""{_QUOTE}?,?\s{{1,64}}{_QUOTE}?[Vv]alue{_QUOTE}?(?:=|: ?)"""
_LAYOUT = (
    # As in a shell, JSON, a subscript, an annotated default, XML, and tables with dots or lines.
    rf"(?:(?P<assigned>{_THEN_ITS_VALUE}|{_QUOTE}?\]?[ \t]{{0,128}}"
    r"(?:=>|:=|[!=]=?=|=|->|:(?: \w{1,16} =)?|\uff1a|%3[Dd]"
    r"|(?<= )(?:\.{3,128}|[|│┃](?= ))|(?<! )>))"
    rf"|{_QUOTE},|(?:{_QUOTE}|\))?(?: (?:is|was|to|as|provided)\b:?|,|(?=[ \t(])))"
    r"[ \t]{0,128}"
)
_BARE = r"""[^\s"',;&]"""
_VALUE = (
    r"""[bru@]?"[^"\n]*"?|[bru]?'[^'\n]*'?|\\{1,3}"[^"\n]*"?"""
    rf"|\w{{0,32}}[(\[][^)\]\n]{{0,1024}}[)\]]?{_BARE}*|{_BARE}+"
)
_NO_VALUE = r"(?i)\W{0,4}(?:none|null|true|false|\d{1,3}|<[\w|/]+>|\$\{?[A-Z_]+\}?|)\W{0,4}"
_NEXT_IN_A_LIST = r"[, ] ?([\w+/=.-]+)"
# Source code, as in token=args.hub_token.
_PASSED_ON = r"""(?:token|[a-z_.]+\.(?:[a-z_]*(?:token|key|password)|get\(["']\w+["']\)))\)*"""
_MOST_JUDGED = 128
# As in YAML and in a list with an item on each line, after any prefix that a launcher adds.
_ON_THE_NEXT_LINE = (
    r"""(?:["']?[:,=]?(?: [|>\[\\]-?)?)\n(?:[^\n]{0,64}?[\]):](?= ))??[ \t]{0,64}"""
    r"""(?:- |"?value"?: )?["']?([\w+/=.~!@#$%^&*-]{8,512})["']?,?(?: \\)?(?![^\n])"""
)


class Name(NamedTuple):
    end: int
    needs: int  # of its value, where the layout leaves no doubt that it is one
    is_plural: bool
    is_flag: bool


def names_in(text: str, lower: str) -> Iterator[Name]:
    for word in compiled(_WORD).finditer(lower):
        rest = compiled(_FURTHER_WORDS).match(text, word.end())
        if rest and (needs := _needs(text, word, rest[0])) is not None:
            start = word.start()
            since = max(start - 64, 0)
            is_flag = "-" in text[since:start] and compiled(_FLAG_BEFORE).search(text, since, start)
            # As a setting, only a key is often something else: --input_key, sorted(key=len).
            is_setting = is_flag or text.startswith("=", word.end())
            is_alone = text.endswith(("--", "?", "&"), 0, start)
            if needs == _SHORT_RUN and is_setting and (word[1] != "key" or is_alone):
                needs = ANY_VALUE
            yield Name(rest.end(), needs, bool(word[2]), bool(is_flag))


def _needs(text: str, word: re.Match[str], rest: str) -> int | None:
    start = word.start()
    before = word.string[max(start - _LOOK_BACK, 0) : start]
    if compiled(_HARMLESS_BEFORE).search(before):
        return None
    if rest:
        return None if compiled(_NOT_THE_SECRET).search(rest.lower()) else LONG_RUN
    if compiled(_MODEL_BEFORE).search(before):
        return LONG_RUN
    if word[1] in _PASSWORDS or compiled(_SURE_BEFORE).search(before):
        return LONG_RUN if word[2] and word[1] == "token" else ANY_VALUE
    is_inside = before[-1:].isalpha() and not (text[start - 1].islower() and text[start].isupper())
    if word[2] or (is_inside and not compiled(_ESCAPE_BEFORE).search(before)):
        return LONG_RUN
    is_variable = text[start : word.end()].isupper() and before.endswith("_")
    return ANY_VALUE if is_variable else _SHORT_RUN


def option_in(argument: str) -> Name | None:
    """Return the name that an argument such as `--token` or `db.password=x` begins with."""
    head = argument[:256].partition("=")[0]
    names = names_in(head, lowered(head)) if " " not in head else ()
    return next((name for name in names if name.end == len(head)), None)


def is_secret(value: str, needs: int) -> bool:
    value = value[:_MOST_JUDGED]
    if compiled(_NO_VALUE).fullmatch(value) or is_path(value.strip("\"'")):
        return False
    return needs == ANY_VALUE or looks_generated(value, needs)


def find_named_values(text: str, lower: str) -> Spans:
    done = 0
    for name in names_in(text, lower):
        layout = name.end > done and compiled(_LAYOUT).match(text, name.end)
        if not layout:
            continue
        start = layout.end()
        head = compiled(_VALUE).match(text, start, start + _MOST_JUDGED)
        if not head:
            continue
        if compiled(_PASSED_ON).fullmatch(head[0]):
            continue
        if layout["assigned"]:
            needs = name.needs
        elif head[0].lstrip("\"'").startswith("--"):
            continue
        else:
            needs = name.needs if name.is_flag else LONG_RUN
        if is_secret(head[0], needs) and (value := compiled(_VALUE).match(text, start)):
            yield value.span()
            done = value.end()
            while name.is_plural and (item := compiled(_NEXT_IN_A_LIST).match(text, done)):
                if not is_secret(item[1], LONG_RUN):
                    break
                yield item.span(1)
                done = item.end()


def find_values_below_their_names(text: str, lower: str) -> Spans:
    for word in compiled(_WORD + r"(?=[^\n\w]{0,6}\n)").finditer(lower):
        value = compiled(_ON_THE_NEXT_LINE).match(text, word.end())
        if value and _needs(text, word, "") is not None and is_secret(value[1], LONG_RUN):
            yield value.span(1)
