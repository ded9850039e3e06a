"""Decodes the Python stacks that the probes send."""

from collections.abc import Iterator
from ctypes import sizeof

from rankwatch.model.masking import mask_path
from rankwatch.model.remains import ThreadStack
from rankwatch.model.report import Frame
from rankwatch.model.text import decode
from rankwatch.sources.bpf import layout

_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


def decode_stack(record: bytes) -> ThreadStack:
    event = layout.StackEvent.from_buffer_copy(record)
    return ThreadStack(
        time=event.header.time,
        thread=event.thread,
        name=decode(event.thread_name),
        is_main=bool(event.is_main),
        complete=bool(event.complete),
        frames=list(_frames(record[sizeof(event) :])),
        signal=event.signal,
    )


def _frames(data: bytes) -> Iterator[Frame]:
    position, file = 0, ""
    while position < len(data):
        frame = layout.Frame.from_buffer_copy(data, position)
        name_start = position + sizeof(frame) + frame.file_size
        if frame.file_width:
            file = mask_path(_text(data[position + sizeof(frame) : name_start], frame.file_width))
        position = name_start + frame.name_size
        function = mask_path(_text(data[name_start:position], frame.name_width))
        yield Frame(file, frame.line if frame.line > 0 else None, function)


def _text(characters: bytes, width: int) -> str:
    return characters.decode(_ENCODINGS.get(width, "latin-1"), "replace")
