"""Puts copiers into the command's streams, if nothing else can read its exceptions and steps."""

import contextlib
import fcntl
import os
import signal
import socket
import stat
import subprocess
import sys
import termios
from collections.abc import Iterator, Sequence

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

    def __init__(self, job: int = 0, stream: int = _STDERR) -> None:
        self._job, self._stream = job, stream
        sink = os.fstat(stream)
        # Through one copier, so that the two keep their order.
        self.streams = [each for each in (_STDOUT, _STDERR) if _leads_to(each, sink)]
        source, self.entrance = _terminal_like(stream) if os.isatty(stream) else os.pipe()
        self._terminal = os.ttyname(self.entrance) if os.isatty(stream) else None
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
                    stdout=stream,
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
        """Starts the copier of stderr, if it needs one."""
        return next(cls.start_all(command, job, [_STDERR]), None)

    @classmethod
    def start_all(
        cls, command: list[str], job: int, streams: Sequence[int] = (_STDERR, _STDOUT)
    ) -> "Iterator[Copying]":
        """Starts one for each stream, unless the engine can read it or none may stand in it."""
        for stream in streams:
            try:
                if _needs_copier(command, stream):
                    yield cls(job, stream)
            except Exception as error:
                what = "stderr for exceptions" if stream == _STDERR else "stdout for steps"
                complain(f"cannot watch this job's {what}: {describe_error(error)}")
                return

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
                size = fcntl.ioctl(self._stream, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
            finally:
                os.close(terminal)
            os.killpg(os.getpgid(self._job), signal.SIGWINCH)


def _needs_copier(command: list[str], stream: int) -> bool:
    try:
        sink = os.fstat(stream)
    except OSError:  # it is closed
        return False
    is_a_file = stat.S_ISREG(sink.st_mode)
    is_read = stat.S_ISFIFO(sink.st_mode) or os.isatty(stream)
    if stream == _STDOUT and (not is_read or _leads_to(_STDERR, sink)):
        return False
    options = [word for word in command[1:] if word.startswith("-")]
    is_a_prompt = os.path.basename(command[0]) in SHELLS and options == command[1:]
    return not is_a_file and not is_a_prompt and os.get_inheritable(stream)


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
