"""Reads the ends of stdout and stderr that the probes keep."""

from rankwatch.model.process import ProcessKey
from rankwatch.model.remains import ScriptState
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.maps import Map
from rankwatch.sources.output import Mark, Tail

_STREAMS = _STDOUT, _STDERR = 1, 2
_SCRIPT_STATES: list[ScriptState] = ["unknown", "running", "over", "other_thread"]
_LATEST_MARKS = 8
_POSITION_BITS = 0xFFFFFFFF


class Outputs:
    def __init__(self, table: Map) -> None:
        self.overflows = 0
        self._table = table
        self._entry = layout.Output()

    def tails(self, key: ProcessKey, most: int = layout.OUTPUT_SIZE) -> list[Tail | None]:
        """Of stdout and stderr."""
        return [self._tail(_stream_of(key, each), most) for each in _STREAMS]

    def wrote_after_its_script(self, key: ProcessKey) -> bool:
        entry = self._entry
        if not self._table.lookup(_stream_of(key, _STDERR), entry):
            return False
        latest = range(max(entry.marks_made - _LATEST_MARKS, 0), entry.marks_made)
        marks = (entry.marks[number % layout.OUTPUT_MARKS] for number in latest)
        return any(_SCRIPT_STATES[each.script] == "over" for each in marks)

    def reserve(self, key: ProcessKey) -> bool:
        """Whether that made a new entry."""
        stream = _stream_of(key, _STDERR)
        made = self._table.update(stream, layout.Output(), only_if_new=True)
        self.overflows += not made and not self._table.lookup(stream, self._entry)
        return made

    def release(self, key: ProcessKey) -> None:
        self._table.delete(_stream_of(key, _STDERR))

    def forget(self, key: ProcessKey) -> None:
        for stream in _STREAMS:
            self._table.delete(_stream_of(key, stream))

    def writers(self) -> set[ProcessKey]:
        return {ProcessKey(each.pid, each.start) for each in self._table.keys(layout.ProcessKey)}

    def _tail(self, key: layout.ProcessKey, most: int) -> Tail | None:
        entry = self._entry
        if not self._table.lookup(key, entry) or not entry.marks_made:
            return None
        size, split = min(entry.written, most), entry.written % layout.OUTPUT_SIZE
        ring = bytes(entry.bytes)[: layout.OUTPUT_SIZE]
        marks = []
        for number in range(max(entry.marks_made - layout.OUTPUT_MARKS, 0), entry.marks_made):
            mark = entry.marks[number % layout.OUTPUT_MARKS]
            position = size - ((entry.written - mark.position) & _POSITION_BITS)
            marks.append(Mark(position, mark.time, _SCRIPT_STATES[mark.script]))
        data = (ring[split:] + ring[:split])[len(ring) - size :]
        return Tail(data, marks, cut=entry.written > size)


def _stream_of(key: ProcessKey, stream: int) -> layout.ProcessKey:
    return layout.ProcessKey(key.start, key.pid, stream)
