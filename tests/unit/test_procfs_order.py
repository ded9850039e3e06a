"""The procfs tier finds execs by polling and exits by pidfd, and has to keep their order."""

import subprocess

from rankwatch.model.events import Executed, Exited
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.procfs import ProcfsSource
from support.processes import state_of
from support.waiting import wait_until


def test_end_of_a_step_comes_before_the_exec_of_the_next():
    """Or the failed step would stay the rank, and be blamed for the next one's failure."""
    source = ProcfsSource(WatchFilter(frozenset(), frozenset(), whole_node=False))

    def await_exec(program):
        """Without reading, as when the engine is busy."""
        wait_until(
            lambda: any(
                isinstance(event, Executed) and event.command[0] == program
                for event in source._events.copy()
            ),
            f"the exec of {program}",
        )

    script = ["sh", "-c", "head -n 1; exec cat"]
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as shell:
        try:
            source.watch(proc.stat(shell.pid).key, descendants=True)
            await_exec("head")
            shell.stdin.write(b"\n")
            shell.stdin.flush()
            await_exec("cat")
            assert [type(event) for event in source.read()[-2:]] == [Exited, Executed]
        finally:
            source.close()


def test_process_that_does_not_run_is_not_read_until_it_does(monkeypatch):
    """A read of /proc/PID/stat holds the process's memory."""
    read, stat = [], proc.stat
    monkeypatch.setattr(proc, "stat", lambda pid: read.append(pid) or stat(pid))
    source = ProcfsSource(WatchFilter(frozenset(), frozenset(), whole_node=False))
    rounds, poll_for_exits = [], source._poll_for_exits
    source._poll_for_exits = lambda: rounds.append(poll_for_exits())

    def await_rounds(count):
        goal = len(rounds) + count
        wait_until(lambda: len(rounds) >= goal, "rounds of polling")

    def has_executed(program):
        return any(getattr(event, "command", None) == [program] for event in source.read())

    with subprocess.Popen(["sh", "-c", "read _; exec cat"], stdin=subprocess.PIPE) as shell:
        try:
            wait_until(lambda: state_of(shell.pid) == "S", "the shell to wait")
            source.watch(stat(shell.pid).key, descendants=True)
            wait_until(source.read, "the shell to be found")
            await_rounds(2)
            read.clear()
            await_rounds(7)
            assert shell.pid not in read
            shell.stdin.write(b"\n")
            shell.stdin.flush()
            wait_until(lambda: has_executed("cat"), "the exec")
        finally:
            source.close()
