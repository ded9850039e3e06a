"""Starts the command with exactly what `run` itself was given."""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import socket
from collections.abc import Sequence
from typing import NoReturn

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


class Child:
    """Forked at once, and held before its exec so that the engine sees all of its life."""

    def __init__(self, command: list[str]) -> None:
        gate, self._gate = _above_stderr([each.detach() for each in socket.socketpair()])
        self._failure, failure = _above_stderr(os.pipe())
        # With SIGCHLD ignored, the kernel would discard the exit status.
        on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._gate)
                signal.signal(signal.SIGCHLD, on_child_exit or signal.SIG_DFL)
                _become(command, gate, failure)
            finally:
                os._exit(_NOT_EXECUTABLE)
        os.close(gate)
        os.close(failure)

    def release(self, streams: Sequence[int] = (), replacement: int | None = None) -> str | None:
        """Returns why the command could not be executed. `replacement` is handed over to it."""
        passed = [] if replacement is None else [replacement]
        # It fails if a signal has ended the child already.
        with socket.socket(fileno=self._gate) as gate, contextlib.suppress(OSError):
            socket.send_fds(gate, [bytes([0, *streams])], passed)
        for each in passed:
            os.close(each)
        with open(self._failure, "rb") as failure:
            return failure.read().decode() or None


def exit_like(status: int) -> int:
    """Dies of the command's signal, since a shell treats that differently from 128 + signal."""
    if not os.WIFSIGNALED(status):
        return os.WEXITSTATUS(status)
    number = os.WTERMSIG(status)
    _forbid_core_dump()
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    return 128 + number  # a container's init is immune to its own signals


def _forbid_core_dump() -> None:
    """It would replace the command's. A limit of 1 also stops a dump into a pipe."""
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if most else 0, most))


def _above_stderr(ends: Sequence[int]) -> tuple[int, int]:
    """So that a closed stdin or stdout stays closed for the command."""
    reading, writing = (fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends)
    for end in ends:
        os.close(end)
    return reading, writing


def _become(command: list[str], gate: int, failure: int) -> NoReturn:
    # Python changed these at its start.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    environment = _original_environment()
    streams, replacements, _, _ = socket.recv_fds(socket.socket(fileno=gate), 3, 1)
    if not streams:  # `run` was killed, as the command would have been
        os._exit(1)
    for replacement in replacements:
        for stream in streams[1:]:
            os.dup2(replacement, stream)
        os.close(replacement)
    try:
        _execute(command, environment)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        reason = "command not found" if missing and "/" not in command[0] else error.strerror
        os.write(failure, str(reason).encode())
        os._exit(_NOT_FOUND if missing else _NOT_EXECUTABLE)


def _execute(command: list[str], environment: dict[bytes, bytes]) -> NoReturn:
    if not command[0]:
        raise FileNotFoundError
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script without a #! line, which shells and execvp(3) hand to sh.
    os.execve("/bin/sh", ["sh", "-c", '"$@"', "sh", *command], environment)


def _original_environment() -> dict[bytes, bytes]:
    """In the C locale, Python sets LC_CTYPE at its start (PEP 538)."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [each for each in file.read().split(b"\0") if each.startswith(b"LC_CTYPE=")]
        environment.pop(b"LC_CTYPE", None)
        if given:
            environment[b"LC_CTYPE"] = given[0].partition(b"=")[2]
    return environment
