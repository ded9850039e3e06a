"""Translates messages into the reader's language, with the gettext catalogues in `locales`."""

from __future__ import annotations

import os
import re
from functools import lru_cache

from rankwatch.model.messages import Message
from rankwatch.model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gettext import NullTranslations
    from typing import Any

LOCALES = os.path.join(os.path.dirname(os.path.dirname(__file__)), "locales")
DOMAIN = "rankwatch"
_ENGLISH = ("", "c", "posix", "en")
_PLACEHOLDER = r"\{(\w+)\}"
_HAN, _PUNCTUATION = "[\u4e00-\u9fff]", "[\u3001-\u303f\uff01-\uff60]"
_WITHOUT_SPACE = rf"{_HAN}\|{_HAN}|{_PUNCTUATION}\|\S|\S\|{_PUNCTUATION}"
_WITH_SPACE = rf"{_HAN}\|[0-9A-Za-z/]|[0-9A-Za-z%]\|{_HAN}"
# A source can come from anybody's bundle, and nested templates could make it swell.
_GROWTH, _SLACK = 4, 200


def translate(text: str) -> str:
    """Return a message in the reader's language, and any other text as it is.

    A message stays English if the catalogue lacks any part of it, as it can for another release's.
    """
    if type(text) is not Message:
        return text
    translated = str.__str__(text)
    if found := catalogue():
        try:  # noqa: SIM105 (contextlib takes a while to import)
            translated = _filled(text.source, found, _GROWTH * len(text) + _SLACK)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            pass
    return printable(translated) if text.isprintable() else translated


def language() -> str:
    """Return the tag of the language that messages are shown in, such as "en" or "zh-CN"."""
    found = catalogue()
    return found.info()["language"].replace("_", "-") if found else "en"


def catalogue() -> NullTranslations | None:
    """Return that of RANKWATCH_LANG or else of the locale; None for English."""
    read = os.environ.get
    if not (wanted := read("RANKWATCH_LANG")):
        wanted = read("LC_ALL") or read("LC_MESSAGES") or read("LANG") or "C"
        if wanted not in ("C", "POSIX"):  # as in GNU gettext
            wanted = read("LANGUAGE") or wanted
    return _catalogue_for(wanted)


@lru_cache
def _catalogue_for(wanted: str) -> NullTranslations | None:
    for name in wanted.strip().replace("-", "_").split(":"):
        if name.partition(".")[0].partition("_")[0].lower() in _ENGLISH:
            break
        import gettext  # late, since `why` has to start fast

        class Untranslated(gettext.NullTranslations):
            def gettext(self, message: str) -> str:
                raise LookupError(message)

            def ngettext(self, msgid1: str, msgid2: str, n: int) -> str:
                raise LookupError(msgid1)

        if file := gettext.find(DOMAIN, LOCALES, [name]):
            with open(file, "rb") as content:
                found = gettext.GNUTranslations(content)
            found.add_fallback(Untranslated())
            return found
    return None


def _filled(source: Any, found: NullTranslations, limit: int) -> str:
    if isinstance(source, str):
        return source
    template, values, *count = source
    if template is None:
        text = _filled(values, found, limit)
        return text[:1].upper() + text[1:]
    if isinstance(values, list):
        separator = _filled(template, found, limit)
        parts = [_filled(part, found, limit) for part in values]
        pieces = [piece for part in parts for piece in (separator, part)]
        return _joined(pieces[1:], limit)
    if not template:  # under which a catalogue keeps its header
        raise LookupError
    template = found.ngettext(template, template, *count) if count else found.gettext(template)
    shown = {name: _filled(value, found, limit) for name, value in values.items()}
    pieces = re.split(_PLACEHOLDER, template) if shown else [template]
    pieces[1::2] = [shown[name] for name in pieces[1::2]]
    return _joined(pieces, limit)


def _joined(pieces: list[str], limit: int) -> str:
    """Join them, with a space between Chinese and Latin text but none within Chinese.

    A translator cannot know which of the two a value begins or ends with.
    """
    if sum(map(len, pieces)) > limit:
        raise ValueError("the translation is far longer than its message")
    text = ""
    for piece in pieces:
        ends = text[-2:].removesuffix(" ")[-1:] + "|" + piece[:2].removeprefix(" ")[:1]
        if re.fullmatch(_WITHOUT_SPACE, ends):
            text, piece = text.removesuffix(" "), piece.removeprefix(" ")
        elif re.fullmatch(_WITH_SPACE, f"{text[-1:]}|{piece[:1]}"):
            text += " "
        text += piece
    return text
