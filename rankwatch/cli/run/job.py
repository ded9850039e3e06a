"""Sets up the watching of `run`'s command, waits for it, and reports."""

import contextlib
import os
import signal
import sys
import time

from rankwatch.cli.output import as_json, complain, describe_error, paint_for, tell
from rankwatch.cli.run.child import Child, exit_like
from rankwatch.cli.run.command import cannot_run
from rankwatch.cli.run.copying import Copying
from rankwatch.cli.run.on_event import EventForwarder
from rankwatch.cli.run.signals import Relay, unless_interrupted
from rankwatch.cli.run.stalls import StallPrinter
from rankwatch.cli.run.watcher import Watcher
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.render.answer import render_answer


class WatchedJob:
    """Starts the command. If that raises, it has not started, and no helper is left either."""

    def __init__(
        self,
        command: list[str],
        report_path: str | None,
        tier: str | None,
        direct_output: bool,
        on_event: str | None,
        hook: bool = False,
    ) -> None:
        self._report_path = _writable(report_path) if report_path else None
        with contextlib.ExitStack() as undo:
            self._child = child = Child(command)
            undo.callback(child.abandon)
            self._watcher = watcher = Watcher(child.pid, command, tier, hook)
            undo.callback(watcher.abandon)
            needs_copier = not watcher.sees_output and not direct_output
            self._copiers: list[Copying] = []
            for copying in Copying.start_all(command, child.pid) if needs_copier else ():
                undo.callback(copying.abandon)
                watcher.output_is_copied(copying.ring)
                self._copiers.append(copying)
            self._relay = Relay(child.pid, self._on_signal)
            undo.callback(self._relay.abandon)
            self._forwarder = _forward_events(on_event, watcher, child.pid) if on_event else None
            streams = self._copiers[0].streams if self._copiers else []
            first, second, *_ = (*(each.entrance for each in self._copiers), None, None)
            failure = child.release(streams, first, watcher.hook_folder, second)
            undo.pop_all()
        self._stalls = StallPrinter(watcher, child.pid)
        self._has_executed = not failure
        if failure:
            complain(cannot_run(command[0], failure))

    def wait(self) -> int:
        """Waits for the command, and ends as it did."""
        # The child stays a zombie until the engine has read its status.
        status = self._relay.until_exit()
        self._stalls.finish()
        try:
            self._report(status, time.monotonic_ns())
        except Exception as error:
            complain(msg("cannot report on this job: {reason}", reason=describe_error(error)))
        return exit_like(status)

    def _on_signal(self, received: signal.struct_siginfo) -> None:
        self._watcher.signal_received(received)
        from_the_terminal = received.si_signo == signal.SIGWINCH and not received.si_pid
        for copying in self._copiers if from_the_terminal else ():
            copying.follow_size()

    def _report(self, status: int, ended: int) -> None:
        forwarder = self._forwarder
        behind = [copying for copying in self._copiers if not copying.catch_up()]
        try:
            report = self._watcher.finish(status, ended)
            os.waitpid(self._child.pid, 0)
            if self._report_path:
                _write_report(report, self._report_path)
        finally:
            # The job would have waited for a slow reader too, and a container may end with `run`.
            if behind:
                unless_interrupted(lambda: [copying.catch_up(None) for copying in behind])
        for warning in self._watcher.store_warnings:
            complain(warning)
        # Whatever the status, since `| tee` hides a rank's.
        if (report.root_cause or report.job.past_failures) and self._has_executed:
            tell(_verdict(report))
        if forwarder:
            unless_interrupted(forwarder.finish)
            forwarder.give_up()
        self._watcher.close(report)


def _forward_events(command: str, watcher: Watcher, pid: int) -> EventForwarder | None:
    try:
        return EventForwarder(command, watcher.client(), pid)
    except Exception as error:
        complain(msg("--on-event will get no events: {reason}", reason=describe_error(error)))
        return None


def _verdict(report: Report) -> str:
    answer = render_answer(report, paint_for(sys.stderr))
    if "\n" not in answer:
        return f"rankwatch: {answer}"
    return f"\n{' rankwatch '.center(80, '-')}\n{answer}"


def _writable(path: str) -> str | None:
    """Returns the absolute path, or complains now rather than after a week of training."""
    path = os.path.abspath(path)
    if problem := _why_not_writable(path):
        complain(msg("the report cannot be written to {path}: {reason}", path=path, reason=problem))
        return None
    return path


def _why_not_writable(path: str) -> str | None:
    """Returns the obstacle, if any. A missing folder is none, since the job may yet create it."""
    if os.path.isdir(path):
        return msg("it is a folder")
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if nearest != path and not os.path.isdir(nearest):
        return msg("{path} is not a folder", path=nearest)
    return None if os.access(nearest, os.W_OK) else msg("{path} is not writable", path=nearest)


def _write_report(report: Report, path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            file.write(as_json(report) + "\n")
    except OSError as error:
        complain(
            msg(
                "the report cannot be written to {path}: {reason}", path=path, reason=error.strerror
            )
        )
