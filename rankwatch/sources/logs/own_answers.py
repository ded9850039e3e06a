"""Removes the answers that rankwatch itself wrote into a log. They quote errors and steps.

An answer can be in any language and from any release, so only its banner and its layout count.
Nothing marks its end. What does not have that layout is left in the log.
"""

import re

_BANNER = re.compile(r"--- rankwatch[ :].{0,200}---\n")
_LABEL = r"(?: {0,4}\d{1,6}: )?"  # srun's
_BLANK = rf"{_LABEL}\n"
_PARAGRAPH = rf"(?:{_LABEL}[^\s\[].{{0,99}}\n){{1,8}}"
_ROWS = rf"(?:{_LABEL}  .*\n){{1,40}}"
# A full line, of narrow or wide characters, that ends no sentence and has no log line after it.
_WRAPPED = (
    r"(?:.{60,100}|(?=.*[\u4e00-\u9fff]).{36,59})(?<![.\u3002])\n"
    rf"(?!{_LABEL}(?:[\s\[]|\S+: |Traceback|[EWI]\d))"
)
_ADVICE = rf"(?={_LABEL}\w{{1,12}}[:\uff1a])(?:{_WRAPPED}){{0,8}}.{{1,100}}\n"
_ANSWER = re.compile(rf"(?:{_PARAGRAPH}{_BLANK}){{1,2}}{_ROWS}(?:{_BLANK}{_ADVICE})?")


def without_own_answers(text: str) -> str:
    pieces, position = [], 0
    for banner in _BANNER.finditer(text):
        if banner.start() >= position and (answer := _ANSWER.match(text, banner.end())):
            pieces.append(text[position : banner.end()])
            position = answer.end()
    return "".join([*pieces, text[position:]])
