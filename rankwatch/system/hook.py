"""Hands events to a command of the user's, one at a time and without holding anything up."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Callable

from rankwatch import linux
from rankwatch.model.listings import EventRow
from rankwatch.model.messages import msg, plural

DEADLINE = 60
MAX_WAITING = 256
UNIT_PREFIX = "rankwatch-hook-"


class Hook:
    """Runs the command for each event; with `in_own_unit` outside the service's sandbox."""

    def __init__(
        self, command: str, complain: Callable[[str], None], in_own_unit: bool = False
    ) -> None:
        self._command, self._complain, self._in_own_unit = command, complain, in_own_unit
        self._waiting: queue.Queue[EventRow | None] = queue.Queue()
        self._process: subprocess.Popen[bytes] | None = None
        self._submitted = self._finished = 0
        self._has_given_up = False
        self._starting = threading.Lock()
        self._done = threading.Event()
        threading.Thread(target=self._work, name="hook", daemon=True).start()

    def submit(self, event: EventRow) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._submitted += 1
            self._waiting.put(event)
        else:
            self._complain(
                msg(
                    "the on-event command is {number} events behind; one event is dropped",
                    number=MAX_WAITING,
                )
            )

    def finish(self, deadline: float | None = None) -> None:
        self._waiting.put(None)
        if not self._done.wait(deadline):
            self.give_up()

    def give_up(self) -> None:
        with self._starting:
            self._has_given_up = True
        if unfinished := self._submitted - self._finished:
            self._complain(
                plural(
                    unfinished,
                    "the on-event command did not finish {count} event",
                    "the on-event command did not finish {count} events",
                )
            )
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGTERM)

    def _work(self) -> None:
        # A command inherits the blocked signals of the thread that starts it.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        while (event := self._waiting.get()) and not self._has_given_up:
            try:
                problem = self._run(event, blocked)
            except OSError as error:
                problem = msg(
                    "the on-event command for a {kind} event cannot be started: {reason}",
                    kind=event.kind,
                    reason=error.strerror,
                )
            self._finished += 1
            if problem and not self._has_given_up:
                self._complain(problem)
        self._done.set()

    def _run(self, event: EventRow, blocked: set[int | signal.Signals]) -> str | None:
        variables = _variables(event)
        command = ["/bin/sh", "-c", self._command]
        if self._in_own_unit:
            command = _in_a_unit(variables | {"RANKWATCH_COMMAND": self._command})
        # From a file, so that a command that does not read its input blocks nothing.
        with os.fdopen(linux.memfd_create("event"), "w+") as given, self._starting:
            if self._has_given_up:
                return None
            print(json.dumps(event.to_dict()), file=given, flush=True)
            given.seek(0)
            process = self._process = subprocess.Popen(
                command,
                stdin=given,
                stdout=2,  # stdout is the job's
                env=os.environ | variables,
                start_new_session=True,
                preexec_fn=_unblock_signals if blocked else None,
            )
        try:
            status = process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return msg(
                "the on-event command for a {kind} event timed out after {seconds} s, and was "
                "killed",
                kind=event.kind,
                seconds=DEADLINE,
            )
        if not status:
            return None
        return msg(
            "the on-event command for a {kind} event ended with status {status}",
            kind=event.kind,
            status=status,
        )


def _variables(event: EventRow) -> dict[str, str]:
    """Returns only numbers and rankwatch's own words, so that a shell can use them unquoted."""
    pids = [event.launcher_pid] if event.launcher_pid else event.rank_pids
    values = {"EVENT": event.kind, "JOB": event.job, "CAUSE": event.cause or ""}
    values["PIDS"] = " ".join(map(str, pids))
    return {f"RANKWATCH_{name}": value for name, value in values.items()}


def _in_a_unit(variables: dict[str, str]) -> list[str]:
    return [
        "systemd-run", "--quiet", "--wait", "--pipe", "--collect",
        f"--unit={UNIT_PREFIX}{os.urandom(6).hex()}",
        f"--property=RuntimeMaxSec={DEADLINE}",
        *(f"--setenv={name}={value}" for name, value in variables.items()),
        # By way of a variable, since systemd would expand those in the command itself.
        "/bin/sh", "-c", 'eval "$RANKWATCH_COMMAND"',
    ]  # fmt: skip


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
