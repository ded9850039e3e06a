"""Undoes what terminals, editors and log collectors do to output."""

import json
import re

# Each begins with a literal, which keeps the search fast. The escape is often lost or spelled out.
_ESCAPE_SPELLINGS = ("\\x1b[", "\\u001b[", "\\033[", "#033[", "^[[", "\u241b[", "\ufffd[")
_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\(B)")
_BARE_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,6}m(?!s|in)")
_JSON_RECORD = re.compile(
    r'\{"(?:[^\n{]{0,400}?")?(?:log|message|MESSAGE|textPayload)": ?("(?:[^"\\\n]|\\.){0,20000}")'
    r"[^\n]{0,2000}"
)
_PLAIN = {
    "\r\n": "\n",
    "\r": "\n",
    "\0": "",
    "\ufeff": "",
    "\u200b": "",
    "\xa0": " ",
    "\u201c": '"',
    "\u201d": '"',
    "\u2018": "'",
    "\u2019": "'",
    "\u2212": "-",
}


def clean(raw: bytes) -> str:
    text = _JSON_RECORD.sub(_unwrap, _decode(raw))
    for spelling in _ESCAPE_SPELLINGS:
        if spelling[0] in text:
            text = text.replace(spelling, "\x1b[")
    text = _BARE_COLOUR.sub("", _CONTROL.sub("", text))
    for odd, plain in _PLAIN.items():
        if odd[0] in text:
            text = text.replace(odd, plain)
    return text


def _decode(raw: bytes) -> str:
    """A few bad bytes are a torn progress bar. Where most are bad, it is a Chinese locale's GBK."""
    text = raw.decode(errors="replace")
    bad = text.count("\ufffd")
    if bad and 2 * bad > len(text) - len(text.encode("ascii", "ignore")):
        chinese = raw.decode("gb18030", "replace")
        if 4 * chinese.count("\ufffd") < bad:
            return chinese
    return text


def _unwrap(record: re.Match[str]) -> str:
    try:
        line: str = json.loads(record[1])
    except ValueError:
        return record[0]
    return line.removesuffix("\n").encode(errors="replace").decode()
