"""An interactive shell on a pseudo-terminal."""

import fcntl
import os
import struct
import subprocess
import termios

from support.loopback import on_loopback

PROMPT = "[prompt]"


class Terminal:
    def __init__(self, host):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        self._unread = ""
        self._shell = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            stdin=slave, stdout=slave, stderr=slave, cwd=host.folder,
            env=on_loopback(host.environment | {"PS1": PROMPT, "HISTFILE": "", "TERM": "dumb"}),
        )  # fmt: skip
        os.close(slave)
        self.expect_prompt()
        self.type("stty -echo\n")
        self.expect_prompt()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text):
        """Returns what was printed before it."""
        while text not in self._unread:
            self._unread += os.read(self._master, 4096).decode(errors="replace")
        before, _, self._unread = self._unread.partition(text)
        return before

    def expect_prompt(self):
        return self.expect(PROMPT)

    def close(self):
        os.close(self._master)
        self._shell.wait()
