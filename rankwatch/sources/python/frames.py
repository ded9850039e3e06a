"""Reads a running CPython's stacks from its memory, as bpf/python_*.h do. Can block.

The process is not paused, and its memory is not trusted: types are checked and sizes bounded.
"""

import contextlib
import struct
import time
from typing import NamedTuple

from rankwatch.model.events import StacksSampled
from rankwatch.model.last_moments import ThreadStack
from rankwatch.model.masking import mask_path
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.report import Frame
from rankwatch.sources import proc
from rankwatch.sources.python.interpreter import Interpreter, interpreter_in
from rankwatch.sources.python.line_tables import line_at
from rankwatch.sources.python.memory_access import open_memory

_DEADLINE = 2 * SECOND
_MAX_THREADS = 32
_MAX_LINKS = 1024
_MAX_FRAMES = 256
_MAX_KNOWN = 1024
_MAX_NAME = 400
_MAX_TABLE = 1 << 20
_ATTEMPTS = 4
_ABSENT = 0xFFFF
_OWNED_BY_GENERATOR, _OWNED_BY_INTERPRETER = 1, 3
_GENERATOR_FLAGS = 0x2A0  # coroutines too
_REFERENCE_TAG = 3
_IS_COMPACT, _IS_ASCII = 0x20, 0x40
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_UNREADABLE = (OSError, OverflowError, ValueError, struct.error)


class _Call(NamedTuple):
    frame: int
    code: int
    instruction: int
    owner: int


def read_stacks(key: ProcessKey) -> StacksSampled | None:
    """Returns the stack of each Python thread. None for a build whose layout is not known."""
    if not (memory := open_memory(key)):
        return None
    stacks = []
    with memory, contextlib.suppress(*_UNREADABLE):
        if python := interpreter_in(key, memory.fileno()):
            status = proc.read_file(f"/proc/{key.pid}/status") or b""
            own_pid = [key.pid, *map(int, proc.field(status, b"NSpid"))][-1]
            stacks = _Reader(key.pid, memory.fileno(), python).stacks(own_pid)
    return StacksSampled(key, stacks) if stacks else None


class StackFollower:
    """Reads one thread's stack again and again, at a fraction of the cost of a first reading."""

    def __init__(self, reader: "_Reader", own_thread: int) -> None:
        self._reader, self._has_been_idle = reader, False
        self._interpreter, states = reader.threads()
        self._state = next(
            (state for state in states if own_thread and reader.number(state) == own_thread),
            states[0],
        )

    @classmethod
    def of(cls, key: ProcessKey, memory: int, own_thread: int) -> "StackFollower | None":
        """Follows the thread that the process knows by that id, or else the main one."""
        with contextlib.suppress(*_UNREADABLE, IndexError):
            if python := interpreter_in(key, memory):
                return cls(_Reader(key.pid, memory, python), own_thread)
        return None

    def frames(self) -> list[Frame]:
        self._reader.time = time.monotonic_ns()
        with contextlib.suppress(*_UNREADABLE):
            return self._reader.stack(self._state)[0]
        return []

    def is_collecting(self) -> bool:
        """Whether the garbage collector runs, which holds up every thread."""
        self._reader.time = time.monotonic_ns()
        with contextlib.suppress(*_UNREADABLE):
            flag = self._reader.is_collecting(self._interpreter)
            # A build may keep something else there, which would never change.
            self._has_been_idle |= not flag
            return flag and self._has_been_idle
        return False


