"""A program that passes its stdin on to its stdout, and keeps the end of it in a ring.

It stands in a job's output, so it uses the standard library alone and outlives whatever started
it. Its arguments are the descriptors of the ring and of a socket on which each byte asks it to
catch up, and the job's pid.
"""

import fcntl
import mmap
import os
import select
import stat
import struct
import sys
import termios
import time
from typing import Any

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
_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3
_KEYS_UNCLAIMED_AFTER = 0.03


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


class _Keyboard:
    """A full-screen program sets the mode of our terminal, and a pager reads its keys there."""

    def __init__(self, job: int) -> None:
        self._job = job
        self._modes: tuple[list[Any], list[Any]] | None = None  # the real one's, and ours

    @property
    def is_lent(self) -> bool:
        return self._modes is not None

    def follow_mode(self) -> None:
        wanted = termios.tcgetattr(_SOURCE)
        if wanted[_LOCAL_FLAGS] & termios.ICANON or not self._is_in_the_foreground():
            self.give_back()
        elif not self._modes:
            before = termios.tcgetattr(_SINK)
            wanted[_OUTPUT_FLAGS] = before[_OUTPUT_FLAGS]
            termios.tcsetattr(_SINK, termios.TCSANOW, wanted)
            self._modes = before, termios.tcgetattr(_SINK)

    def give_back(self) -> None:
        """Restores the terminal's mode, unless a shell has set its own since."""
        modes, self._modes = self._modes, None
        if modes and termios.tcgetattr(_SINK) == modes[1]:
            termios.tcsetattr(_SINK, termios.TCSANOW, modes[0])

    def pass_on_keys(self) -> None:
        """Forwards the keys that nobody takes: curses reads the real terminal itself."""
        time.sleep(_KEYS_UNCLAIMED_AFTER)
        waiting = struct.unpack("i", fcntl.ioctl(_SINK, termios.FIONREAD, bytes(4)))[0]
        is_readable = fcntl.fcntl(_SINK, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        if waiting and is_readable and select.select([], [_SOURCE], [], 0)[1]:
            os.write(_SOURCE, os.read(_SINK, waiting))

    def _is_in_the_foreground(self) -> bool:
        try:
            with open(f"/proc/{self._job}/stat", "rb") as file:
                _, _, group, _, _, foreground, *_ = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return False
        return group == foreground


def main(ring_descriptor: int, requests: int, job: int = 0) -> None:
    """Returns when either side has gone, which the other then sees as it would have anyway."""
    keyboard = _Keyboard(job) if os.isatty(_SINK) else None
    try:
        try:
            _copy(_Ring(ring_descriptor), requests, keyboard)
        finally:
            if keyboard:
                keyboard.give_back()
    except (OSError, termios.error):
        return


def _copy(ring: _Ring, requests: int, keyboard: _Keyboard | None) -> None:
    waiting = select.poll()
    waiting.register(_SOURCE, select.POLLIN)
    waiting.register(requests, select.POLLIN)
    # A named pipe can get a new reader, so only a write that fails says that it has gone.
    is_named_pipe = stat.S_ISFIFO(os.fstat(_SINK).st_mode) and os.path.isabs(
        os.readlink(f"/proc/self/fd/{_SINK}")
    )
    while True:
        if not is_named_pipe:
            waiting.register(_SINK, select.POLLIN if keyboard and keyboard.is_lent else 0)
        ready = dict(waiting.poll(250 if keyboard else None))
        if keyboard:
            size = fcntl.ioctl(_SINK, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(_SOURCE, termios.TIOCSWINSZ, size)
            keyboard.follow_mode()
        for _ in range(_CHUNKS_TO_CATCH_UP if requests in ready else 1):
            if not select.select([_SOURCE], [], [], 0)[0]:
                break
            if not (data := os.read(_SOURCE, CHUNK)):
                return
            ring.add(data)
            _pass_on(data)
        if ready.get(_SINK, 0) & ~select.POLLIN:
            return
        if keyboard and keyboard.is_lent and _SINK in ready:
            keyboard.pass_on_keys()
        if requests in ready and not _answer(requests):
            waiting.unregister(requests)


def _answer(requests: int) -> bool:
    try:
        return bool(os.write(requests, os.read(requests, 1)))
    except OSError:
        return False


def _pass_on(data: bytes) -> None:
    """Writes in whole lines that a pipe takes at once, since others may write to it too."""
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
