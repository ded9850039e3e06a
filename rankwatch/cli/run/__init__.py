"""`rankwatch run`: whatever goes wrong with the watching, the command runs as it would have."""

import os
import signal
import sys
import time

from rankwatch.cli.output import as_json, complain, paint_for, tell
from rankwatch.cli.run.child import Child, exit_like
from rankwatch.cli.run.on_event import EventForwarder
from rankwatch.cli.run.signals import Relay, unless_interrupted
from rankwatch.cli.run.watcher import Watcher
from rankwatch.model.errors import RankwatchError
from rankwatch.model.report import Report
from rankwatch.render.answer import render_answer


def run(
    command: list[str],
    report_path: str | None,
    tier: str | None,
    direct_output: bool = False,
    on_event: str | None = None,
) -> int:
    report_path = report_path and os.path.abspath(report_path)
    if report_path and (problem := _why_not_writable(report_path)):
        complain(f"the report cannot be written to {report_path}: {problem}")
        report_path = None

    child = Child(command)
    watcher = Watcher(child.pid, command, tier)
    copying = None
    if not watcher.sees_output and not direct_output:
        from rankwatch.cli.run.copying import Copying

        if copying := Copying.start(command, child.pid):
            watcher.output_is_copied(copying.ring)

    def on_signal(received: signal.struct_siginfo) -> None:
        watcher.signal_received(received)
        from_the_terminal = received.si_signo == signal.SIGWINCH and not received.si_pid
        if copying and from_the_terminal:
            copying.follow_size()

    relay = Relay(child.pid, on_signal)
    forwarder = _forward_events(on_event, watcher, child.pid) if on_event else None
    failure = child.release(copying.streams, copying.entrance) if copying else child.release()
    if failure:
        complain(f"cannot run {command[0]}: {failure}")
    # The child stays a zombie until the engine has read its status.
    status = relay.until_exit()
    ended = time.monotonic_ns()
    is_behind = copying and not copying.catch_up()
    report = watcher.finish(status, ended)
    os.waitpid(child.pid, 0)

    if report_path:
        _write_report(report, report_path)
    # The job would have waited for a slow reader too, and a container may end with `run`.
    if copying and is_behind:
        unless_interrupted(lambda: copying.catch_up(None))
    root = report.root_cause
    # A script may tolerate a failing step, but a kill that `| tee` hides is still news.
    if root and not failure and (status or root.cause != "exit_status"):
        tell(_verdict(report))
    if forwarder:
        unless_interrupted(forwarder.finish)
        forwarder.give_up()
    watcher.close(report)
    return exit_like(status)


def _forward_events(command: str, watcher: Watcher, pid: int) -> EventForwarder | None:
    try:
        return EventForwarder(command, watcher.client(), pid)
    except RankwatchError as error:
        complain(f"--on-event will get no events: {error}")
        return None


def _verdict(report: Report) -> str:
    answer = render_answer(report, paint_for(sys.stderr))
    if "\n" not in answer:
        return f"rankwatch: {answer}"
    return f"\n{' rankwatch '.center(80, '-')}\n{answer}"


def _why_not_writable(path: str) -> str | None:
    """Better known now than after a week of training. The job may yet create the folder."""
    if os.path.isdir(path):
        return "it is a folder"
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if nearest != path and not os.path.isdir(nearest):
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK) else f"{nearest} is not writable"


def _write_report(report: Report, path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            file.write(as_json(report) + "\n")
    except OSError as error:
        complain(f"the report cannot be written to {path}: {error.strerror}")
