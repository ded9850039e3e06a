"""A command on a pseudo-terminal, and what a person would see there."""

import contextlib
import fcntl
import os
import struct
import termios
import weakref

import pyte


class Screen:
    def __init__(self, host, *argv, lines=24, columns=80, env=None):
        self._master, self._slave = os.openpty()
        weakref.finalize(self, os.close, self._master)
        self.written = b""
        self.emulated = pyte.Screen(columns, lines)
        self.emulated.write_process_input = self.type  # a shell may ask what terminal it has
        self._stream = pyte.ByteStream(self.emulated)
        self.resize(lines, columns)
        self.first_modes = self.modes
        self.started = host.start(
            "setsid", "--ctty", "sh", "-c", 'exec "$@" >&0', "-", *argv,
            stdin=self._slave, stderr=self._slave, start_new_session=False,
            env={"TERM": "xterm", "NO_COLOR": "", "LC_ALL": "C.UTF-8", **(env or {})},
        )  # fmt: skip
        os.close(self._slave)

    @property
    def modes(self):
        return termios.tcgetattr(self._master)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.emulated.display).rstrip()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, lines, columns):
        self.emulated.resize(lines, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def until(self, condition):
        """Returns the text on the screen once that holds of it."""
        while not condition(self.text):
            assert self._read(), f"it ended, showing:\n{self.text}"
        return self.text

    def expect(self, *texts):
        return self.until(lambda shown: all(str(each) in shown for each in texts))

    def finish(self):
        """The exit status."""
        while self._read():
            pass
        return self.started.wait()

    def _read(self):
        with contextlib.suppress(OSError):
            chunk = os.read(self._master, 65536)
            self.written += chunk
            self._stream.feed(chunk)
            return chunk
        return b""
