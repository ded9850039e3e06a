"""Reads the files that the hook writes inside a job. They are the job's text. Can block."""

import contextlib
import os
import re
import signal
import stat
import time
from typing import NamedTuple

from rankwatch.model.last_moments import ScriptState, ThreadStack, Traceback
from rankwatch.model.masking import mask_path
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.report import Frame
from rankwatch.sources import proc
from rankwatch.sources.python.tracebacks import Line, find_all_tracebacks

_MAX_FILE = 1 << 20
_MAX_EXCEPTIONS = 16
_MAX_THREADS = 24
_MAX_FRAMES = 256
_MAX_NAME = 400
# Seconds in which a process is sure to have become a member, if it ever does.
_KEPT_FOR = 2.0
_NAME = re.compile(r"([0-9]{1,9})-([0-9]{1,18})")
_RAISED = re.compile(r"raised ([0-9]{1,18}) (.*)\n")
# As faulthandler writes them.
_FATAL = re.compile(r"^Fatal Python error: (.*)", re.M)
_THREAD = re.compile(r"^(Current thread|Thread|Stack) (?:0x([0-9a-f]{1,16}) )?.*first\):\n", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (?:([0-9]{1,9})|\?+) in (.*)', re.M)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})")
_SIGNALS = {
    "segmentation fault": signal.SIGSEGV,
    "bus error": signal.SIGBUS,
    "illegal instruction": signal.SIGILL,
    "floating point exception": signal.SIGFPE,
    "aborted": signal.SIGABRT,
}


class Records(NamedTuple):
    exceptions: list[Traceback]
    crash: list[ThreadStack]


def file_name(process: Process) -> str:
    return f"{process.ns_pid or process.key.pid}-{process.key.start}"


class RecordFolder:
    """The folder with a file for each of a job's interpreters, most of them empty."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._known: dict[str, tuple[int, Records]] = {}  # with the file's size

    def read(self, members: dict[str, bool]) -> dict[str, Records]:
        """Returns the members' records, and removes the files of processes that have ended.

        `members` says, by the name of its file, whether each is alive.
        """
        known = {}
        with contextlib.suppress(OSError):
            for name in os.listdir(self._path):
                with contextlib.suppress(OSError):
                    is_over = not members.get(name) and not _is_alive(name)
                    path = os.path.join(self._path, name)
                    status = os.lstat(path)
                    if name in members and status.st_size and stat.S_ISREG(status.st_mode):
                        size, records = self._known.get(name, (0, None))
                        if not records or size != status.st_size:
                            records = _read(path, status)
                        known[name] = status.st_size, records
                    if is_over and time.time() - status.st_mtime > _KEPT_FOR:
                        os.unlink(path)
        self._known = known
        return {name: records for name, (_, records) in known.items()}


def _is_alive(name: str) -> bool:
    named = _NAME.fullmatch(name)
    return bool(named and proc.is_alive(ProcessKey(int(named[1]), int(named[2]))))


def _read(path: str, status: os.stat_result) -> Records:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        data = os.pread(descriptor, _MAX_FILE, max(status.st_size - _MAX_FILE, 0))
    finally:
        os.close(descriptor)
    now = time.monotonic_ns()
    written = now - min(max(time.time_ns() - status.st_mtime_ns, 0), now)
    return parse_records(data.decode(errors="replace"), written, now)


def parse_records(text: str, written: int, now: int) -> Records:
    """Each exception lies between two NULs. What follows the last is faulthandler's."""
    *parts, last = text.split("\0")
    raised = [match for match in map(_RAISED.match, parts) if match]
    del raised[_MAX_EXCEPTIONS // 2 : -_MAX_EXCEPTIONS // 2]
    exceptions = [_exception(match, now) for match in raised]
    return Records([each for each in exceptions if each], _crash(last, written))


def _exception(raised: re.Match[str], now: int) -> Traceback | None:
    when, thread = min(int(raised[1]), now), _name(raised[2]) or None
    script: ScriptState = "other_thread" if thread else "over"
    lines = [Line(text, when, script) for text in raised.string[raised.end() :].splitlines()]
    if not (found := find_all_tracebacks(lines)):
        return None
    # Any later one is quoted in its message.
    traceback = found[0].traceback
    frames = traceback.frames[: 2 * _MAX_FRAMES]
    return traceback.replace(frames=frames, from_the_top=not thread, thread=thread)


def _crash(text: str, when: int) -> list[ThreadStack]:
    fatal = _FATAL.search(text)
    number = _SIGNALS.get(fatal[1].lower().replace("-", " ")) if fatal else None
    if not number:
        return []
    parts = _THREAD.split(text)
    threads = list(zip(parts[1::3], parts[2::3], parts[3::3], strict=True))
    stacks = []
    for index, (kind, address, lines) in enumerate(threads, 1):
        frames = [
            Frame(_name(file), int(line) if line else None, _name(function))
            for file, line, function in _FRAME.findall(lines)[:_MAX_FRAMES]
        ]
        # The oldest thread comes last, unless the list is cut short.
        is_main = index == len(threads) and kind != "Stack" and "\n...\n" not in lines
        thread = int(address or "0", 16) % (1 << 63)
        stack = ThreadStack(when, thread, "", is_main, "\n  ...\n" not in lines, frames)
        stacks.append(stack.replace(signal=0 if kind == "Thread" else int(number)))
    return sorted(stacks, key=lambda each: (not each.signal, not each.is_main))[:_MAX_THREADS]


def _name(text: str) -> str:
    # Masked before the last cut, which could take away the name that marks a secret.
    text = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text[-4 * _MAX_NAME :])
    return mask_path(text)[-_MAX_NAME:]
