"""The procfs tier finds execs by polling and exits by pidfd, and has to keep their order."""

import subprocess

from rankwatch.model.events import Executed, Exited
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.procfs import ProcfsSource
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
