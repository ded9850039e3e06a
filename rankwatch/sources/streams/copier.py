"""A program that passes its stdin on to its stdout, and keeps the end of it in a ring.

It stands in a job's output, so it uses the standard library alone and outlives whatever started
it. Its arguments are the descriptors of the ring and of a socket on which each byte asks it to
catch up, and the job's pid. It can be killed at any moment, so its state is in the ring's file,
where the next one finds it.
"""

import contextlib
import fcntl
import marshal
import mmap
import os
import select
import signal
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
# After the ring come the chunk that is being passed on, two counts of it, and the terminal's modes.
_COUNTS_START = RING_SIZE + CHUNK
_MODES_START = _COUNTS_START + PAIR.size
_FILE_SIZE = _MODES_START + 4096
_TAKEN, _PASSED = 0, 1
LONGEST_STOP = 0.5
_SAME_MOMENT = 2_000_000
# More than a pipe holds.
_CHUNKS_TO_CATCH_UP = 32
_SOURCE, _SINK = 0, 1
_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3
_KEYS_UNCLAIMED_AFTER = 0.03


class _Ring:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, RING_SIZE)
        self._written, self._marks = PAIR.unpack_from(self._memory)
        self._marked_at = 0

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


class _Transfer:
    """Copies chunks by way of the ring's file, so that a kill loses none."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _FILE_SIZE)
        self._ring = _Ring(descriptor)
        memory = memoryview(mmap.mmap(descriptor, _MODES_START))
        self._chunk = memory[RING_SIZE:_COUNTS_START]
        self._counts = memory[_COUNTS_START:].cast("Q")

    def resume(self) -> None:
        """Passes on what a killed copier had read. An uncounted read ends where the zeros begin."""
        self._pass_on(self._counts[_TAKEN] or len(bytes(self._chunk).rstrip(b"\0")))

    def copy_chunk(self) -> bool:
        """Returns False at the end of the input."""
        size = os.readv(_SOURCE, [self._chunk])
        self._pass_on(size)
        return size > 0

    def _pass_on(self, size: int) -> None:
        """Writes in whole lines that a pipe takes at once, since others may write to it too."""
        counts, data = self._counts, bytes(self._chunk[:size])
        is_new, counts[_TAKEN] = not counts[_TAKEN], size
        if data and is_new:
            self._ring.add(data)
        while (start := counts[_PASSED]) < size:
            end = start + select.PIPE_BUF
            if end < size:
                end = data.rfind(b"\n", start, end) + 1 or end
            try:
                counts[_PASSED] += os.write(_SINK, data[start:end])
            except BlockingIOError:
                select.select([], [_SINK], [])
        self._chunk[:size] = bytes(size)
        counts[_TAKEN] = 0
        counts[_PASSED] = 0


class _Keyboard:
    """A full-screen program sets the mode of our terminal, and a pager reads its keys there."""

    def __init__(self, job: int, file: int) -> None:
        self._job, self._file = job, file
        self._modes: tuple[list[Any], list[Any]] | None = None  # the real one's, and ours
        with contextlib.suppress(ValueError, EOFError):  # none were ever saved
            self._modes = marshal.loads(os.pread(file, _FILE_SIZE - _MODES_START, _MODES_START))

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
            self._save_modes((before, termios.tcgetattr(_SINK)))

    def give_back(self) -> None:
        """Restores the terminal's mode, unless a shell has set its own since."""
        if self._modes:
            if termios.tcgetattr(_SINK) == self._modes[1]:
                termios.tcsetattr(_SINK, termios.TCSANOW, self._modes[0])
            self._save_modes(None)

    def pass_on_keys(self) -> None:
        """Forwards the keys that nobody takes: curses reads the real terminal itself."""
        time.sleep(_KEYS_UNCLAIMED_AFTER)
        waiting = struct.unpack("i", fcntl.ioctl(_SINK, termios.FIONREAD, bytes(4)))[0]
        is_readable = fcntl.fcntl(_SINK, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        if waiting and is_readable and select.select([], [_SOURCE], [], 0)[1]:
            os.write(_SOURCE, os.read(_SINK, waiting))

    def _save_modes(self, modes: tuple[list[Any], list[Any]] | None) -> None:
        self._modes = modes
        os.pwrite(self._file, marshal.dumps(modes), _MODES_START)

    def _is_in_the_foreground(self) -> bool:
        try:
            with open(f"/proc/{self._job}/stat", "rb") as file:
                _, _, group, _, _, foreground, *_ = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return False
        return group == foreground


def main(ring_descriptor: int, requests: int, job: int = 0) -> None:
    """Returns when either side has gone, which the other then sees as it would have anyway."""
    with contextlib.suppress(ImportError, OSError):  # `run` continues it too, while that lives
        _continue_whenever_stopped()
    transfer = _Transfer(ring_descriptor)
    keyboard = _Keyboard(job, ring_descriptor) if os.isatty(_SINK) else None
    try:
        try:
            _copy(transfer, requests, keyboard)
        finally:
            if keyboard:
                keyboard.give_back()
    except (OSError, termios.error):
        return


def _continue_whenever_stopped() -> None:
    """Starts a timer of the kernel that sends this process SIGCONT."""
    import ctypes  # a Python can be built without it

    # The kernel suspends a timer whose signal is ignored or blocked.
    signal.signal(signal.SIGCONT, lambda *_: None)
    signal.siginterrupt(signal.SIGCONT, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCONT])
    library = ctypes.CDLL(None)
    if not hasattr(library, "timer_create"):  # before glibc 2.34
        library = ctypes.CDLL("librt.so.1")
    timer, event = ctypes.c_void_p(), struct.pack("Pi", 0, signal.SIGCONT).ljust(64, b"\0")
    period = struct.pack("ll", *divmod(int(LONGEST_STOP * 10**9), 10**9))
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
        library.timer_settime(timer, 0, 2 * period, None)


def _copy(transfer: _Transfer, requests: int, keyboard: _Keyboard | None) -> None:
    transfer.resume()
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
            if not transfer.copy_chunk():
                return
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


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
