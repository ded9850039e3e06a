"""The form of a row in the table of known errors."""

import re
from typing import Literal

from rankwatch.model.causes import Cause, Judgement, cause_info
from rankwatch.model.last_moments import Resource
from rankwatch.model.messages import msg
from rankwatch.model.record import Record
from rankwatch.model.text import gist, printable

_QUOTED = 120
_STOPPED = msg("stopped")
MISTAKE = False, msg("The program or its setup has a mistake.")
TRANSIENT = True, msg("A port or a connection may work next time.")


class KnownError(Record):
    """An error that is recognised by its text, which has the form "Type: message"."""

    reason: str
    # In lower case. One of them must be in the text, in any case.
    keywords: list[str]
    # The tests raise this in a watched job and put it in a log, and expect this row from both.
    example: str
    # Where the keywords are not exact enough. It is compiled only once a keyword has been found.
    pattern: str | None = None
    cause: Cause = "python_exception"
    summary: str | None = None  # what follows the process's name; by default "raised ..."
    quotes: bool = False  # the summary is a reason, which the error's own words follow
    advice: str | None = None
    retry: Judgement | None = None  # by default, both as for its cause
    avoid_node: Judgement | None = None

    # It also counts in an exception that was being handled when the last one was raised.
    in_chain: bool = False
    # A download or a pipe gives the same words, so something must point to the process group.
    in_group: bool = False
    # A pattern for the files of the stack: innermost first, with spaces between them.
    stack: str | None = None
    example_stack: list[str] = []

    # If a probe saw a system call fail for lack of one of these, that is the cause instead.
    follows: list[Resource] = []
    # Who gets this error when another node goes away, so that `why --hosts` looks further.
    effect_in: Literal["any process", "launcher"] | None = None
    in_kernel: bool = False  # a GPU kernel failed, and this advice is better than its Xid's

    # A similar error that must not get this row. The tests demand one.
    near_miss: str = ""
    unless: list[str] = []  # in lower case; with one of them in the chain, the row does not match
    quote: str | None = None  # a pattern for the words to quote, where a line would be too long

    @property
    def lacked_a_peer(self) -> bool:
        """Whether another rank's end can have led to it, as it cannot to a wrong interface."""
        return cause_info(self.cause).lacked_a_peer and bool(self.effect_in)

    def describe(self, words: str, end: str = _STOPPED) -> str | None:
        """Return what follows the process's name. `words` are the error's own."""
        if not self.quotes:
            return self.summary
        if self.quote and (found := re.search(self.quote, words)):
            words = found[0]
        lines = words.replace("what():", "").split("\n")
        telling = [line for line in lines if any(map(line.lower().__contains__, self.keywords))]
        line = (telling or lines)[-1]
        # What the row matched must not be the part that is left out of a long line.
        found = re.search(self.pattern, line) if self.pattern and len(line) > _QUOTED else None
        if found and found.end() > _QUOTED // 2 and not self.quote:
            line = "... " + line[found.end() - _QUOTED // 2 :].partition(" ")[2]
        quoted = printable(gist(line, _QUOTED))
        return msg('{end} because {reason}: "{error}"', end=end, reason=self.summary, error=quoted)
