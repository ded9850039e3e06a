"""The process that becomes the command."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
from collections.abc import Sequence
from typing import NoReturn

from rankwatch.cli.output import describe_error
from rankwatch.cli.run.command import NOT_EXECUTABLE, Command
from rankwatch.model.errors import RankwatchError
from rankwatch.sources.python import hook

# Begins what the child reports if it failed before it could try to execute the command.
_OWN_FAILURE = "\0"
_MAX_REASON = 4096
_MAX_MESSAGE = 8192


class Child:
    """A process that is held before its exec, so that the engine sees all of the command's life."""

    def __init__(self, command: list[str]) -> None:
        original = Command(command)
        gate, ours = _above_stderr([end.detach() for end in socket.socketpair()])
        self._gate = socket.socket(fileno=ours)
        self._failure, failure = _above_stderr(os.pipe())
        # With SIGCHLD ignored, the kernel would discard the exit status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._gate.close()
                _become(original, gate, failure)
            except Exception as error:
                os.write(failure, f"{_OWN_FAILURE}{describe_error(error)}".encode(errors="replace"))
            finally:
                os._exit(NOT_EXECUTABLE)
        os.close(gate)
        os.close(failure)

    def release(
        self,
        streams: Sequence[int] = (),
        replacement: int | None = None,
        hook_folder: str | None = None,
        for_stdout: int | None = None,
    ) -> str | None:
        """Lets it execute the command, with `replacement` in place of `streams`.

        `for_stdout` replaces only that, and is for a stdout that is not among `streams`.
        With `hook_folder`, the hook is loaded and writes its records there.
        Returns why the command could not be executed. Raises only if that was never tried.
        """
        passed = [each for each in (replacement, for_stdout) if each is not None]
        message = bytes([*streams, 0]) + os.fsencode(hook_folder or "")
        # A signal can have ended the child already, as it would have ended the command.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._gate, [message], passed)
        self._gate.close()
        for descriptor in passed:
            os.close(descriptor)
        reason = os.read(self._failure, _MAX_REASON).decode(errors="replace")
        os.close(self._failure)
        if reason.startswith(_OWN_FAILURE):
            raise RankwatchError(reason.removeprefix(_OWN_FAILURE))
        return reason or None

    def abandon(self) -> None:
        """Ends and reaps a child that has not executed the command."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def exit_like(status: int) -> int:
    """Returns the command's exit code, or dies of its signal, which a shell can tell apart."""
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
    """Keeps our core from replacing the command's. A limit of 1 also stops one into a pipe."""
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if most else 0, most))


def _above_stderr(ends: Sequence[int]) -> tuple[int, int]:
    """Renumbers both, so that a closed stdin or stdout stays closed for the command."""
    reading, writing = (fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends)
    for end in ends:
        os.close(end)
    return reading, writing


def _become(command: Command, gate: int, failure: int) -> NoReturn:
    command.restore_signals()
    message, replacements, _, _ = socket.recv_fds(socket.socket(fileno=gate), _MAX_MESSAGE, 2)
    if not message:  # `run` was killed, as the command would have been
        os._exit(1)
    streams, _, hook_folder = message.partition(b"\0")
    if hook_folder:
        command.load_hook(os.path.dirname(hook.__file__), hook_folder)
    for replacement, replaced in zip(replacements, (streams, [1]), strict=False):
        for stream in replaced:
            os.dup2(replacement, stream)
        os.close(replacement)
    status, reason = command.execute()
    os.write(failure, reason.encode())
    os._exit(status)
