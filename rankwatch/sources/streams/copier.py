"""A program that passes its stdin on to its stdout, and keeps the end of it in a ring.

It stands in a job's output, so it uses the standard library alone and outlives whatever started
it. Its arguments are the descriptors of the ring, and of a socket on which each byte asks it to
catch up.
"""

import fcntl
import mmap
import os
import select
import struct
import sys
import termios
import time

# With the device and inode of what the job writes to, and of where that would have gone.
RING_NAME = "rankwatch-output:{}:{}:{}:{}"
CHUNK = 64 << 10
DATA_SIZE = 4 * CHUNK
MARKS = 1024
# The ring holds how many bytes and marks there have been, each mark's position and time, the data.
PAIR = struct.Struct("QQ")
DATA_START = PAIR.size * (1 + MARKS)
RING_SIZE = DATA_START + DATA_SIZE
_SAME_MOMENT = 2_000_000
# More than a pipe holds.
_CHUNKS_TO_CATCH_UP = 32
_SOURCE, _SINK = 0, 1


class _Ring:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, RING_SIZE)
        self._written = self._marks = self._marked_at = 0

    def add(self, data: bytes) -> None:
        if (now := time.monotonic_ns()) - self._marked_at > _SAME_MOMENT:
            PAIR.pack_into(self._memory, PAIR.size * (1 + self._marks % MARKS), self._written, now)
            self._marks, self._marked_at = self._marks + 1, now
        while data:
            at = self._written % DATA_SIZE
            piece, data = data[: DATA_SIZE - at], data[DATA_SIZE - at :]
            self._memory[DATA_START + at : DATA_START + at + len(piece)] = piece
            self._written += len(piece)
        PAIR.pack_into(self._memory, 0, self._written, self._marks)


def main(ring_descriptor: int, requests: int) -> None:
    """Returns when either side has gone, which the other then sees as it would have anyway."""
    ring, is_terminal = _Ring(ring_descriptor), os.isatty(_SINK)
    waiting = select.poll()
    waiting.register(_SOURCE, select.POLLIN)
    waiting.register(requests, select.POLLIN)
    waiting.register(_SINK, 0)
    try:
        while True:
            ready = dict(waiting.poll(250 if is_terminal else None))
            if is_terminal:
                size = fcntl.ioctl(_SINK, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(_SOURCE, termios.TIOCSWINSZ, size)
            for _ in range(_CHUNKS_TO_CATCH_UP if requests in ready else 1):
                if not select.select([_SOURCE], [], [], 0)[0]:
                    break
                if not (data := os.read(_SOURCE, CHUNK)):
                    return
                ring.add(data)
                _pass_on(data)
            if _SINK in ready:
                return
            if requests in ready and not _answer(requests):
                waiting.unregister(requests)
    except OSError:
        return


def _answer(requests: int) -> bool:
    try:
        return bool(os.write(requests, os.read(requests, 1)))
    except OSError:
        return False


def _pass_on(data: bytes) -> None:
    """In whole lines that a pipe takes at once, since others may write to it too."""
    start = 0
    while start < len(data):
        end = start + select.PIPE_BUF
        if end < len(data):
            end = data.rfind(b"\n", start, end) + 1 or end
        try:
            start += os.write(_SINK, data[start:end])
        except BlockingIOError:
            select.select([], [_SINK], [])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
