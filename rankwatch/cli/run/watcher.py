"""`run`'s link to an engine: the node's daemon, or else one that it starts for itself."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

from rankwatch.cli.output import complain, complaints, describe_error
from rankwatch.cli.run.signals import start_thread
from rankwatch.client.connection import Connection
from rankwatch.client.locate import engine_address
from rankwatch.client.node import NodeClient
from rankwatch.client.protocol import DAEMON, socket_path
from rankwatch.model.errors import RankwatchError, Unreachable
from rankwatch.model.finished import Finished
from rankwatch.model.messages import edit_values, msg
from rankwatch.model.report import Report
from rankwatch.model.requests import (
    FinishCommand,
    OutputCopied,
    SignalReceived,
    WatchCommand,
    Watching,
)
from rankwatch.model.text import decode
from rankwatch.sources import proc
from rankwatch.sources.python.memory_access import open_for_engine
from rankwatch.store import state_folder

DAEMON_DEADLINE = 5.0
ENGINE_DEADLINE = 30.0
COMPILING_DEADLINE = 600.0
REPORT_DEADLINE = 15.0
SIGNAL_DEADLINE = 0.1
EXIT_DEADLINE = 2.0
STORE_DEADLINE = 0.8
_REAPING_DEADLINE = 0.2
MAX_COMMAND = 4095
_REPORTED_SIGNALS = signal.valid_signals() - {
    signal.SIGCHLD, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU,
    signal.SIGURG, signal.SIGWINCH,
}  # fmt: skip
# A signal to the whole group can end the command before `run` has woken up to it.
_WAKE_UP_NANOSECONDS = 5_000_000


class Watcher:
    def __init__(self, pid: int, command: list[str], tier: str | None, hook: bool = False) -> None:
        self._pid, self._wants_hook = pid, hook
        joined = b"\0".join(map(os.fsencode, command))[:MAX_COMMAND]
        self._command = decode(joined).split("\0")
        self._engine: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._first_job: str | None = None
        self._problem: str | None = None
        self._is_saved = True
        self.store_warnings: list[str] = []  # known once the command has finished
        self.sees_output = True
        self.hook_folder: str | None = None
        with contextlib.suppress(RankwatchError):
            if not tier:
                self._begin(Connection.open(socket_path(), DAEMON_DEADLINE))
                return
        try:
            self._begin(self._start_engine(tier))
        except Exception as error:
            self._problem = _of_the_engine(describe_error(error))
            complain(
                msg("cannot watch this job, but it still runs: {reason}", reason=self._problem)
            )
            if self._engine:
                self._engine.kill()

    @property
    def is_watching(self) -> bool:
        return self._connection is not None

    def abandon(self) -> None:
        """Stops watching a command that has not started, and reaps the engine."""
        if self._engine:
            self._engine.kill()
            self._engine.wait()
            self._remove_hook_folder()
        if self._connection:
            self._connection.close()

    def client(self) -> NodeClient:
        """Returns a client for a further connection to the same engine."""
        own = proc.stat(os.getpid())
        return NodeClient(engine_address(*own.key) if self._engine and own else socket_path())

    def signal_received(self, info: signal.struct_siginfo) -> None:
        if not self._connection or info.si_signo not in _REPORTED_SIGNALS:
            return
        sent = info.si_code <= 0
        message = SignalReceived(
            number=info.si_signo,
            time=time.monotonic_ns() - _WAKE_UP_NANOSECONDS,
            sender_pid=info.si_pid if sent else None,
            sender_uid=info.si_uid if sent else None,
        )
        with contextlib.suppress(RankwatchError):
            self._connection.send(message)

    def output_is_copied(self, ring: int) -> None:
        if self._connection:
            with contextlib.suppress(RankwatchError):
                self._connection.send(OutputCopied(ring))

    def finish(self, status: int, ended: int) -> Report:
        if self._connection:
            try:
                self._connection.set_timeout(REPORT_DEADLINE)
                finished = self._connection.ask(FinishCommand("\n".join(complaints)), Finished)
                self._is_saved, self.store_warnings = finished.is_saved, finished.warnings
                return finished.report()
            except RankwatchError as error:
                if not self._engine and (report := self._ask_restarted_daemon()):
                    return report
                self._problem = _of_the_engine(str(error))
                complain(msg("can no longer watch this job: {reason}", reason=self._problem))

        from rankwatch.cli.run.unwatched import report_from_status

        if self._engine and self._connection:
            self._note_end(self._engine.pid, status, ended)
        return report_from_status(self._pid, self._command, status, ended, self._problem)

    def close(self, report: Report) -> None:
        if self._connection:
            self._connection.close()
        # An engine that still waits for the store goes on without `run`.
        if self._engine and self._engine.stdout and report.final and self._is_saved:
            # It closes its stdout when it is done. Removing its probes can take seconds more.
            select.select([self._engine.stdout], [], [], EXIT_DEADLINE)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._engine.wait(_REAPING_DEADLINE)
        if self._engine and self._engine.poll():
            self._remove_hook_folder()

    def _note_end(self, engine: int, status: int, ended: int) -> None:
        """Stores the end of a command whose engine has died, unless the store takes too long."""
        from rankwatch.cli.run.unwatched import note_end_in_store

        done = threading.Event()

        def note() -> None:
            try:
                note_end_in_store(engine, self._pid, status, ended)
            finally:
                done.set()

        start_thread(note)
        if not done.wait(STORE_DEADLINE):
            self.store_warnings = [msg("the store does not answer; this job's end is not recorded")]

    def _remove_hook_folder(self) -> None:
        """Does it for an engine that was killed."""
        if self.hook_folder:
            import shutil  # late, since it is slow to import

            shutil.rmtree(self.hook_folder, ignore_errors=True)

    def _begin(self, connection: Connection) -> None:
        request = WatchCommand(self._pid, self._command, self._wants_hook)
        try:
            watching = connection.ask(request, Watching)
        except RankwatchError:
            connection.close()
            raise
        for warning in watching.warnings:
            complain(warning)
        connection.set_timeout(SIGNAL_DEADLINE)
        self._connection, self._first_job = connection, watching.job
        self.sees_output, self.hook_folder = watching.sees_output, watching.hook_folder

    def _start_engine(self, tier: str | None) -> Connection:
        if not (command := proc.stat(self._pid)):
            raise Unreachable(msg("/proc does not show this pid namespace"))
        ours, theirs = socket.socketpair()
        opening, asking = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # A command line of its own, so that `pkill -f train.py` spares the engine.
        # Not isolated like a helper: a user's Python may need PYTHONHOME.
        program = (
            f"import sys; sys.path[:] = {[os.path.abspath(path) for path in sys.path]!r}; "
            "from rankwatch.daemon.embedded import main; "
            f"main(0, {state_folder()!r}, {tier!r}, {asking.fileno()})"
        )
        debugging = os.environ.get("RANKWATCH_DEBUG")
        # It runs in /, where it holds no mount and imports nothing of the job's.
        settings = {
            name: os.path.abspath(path)
            for name in ["RANKWATCH_CONFIG"]
            if (path := os.environ.get(name))
        }
        with theirs, asking:
            self._engine = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=None if debugging else subprocess.DEVNULL,
                pass_fds=[asking.fileno()],
                cwd="/",
                env=os.environ | settings,
                start_new_session=True,
            )
        start_thread(lambda: open_for_engine(opening, command.key))
        has_btf = os.path.exists("/sys/kernel/btf/vmlinux")
        may_compile = tier == "bcc" or (not tier and not has_btf and os.geteuid() == 0)
        return Connection(ours, COMPILING_DEADLINE if may_compile else ENGINE_DEADLINE)

    def _ask_restarted_daemon(self) -> Report | None:
        client, own = NodeClient(), None
        with contextlib.suppress(RankwatchError):
            report = client.why(self._pid)
            subject = report.finding(report.subject)
            if subject and subject.exit and subject.exit.time:
                own = report.replace(subject=None, other_matches=[])
        if own and (
            own.job.launcher or not own.root_cause or own.root_cause.cause != "exit_status"
        ):
            return own
        # A script's own status says less than the jobs that it ran.
        with contextlib.suppress(RankwatchError):
            inner = [job for job in client.jobs(limit=200) if job.within == self._first_job]
            if failed := [job for job in inner if job.cause]:
                return client.why(job=failed[0].id)
            if inner and not own:
                return client.why(job=inner[0].id)
        return own


def _of_the_engine(problem: str) -> str:
    """Returns a client's error with the engine in place of its DAEMON."""
    engine = msg("the rankwatch engine")
    return edit_values(problem, lambda text: text.replace(DAEMON, engine))
