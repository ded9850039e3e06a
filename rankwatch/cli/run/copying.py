"""Puts copiers into the command's streams, if nothing else can read its exceptions and steps."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import stat
import subprocess
import sys
import termios
import time
from collections.abc import Iterator, Sequence

from rankwatch import linux
from rankwatch.cli.output import complain, describe_error
from rankwatch.cli.run.signals import start_thread
from rankwatch.model.errors import RankwatchError
from rankwatch.model.messages import msg
from rankwatch.model.process import SHELLS
from rankwatch.sources.streams import copier

_STDOUT, _STDERR = 1, 2
_START_DEADLINE = _CATCH_UP_DEADLINE = 10.0
# A killed copier is started again, and `cat` stands in for one that fails. Status 0 says that the
# copying is over. The shell's command line says neither rankwatch nor python, so that a kill by
# those patterns, which also ends `run`, spares it.
_SCRIPT = """
trap "" HUP INT QUIT TERM USR1 USR2 ALRM TSTP TTIN TTOU
until "$PROGRAM" -IS "$COPIER" "$@"; do
    [ $? = 137 ] || { cat; [ $? = 137 ] || exit 0; }
done
"""


class Copying:
    """A running copier. The command's descriptors `streams` are to be replaced with `entrance`.

    The copier, its shell and `run` each hold the other end, so the job finds its output open while
    one of them lives. The shell restarts the copier, and `run` restarts both.
    """

    def __init__(self, job: int = 0, stream: int = _STDERR) -> None:
        self._job, self._stream, self._is_abandoned = job, stream, False
        sink = os.fstat(stream)
        # Through one copier, so that the two keep their order.
        self.streams = [each for each in (_STDOUT, _STDERR) if _leads_to(each, sink)]
        self._source, self.entrance = _terminal_like(stream) if os.isatty(stream) else os.pipe()
        self._terminal = os.ttyname(self.entrance) if os.isatty(stream) else None
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as held:
            undo.callback(os.close, self.entrance)
            held.callback(os.close, self._source)
            found = os.fstat(self.entrance)
            name = copier.RING_NAME.format(found.st_dev, found.st_ino, sink.st_dev, sink.st_ino)
            self.ring = linux.memfd_create(name)
            os.ftruncate(self.ring, copier.RING_SIZE)
            self._requests, self._answers = socket.socketpair()
            held.enter_context(self._answers)
            alive = self._start_shell()
            undo.callback(self.abandon)
            ends = held.pop_all()
            if not start_thread(lambda: self._keep_running(alive, ends)):
                ends.close()
            # A pipe that nothing reads would block the job.
            if not self._ask(_START_DEADLINE):
                raise RankwatchError(msg("the process that copies the output did not start"))
            undo.pop_all()

    def _start_shell(self) -> socket.socket:
        """Returns a socket that becomes readable once the shell and its copier are both gone."""
        ours, theirs = socket.socketpair()
        passed = [self.ring, self._answers.fileno()]
        with theirs:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "sh", *map(str, passed), str(self._job)],
                stdin=self._source,
                stdout=self._stream,
                stderr=subprocess.DEVNULL,
                pass_fds=[*passed, theirs.fileno()],
                cwd="/",
                env=_loader_settings() | {"PROGRAM": sys.executable, "COPIER": copier.__file__},
                start_new_session=True,
            )
        return ours

    def _keep_running(self, alive: socket.socket, ends: contextlib.ExitStack) -> None:
        """Continues and restarts the shell and the copier, and closes `ends` when they are done."""
        with ends:
            while True:
                with alive:
                    gone = select.poll()
                    gone.register(alive, select.POLLIN)
                    # A stopped grandchild is not announced. Unreaped, the shell keeps its group.
                    while not gone.poll(copier.LONGEST_STOP * 1000):
                        os.killpg(self._shell.pid, signal.SIGCONT)
                status = self._shell.wait()
                if status == 0 or self._is_abandoned:
                    return
                if status > 0:  # it could not fork
                    time.sleep(copier.LONGEST_STOP)
                alive = self._restart_shell()

    def _restart_shell(self) -> socket.socket:
        """Tries until there is the memory and a process to spare."""
        while True:
            with contextlib.suppress(OSError):
                return self._start_shell()
            time.sleep(copier.LONGEST_STOP)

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
                reason = describe_error(error)
                complain(
                    msg("cannot watch this job's stderr for exceptions: {reason}", reason=reason)
                    if stream == _STDERR
                    else msg("cannot watch this job's stdout for steps: {reason}", reason=reason)
                )
                return

    def abandon(self) -> None:
        """Ends a copier that the job has not written to."""
        self._is_abandoned = True
        with contextlib.suppress(ProcessLookupError):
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
