"""Puts a copier into the command's stderr, where that is the only way to read its exceptions."""

import contextlib
import fcntl
import os
import signal
import socket
import stat
import subprocess
import sys
import termios

from rankwatch import linux
from rankwatch.cli.output import complain, describe_error
from rankwatch.model.errors import RankwatchError
from rankwatch.model.process import SHELLS
from rankwatch.sources.streams import copier

_STDOUT, _STDERR = 1, 2
_START_DEADLINE = _CATCH_UP_DEADLINE = 10.0
# Whatever ends the copier, the job must find its output still open. The shell's command line does
# not say rankwatch, so that a kill by that pattern spares it.
_SCRIPT = 'trap "" HUP INT QUIT TERM USR1 USR2 TTOU; "$PYTHON" -IS "$COPIER" "$@" || exec cat'


class Copying:
    """A running copier. The command's descriptors `streams` are to be replaced with `entrance`."""

    def __init__(self, job: int = 0) -> None:
        self._job = job
        sink = os.fstat(_STDERR)
        # Through one copier, so that the two keep their order.
        self.streams = [stream for stream in (_STDOUT, _STDERR) if _leads_to(stream, sink)]
        source, self.entrance = _terminal_like(_STDERR) if os.isatty(_STDERR) else os.pipe()
        self._terminal = os.ttyname(self.entrance) if os.isatty(_STDERR) else None
        try:
            found = os.fstat(self.entrance)
            name = copier.RING_NAME.format(found.st_dev, found.st_ino, sink.st_dev, sink.st_ino)
            self.ring = linux.memfd_create(name)
            os.ftruncate(self.ring, copier.RING_SIZE)
            self._requests, theirs = socket.socketpair()
            with theirs:
                passed = [self.ring, theirs.fileno()]
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT, "sh", *map(str, passed), str(job)],
                    stdin=source,
                    stdout=_STDERR,
                    stderr=subprocess.DEVNULL,
                    pass_fds=passed,
                    cwd="/",
                    env=_loader_settings() | {"PYTHON": sys.executable, "COPIER": copier.__file__},
                    start_new_session=True,
                )
            # A pipe that nothing reads would end the job at its first word.
            if not self._ask(_START_DEADLINE):
                self.abandon()
                raise RankwatchError("the copier did not start")
        except Exception:
            os.close(self.entrance)
            raise
        finally:
            os.close(source)

    @classmethod
    def start(cls, command: list[str], job: int = 0) -> "Copying | None":
        """Starts a copier, unless the engine can read stderr itself or none may stand in it."""
        try:
            return cls(job) if _needs_copier(command) else None
        except Exception as error:
            complain(f"cannot watch this job's stderr for exceptions: {describe_error(error)}")
            return None

    def abandon(self) -> None:
        """Ends a copier that the job has not written to."""
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.wait()

    def catch_up(self, deadline: float | None = _CATCH_UP_DEADLINE) -> bool:
        """Waits until all output is copied, for the verdict to use and follow. False if late."""
        return self._ask(deadline) is not None

    def _ask(self, deadline: float | None) -> bytes | None:
        """Returns the copier's answer: empty if it is gone, and None if it is late."""
        self._requests.settimeout(deadline)
        try:
            self._requests.send(b".", socket.MSG_NOSIGNAL)
            return self._requests.recv(1)
        except OSError as error:
            return None if isinstance(error, TimeoutError) else b""

    def follow_size(self) -> None:
        """The job was told of a new size before its terminal had it, so it is told again."""
        if not self._terminal:
            return
        with contextlib.suppress(OSError):
            terminal = os.open(self._terminal, os.O_WRONLY | os.O_NOCTTY)
            try:
                size = fcntl.ioctl(_STDERR, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
            finally:
                os.close(terminal)
            os.killpg(os.getpgid(self._job), signal.SIGWINCH)


def _needs_copier(command: list[str]) -> bool:
    try:
        is_a_file = stat.S_ISREG(os.fstat(_STDERR).st_mode)
    except OSError:  # it is closed
        return False
    options = [word for word in command[1:] if word.startswith("-")]
    is_a_prompt = os.path.basename(command[0]) in SHELLS and options == command[1:]
    return not is_a_file and not is_a_prompt and os.get_inheritable(_STDERR)


def _leads_to(descriptor: int, sink: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), sink)
    except OSError:
        return False


def _terminal_like(terminal: int) -> tuple[int, int]:
    """The real one still turns newlines into line ends, so this one must not."""
    master, slave = os.openpty()
    settings = termios.tcgetattr(terminal)
    settings[1] &= ~termios.OPOST
    settings[3] |= termios.ICANON  # so that the copier can tell when a program takes it over
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    fcntl.ioctl(slave, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    return master, slave


def _loader_settings() -> dict[str, str]:
    """A Python from a cluster's modules needs this to start."""
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
