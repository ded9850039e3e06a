"""Executes the command with exactly what `run` itself was given.

This is all that a job needs of rankwatch, so it imports only the standard library.
"""

import contextlib
import errno
import os
import signal
import warnings  # noqa: F401 (os.execvpe imports it, when there may be no descriptor to spare)
from typing import NoReturn

from rankwatch.model.messages import msg

NOT_EXECUTABLE, NOT_FOUND = 126, 127
NO_SUCH_COMMAND = "command not found"


class Command:
    """The command with its environment and signals. To be made before `run` changes those."""

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self._environment = _original_environment()
        self._blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self._on_child_exit = signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL

    def restore_signals(self) -> None:
        """Undoes what Python changed at its start, and `run` since."""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, self._on_child_exit)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)
        # Last, so that one which `run` brought on itself while it was blocked is still ignored.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)

    def load_hook(self, module_folder: str, record_folder: bytes) -> None:
        """Has the command's interpreters import the sitecustomize in `module_folder`."""
        paths = [os.fsencode(module_folder), self._environment.get(b"PYTHONPATH")]
        self._environment[b"PYTHONPATH"] = b":".join(filter(None, paths))
        self._environment[b"RANKWATCH_HOOK_FOLDER"] = record_folder

    def execute(self) -> tuple[int, str]:
        """Replaces this process. If it cannot, returns a shell's exit status and the reason."""
        try:
            self._execute()
        except FileNotFoundError as error:
            return NOT_FOUND, str(error.strerror) if "/" in self._argv[0] else NO_SUCH_COMMAND
        except OSError as error:
            return NOT_EXECUTABLE, str(error.strerror)

    def _execute(self) -> NoReturn:
        if not self._argv[0]:
            raise FileNotFoundError
        try:
            os.execvpe(self._argv[0], self._argv, self._environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A script without a #! line, which shells and execvp(3) hand to sh.
        os.execve("/bin/sh", ["sh", "-c", '"$@"', "sh", *self._argv], self._environment)


def _original_environment() -> dict[bytes, bytes]:
    """Returns the environment without the LC_CTYPE that Python sets in the C locale (PEP 538)."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        environment.pop(b"LC_CTYPE", None)
        if given:
            environment[b"LC_CTYPE"] = given[0].partition(b"=")[2]
    return environment


def cannot_run(program: str, reason: str) -> str:
    """`reason` is plain text, since it can come through a pipe."""
    if reason == NO_SUCH_COMMAND:
        return msg("cannot run {program}: command not found", program=program)
    return msg("cannot run {program}: {reason}", program=program, reason=reason)