class _Reader:
    def __init__(self, pid: int, memory: int, python: Interpreter) -> None:
        self._pid, self._memory, self._python, self._at = pid, memory, python, python.layout
        self.time = time.monotonic_ns()
        self._frames: dict[tuple[int, int], Frame] = {}

    def threads(self) -> tuple[int, list[int]]:
        """Returns the main interpreter and its threads, oldest first. Its lists have that last."""
        first = self._field(self._python.runtime, "runtime_interpreters")
        *_, interpreter = self._linked(first, "interpreter_next")
        states = self._linked(self._field(interpreter, "interpreter_threads"), "thread_next")
        return interpreter, states[::-1][:_MAX_THREADS]

    def number(self, state: int) -> int:
        has_id = self._at["thread_native_id"] != _ABSENT
        return self._field(state, "thread_native_id", "I") if has_id else 0

    def is_collecting(self, interpreter: int) -> bool:
        return self._field(interpreter + self._at["interpreter_gc"], "gc_collecting", "i") == 1

    def stacks(self, own_pid: int) -> list[ThreadStack]:
        stacks: list[ThreadStack] = []
        for index, state in enumerate(self.threads()[1]):
            with contextlib.suppress(*_UNREADABLE):
                number = self.number(state)
                frames, complete = self.stack(state)
                if frames:
                    is_main = not index or number == own_pid
                    name = "MainThread" if is_main else ""
                    stacks.append(ThreadStack(self.time, number, name, is_main, complete, frames))
        return stacks

    def stack(self, state: int) -> tuple[list[Frame], bool]:
        calls = self._steady_calls(state)
        frames = [frame for frame in map(self._describe, calls) if frame]
        return frames[:_MAX_FRAMES], len(calls) < _MAX_LINKS and len(frames) <= _MAX_FRAMES

    def _steady_calls(self, state: int) -> list[_Call]:
        """Returns the calls on which two readings agree, since the thread runs on meanwhile."""
        agreed: list[_Call] = []
        before: list[_Call] = []
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(*_UNREADABLE):
                now = self._calls(state)
                if len(shared := _shared(before, now)) == len(now):
                    return now
                agreed, before = max(shared, agreed, key=len), now
        return agreed

    def _calls(self, state: int) -> list[_Call]:
        at = self._at
        frame = self._field(state, "thread_frame")
        if at["cframe_frame"] != _ABSENT:
            frame = self._field(frame, "cframe_frame")
        fields = ("frame_previous", "frame_code", "frame_instruction", "frame_owner")
        size = max(at[name] for name in fields if at[name] != _ABSENT) + 8
        shape = "i" if at["code_instructions"] == _ABSENT else "Q"
        calls: list[_Call] = []
        while frame and len(calls) < _MAX_LINKS:
            data = self._read(frame, size)  # at once, so that the fields belong together
            (code,) = struct.unpack_from("Q", data, at["frame_code"])
            (instruction,) = struct.unpack_from(shape, data, at["frame_instruction"])
            owner = 0 if at["frame_owner"] == _ABSENT else data[at["frame_owner"]]
            calls.append(_Call(frame, code & ~_REFERENCE_TAG, instruction, owner))
            (frame,) = struct.unpack_from("Q", data, at["frame_previous"])
        if calls and not frame and self._is_generator(calls[-1]):
            raise ValueError("it has yielded since, and forgotten its caller")
        return calls

    def _is_generator(self, call: _Call) -> bool:
        if self._at["frame_owner"] != _ABSENT:
            return call.owner == _OWNED_BY_GENERATOR
        # Before 3.11, co_flags lies just before co_firstlineno.
        return bool(self._field(call.code - 4, "code_first_line", "I") & _GENERATOR_FLAGS)

    def _describe(self, call: _Call) -> Frame | None:
        """None for the interpreter's own frames and those not yet started, as in a traceback."""
        code, position = call.code, call.instruction
        if call.owner >= _OWNED_BY_INTERPRETER:
            return None
        if known := self._frames.get((code, position)):
            return known
        self._expect(code, self._python.code_type)
        if (instructions := self._at["code_instructions"]) != _ABSENT:
            position = (position - code - instructions) >> 1
            is_early = position < self._field(code, "code_first_traceable", "i")
            if is_early and call.owner != _OWNED_BY_GENERATOR:
                return None
        lines = self._field(code, "code_lines")
        size = min(self._field(lines, "bytes_size"), _MAX_TABLE)
        table = self._read(lines + self._at["bytes_data"], size)
        first_line = self._field(code, "code_first_line", "i")
        line = line_at(table, self._at["line_format"], first_line, position)
        file, name = (self._text(self._field(code, each)) for each in ("code_file", "code_name"))
        frame = Frame(file, line if line and 0 < line < 1 << 31 else None, name)
        if len(self._frames) < _MAX_KNOWN:
            self._frames[code, call.instruction] = frame
        return frame

    def _text(self, string: int) -> str:
        self._expect(string, self._python.string_type)
        state = self._field(string, "string_state", "B")
        length = self._field(string, "string_length")
        if not state & _IS_COMPACT or (width := state >> 2 & 7) not in _ENCODINGS:
            raise ValueError("not a compact string")
        start = string + self._at["string_ascii_data" if state & _IS_ASCII else "string_wide_data"]
        # Masked before the last cut, which could take away the name that marks a secret.
        kept = min(length, 2 * _MAX_NAME)
        data = self._read(start + (length - kept) * width, kept * width)
        return mask_path(data.decode(_ENCODINGS[width], "replace"))[-_MAX_NAME:]

    def _linked(self, address: int, link: str) -> list[int]:
        found: list[int] = []
        while address and len(found) < _MAX_LINKS:
            found.append(address)
            address = self._field(address, link)
        return found

    def _expect(self, address: int, kind: int) -> None:
        if self._field(address, "object_type") != kind:
            raise ValueError("not of the expected type")

    def _field(self, address: int, name: str, shape: str = "Q") -> int:
        data = self._read(address + self._at[name], struct.calcsize(shape))
        return int(struct.unpack(shape, data)[0])

    def _read(self, address: int, size: int) -> bytes:
        if time.monotonic_ns() - self.time > _DEADLINE:
            raise TimeoutError
        if len(data := proc.read_at(self._pid, self._memory, size, address)) < size:
            raise ValueError("beyond its memory")
        return data


def _shared(before: list[_Call], now: list[_Call]) -> list[_Call]:
    """Returns the outer calls that are in both, up to the first that has moved on."""
    shared = []
    for old, new in zip(before[::-1], now[::-1], strict=False):
        if (old.frame, old.code) != (new.frame, new.code):
            break
        shared.append(new)
        if old.instruction != new.instruction:
            break
    return shared[::-1]
