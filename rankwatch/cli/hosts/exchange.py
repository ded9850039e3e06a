"""The asking side of the exchange with one node, without any I/O. See docs/nodes.md.

The node says that it is ready, tells its time whenever it is asked, and replies to one question.
Only its lines that carry the mark count, since a login can print anything.
"""

import json
import re

from rankwatch.cli.output import at_most
from rankwatch.diagnosis.nodes import check_times
from rankwatch.diagnosis.nodes.node_report import UNREADABLE
from rankwatch.model.errors import NotFound, Unreachable
from rankwatch.model.messages import msg
from rankwatch.model.nodes import (
    BAD_REPLY,
    NO_RANKWATCH,
    NO_RECORDS,
    SILENT,
    SSH_FAILED,
    Clock,
    NodeResult,
    Question,
    Reply,
)
from rankwatch.model.process import SECOND
from rankwatch.model.text import decode, size

MARK = b"rankwatch/1 "
READY, TIME, QUESTION, REPLY = b"ready", b"time", b"question", b"reply"
MOST_BYTES = 16 << 20
_READINGS = 4
_KEPT_ERRORS = 4096
_REASON = 100
_SSH_ERROR = 255
_NOT_RUN = (126, 127)
_CENTURY = 100 * 365 * 86400 * SECOND
# What ssh says of a node that is down or cut off, and not of one that turns the user away.
# A login's banner can say anything, hence the beginnings.
_DOWN = re.compile(
    r"^(ssh: |nc: |channel \d+: |client_loop: |kex_\w+: |Connection |Timeout, server )"
    r".*(timed out|No route to host|Host is down|Connection refused|not responding|Broken pipe)",
    re.MULTILINE,
)
_SSH_PREFIX = re.compile(r"^(ssh: (connect to host \S+ port \d+: )?|\S+@\S+: )")


def line(kind: bytes, content: bytes = b"") -> bytes:
    return b"%b%b %b\n" % (MARK, kind, content)


def encode(message: Question | Reply) -> bytes:
    plain = message.to_dict(messages=True)
    for part in plain.get("parts", ()):  # what is left out is null, and costs nothing to read
        part["briefs"] = [
            {key: value for key, value in brief.items() if value is not None}
            for brief in part["briefs"]
        ]
    return json.dumps(plain, separators=(",", ":")).encode()


class Exchange:
    """The conversation with one node.

    `question` is encoded, and times are wall-clock nanoseconds.
    """

    def __init__(self, name: str, question: bytes) -> None:
        self._name, self._question = name, question
        self._pending, self._errors = bytearray(), b""
        self._received = 0
        self._asked_at: int | None = None
        self._readings: list[Clock] = []
        self._reply: bytes | None = None

    @property
    def is_over(self) -> bool:
        return self._reply is not None or self._received > MOST_BYTES

    def hear(self, output: bytes, now: int) -> bytes:
        """Returns what to send."""
        self._received += len(output)
        self._pending += output
        if b"\n" not in output:
            return b""
        *lines, self._pending = self._pending.split(b"\n")
        return b"".join(self._answer(bytes(text), now) for text in lines if MARK in text)

    def hear_errors(self, output: bytes) -> None:
        self._errors = (self._errors + output)[-_KEPT_ERRORS:]

    def outcome(self, status: int | None, timeout: int) -> NodeResult:
        """Returns the node's result.

        `status` is that of ssh, or None if it did not end by itself.
        """
        if self._reply is not None:
            return self._read(self._reply)
        said = self._last_error()
        has_begun = self._asked_at is not None
        if self._received > MOST_BYTES:
            return self._failed(BAD_REPLY, msg("it sent over {size}", size=size(MOST_BYTES)))
        if status is None and has_begun:
            return self._failed(
                BAD_REPLY, msg("rankwatch there did not finish within {seconds} s", seconds=timeout)
            )
        if status is None:
            return self._failed(SILENT, msg("no reply within {seconds} s", seconds=timeout))
        if status == _SSH_ERROR:
            is_down = _DOWN.search(decode(self._errors)) and not has_begun
            return self._failed(
                SILENT if is_down else SSH_FAILED, said or msg("no reason was given")
            )
        if status in _NOT_RUN and not has_begun:
            return self._failed(
                NO_RANKWATCH,
                msg("not found at the same path as on this node, or on that node's PATH"),
            )
        if status:
            return self._failed(
                BAD_REPLY, said or msg("it exited with status {status}", status=status)
            )
        return self._failed(BAD_REPLY, msg("no reply came; its rankwatch may be too old"))

    def _answer(self, text: bytes, now: int) -> bytes:
        kind, _, content = text.partition(MARK)[2].rstrip().partition(b" ")
        if kind == REPLY:
            self._reply = content
            return b""
        if kind == TIME and self._asked_at is not None and len(self._readings) < _READINGS:
            told = int(content) if content.isdigit() and len(content) < 21 else -_CENTURY
            # Its clock was read at some moment between our asking and our hearing.
            ahead, waited = told - (self._asked_at + now) // 2, abs(now - self._asked_at)
            usable = abs(ahead) < _CENTURY
            self._readings.append(Clock(ahead / SECOND, waited / 2 / SECOND) if usable else Clock())
        elif kind != READY or self._asked_at is not None:
            return b""
        self._asked_at = now
        return line(TIME) if len(self._readings) < _READINGS else line(QUESTION, self._question)

    def _read(self, content: bytes) -> NodeResult:
        try:
            reply = Reply.from_dict(json.loads(content))
            check_times(reply)
        except UNREADABLE as error:
            return self._failed(BAD_REPLY, msg("it cannot be read: {reason}", reason=error))
        clock = min(self._readings, key=lambda each: each.uncertainty, default=None)
        if reply.error in (None, NotFound.code):
            return NodeResult(self._name, reply, clock)
        state = NO_RECORDS if reply.error == Unreachable.code else BAD_REPLY
        return NodeResult(
            self._name, reply, clock, state, at_most(reply.message or "", 2 * _REASON)
        )

    def _failed(self, state: str, reason: str) -> NodeResult:
        return NodeResult(self._name, state=state, reason=at_most(reason, _REASON))

    def _last_error(self) -> str:
        """Returns ssh's last error without the node's name, so that equal errors are grouped."""
        lines = [text.strip() for text in decode(self._errors).splitlines() if text.strip()]
        telling = [text for text in lines if not text.startswith("Connection closed by")]
        last = _SSH_PREFIX.sub("", (telling or lines or [""])[-1])
        return last.replace(f"hostname {self._name}: ", "its name: ").rstrip(".")
