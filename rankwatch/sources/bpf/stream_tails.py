"""Reads the ends of streams that bpf/output.c keeps, and makes room for more of them."""

from collections.abc import Callable, Collection

from rankwatch.model.last_moments import ScriptState
from rankwatch.model.process import ProcessKey
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.syscalls import Map
from rankwatch.sources.output import Mark, Tail

_STREAMS = _STDOUT, _STDERR = 1, 2
_SCRIPT_STATES: list[ScriptState] = ["unknown", "running", "over", "other_thread", "over"]
_UNWOUND = 4
_LATEST_MARKS = 8
_POSITION_BITS = 0xFFFFFFFF
_GAP = b"\0"
# On each side of a gap, so that the reader of lines gets to both.
_LINES_AT_A_GAP = 390

_MOST_MOVED_BYTES = 4 << 20
_BYTES_OF_A_MARK = 150

_Stream = tuple[ProcessKey, int]


class Outputs:
    """`on_removal` is told how many entries have been taken out of the kernel's table in all."""

    def __init__(self, table: Map, on_removal: Callable[[int], None] = lambda _: None) -> None:
        self._table = table
        self._on_removal = on_removal
        self._removed = 0
        self._entry = layout.Output()
        self._moved: dict[_Stream, Tail] = {}  # out of the table; the oldest first
        self.dropped: set[ProcessKey] = set()

    def tails(self, key: ProcessKey, most: int | None = None) -> list[Tail | None]:
        """Returns the ends of stdout and stderr."""
        tails = (self._whole((key, stream), most is None) for stream in _STREAMS)
        return [tail and _last(tail, most or len(tail.data)) for tail in tails]

    def wrote_after_its_script(self, key: ProcessKey) -> bool:
        entry = self._entry
        if not self._table.lookup(_key_of((key, _STDERR)), entry):
            moved = self._moved.get((key, _STDERR))
            return bool(moved and any(m.script == "over" for m in moved.marks[-_LATEST_MARKS:]))
        latest = range(max(entry.marks_made - _LATEST_MARKS, 0), entry.marks_made)
        marks = (entry.marks[number % layout.OUTPUT_MARKS] for number in latest)
        return any(_SCRIPT_STATES[mark.script] == "over" for mark in marks)

    def forget(self, key: ProcessKey) -> None:
        self.dropped.discard(key)
        for stream in _STREAMS:
            self._moved.pop((key, stream), None)
            self._remove((key, stream))

    def forget_errors(self, key: ProcessKey, before: int) -> None:
        """Does for moved output what the probe on exec does in the table."""
        moved = self._moved.get((key, _STDERR))
        if moved and moved.marks[-1].time < before:
            del self._moved[key, _STDERR]

    def writers(self) -> set[ProcessKey]:
        return {key for key, _ in (*self._in_table(), *self._moved)} | self.dropped

    def make_room(self, is_rank: Callable[[ProcessKey], bool]) -> None:
        """Moves the half of the table's streams that were written longest ago out of it."""
        streams = sorted(self._in_table(), key=self._last_write)
        for stream in streams[: (len(streams) + 1) // 2]:
            tail = self._whole(stream, with_saved=True)
            self._remove(stream)
            if tail:
                self._moved.pop(stream, None)
                self._moved[stream] = _last(tail, 2 * layout.OUTPUT_SIZE)
        excess = sum(map(_size_of, self._moved.values())) - _MOST_MOVED_BYTES
        for stream in sorted(self._moved, key=lambda each: is_rank(each[0])) if excess > 0 else ():
            self.dropped.add(stream[0])
            if (excess := excess - _size_of(self._moved.pop(stream))) < -_MOST_MOVED_BYTES // 4:
                break

    def _in_table(self) -> Collection[_Stream]:
        return {
            (ProcessKey(entry.pid, entry.start), (entry.stream - 1) % layout.SAVED_COPY + 1)
            for entry in self._table.keys(layout.ProcessKey)
        }

    def _last_write(self, stream: _Stream) -> int:
        entry = self._entry
        found = self._table.lookup(_key_of(stream), entry)
        return found and int(entry.marks[(entry.marks_made - 1) % layout.OUTPUT_MARKS].time)

    def _remove(self, stream: _Stream) -> None:
        removed = sum(self._table.delete(_key_of(stream, copy)) for copy in (0, layout.SAVED_COPY))
        if removed:
            self._removed += removed
            self._on_removal(self._removed)

    def _whole(self, stream: _Stream, with_saved: bool) -> Tail | None:
        """Joins what was moved, the copy with the last traceback, and the latest output."""
        tail = self._read(_key_of(stream))
        written = self._entry.written
        may_have_copy = with_saved and tail and written > layout.OUTPUT_SIZE // 2
        if tail and may_have_copy and (saved := self._read(_key_of(stream, layout.SAVED_COPY))):
            since = written - self._entry.written
            if since >= 0:  # else it was saved just now
                tail = _joined(saved, _last(tail, since)._replace(cut=since > len(tail.data)))
        moved = self._moved.get(stream)
        return _joined(moved, tail) if moved and tail else moved or tail

    def _read(self, key: layout.ProcessKey) -> Tail | None:
        entry = self._entry
        if not self._table.lookup(key, entry) or not entry.marks_made:
            return None
        size, split = min(entry.written, layout.OUTPUT_SIZE), entry.written % layout.OUTPUT_SIZE
        ring = bytes(entry.bytes)[: layout.OUTPUT_SIZE]
        marks = []
        for number in range(max(entry.marks_made - layout.OUTPUT_MARKS, 0), entry.marks_made):
            mark = entry.marks[number % layout.OUTPUT_MARKS]
            position = size - ((entry.written - mark.position) & _POSITION_BITS)
            script = _SCRIPT_STATES[mark.script]
            marks.append(Mark(position, mark.time, script, mark.script == _UNWOUND))
        data = (ring[split:] + ring[:split])[len(ring) - size :]
        return Tail(data, marks, cut=entry.written > size)


def _key_of(stream: _Stream, copy: int = 0) -> layout.ProcessKey:
    return layout.ProcessKey(stream[0].start, stream[0].pid, stream[1] + copy)


def _size_of(tail: Tail) -> int:
    return len(tail.data) + _BYTES_OF_A_MARK * (len(tail.marks) + 3)


def _shifted(marks: list[Mark], by: int) -> list[Mark]:
    return [mark._replace(position=mark.position + by) for mark in marks]


def _last(tail: Tail, size: int) -> Tail:
    """Returns at most that many of its last bytes."""
    if (excess := len(tail.data) - size) <= 0:
        return tail
    marks = _shifted(tail.marks[-2 * layout.OUTPUT_MARKS :], -excess)
    return Tail(tail.data[excess:], marks, cut=True)


def _joined(earlier: Tail, later: Tail) -> Tail:
    data = earlier.data
    if later.cut:
        # The last traceback is at the start of a saved copy.
        data = b"".join(data.splitlines(keepends=True)[:_LINES_AT_A_GAP]) + _GAP
        later = _last(later, sum(map(len, later.data.splitlines(True)[-_LINES_AT_A_GAP:])))
    first = later.mark_at(0)._replace(position=0)
    marks = [first, *(mark for mark in later.marks if mark.position > 0)]
    kept = [mark for mark in earlier.marks if mark.position < len(data)]
    return Tail(data + later.data, kept + _shifted(marks, len(data)), earlier.cut)
