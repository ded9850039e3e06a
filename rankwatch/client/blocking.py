"""The client that blocks. See docs/protocol.md."""

from __future__ import annotations

import os
import time

from rankwatch.client import calls
from rankwatch.client.connection import Connection, make_plain
from rankwatch.client.locate import Finder
from rankwatch.model.checkup import DaemonStatus
from rankwatch.model.errors import RankwatchError, Unreachable
from rankwatch.model.listings import EventRow, JobRow, JobStacks, RankRow
from rankwatch.model.record import Record
from rankwatch.model.report import Report
from rankwatch.model.requests import (
    AskStatus,
    ListEvents,
    ListJobs,
    ListRanks,
    MakeBundle,
    Registered,
    RegisterRank,
    TakeStacks,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from rankwatch.model.bundle import Bundle

    T = TypeVar("T")


class Client:
    """Each call makes its own connection, so a client survives forks and daemon restarts.

    Calls raise NotFound, BadRequest or Unreachable; with no daemon, NoDaemon at once. `timeout`
    is how long the daemon may take over an answer, beyond any wait that was asked for.
    """

    # A launcher gets plain `str`, which anything can serialise.
    _messages = False

    def __init__(self, socket: str | os.PathLike[str] | None = None, timeout: float = 10.0) -> None:
        self._finder = Finder(socket)
        self.socket = self._finder.path
        self.timeout = timeout

    def why(self, pid: int | None = None, *, job: str | None = None, wait: float = 0) -> Report:
        """The report on a process or a job; with neither, on the caller's latest failure.

        Waits up to `wait` seconds for it to end and for the verdict to settle, and then gives the
        best answer so far. True waits without a limit.
        """
        return self._execute(calls.why(pid, job, wait))

    def jobs(self, limit: int = 20) -> list[JobRow]:
        """The caller's jobs, newest first."""
        return self._ask(ListJobs(limit), list[JobRow])

    def ranks(self) -> list[RankRow]:
        """The launchers and ranks of the caller's jobs that have not ended."""
        return self._ask(ListRanks(), list[RankRow])

    def events(
        self,
        after: str | None = None,
        *,
        job: str | None = None,
        pid: int | None = None,
        timeout: float | None = None,
    ) -> EventStream:
        """Deaths, memory warnings and stalls from now on, or after an event's `cursor`.

        `job` or `pid` keeps it to one job. It ends when none has come for `timeout` seconds.
        """
        reader = calls.Reader(after, job, pid, timeout)
        self._execute(reader.begin())
        return EventStream(reader, self._execute)

    def recent_events(self, limit: int = 20) -> list[EventRow]:
        """The latest deaths and warnings of the caller's jobs, oldest first."""
        return self._ask(ListEvents(limit), list[EventRow])

    def stacks(self, pid: int | None = None, *, job: str | None = None) -> list[JobStacks]:
        """Where the ranks of a running job are; with neither, of all the caller's jobs."""
        return self._ask(TakeStacks(pid, job), list[JobStacks])

    def bundle(self, pid: int | None = None, *, job: str | None = None) -> Bundle:
        """The evidence behind `why`, fit to be passed on."""
        from rankwatch.model.bundle import Bundle  # late, since it is slow to import

        return self._ask(MakeBundle(pid, job), Bundle)

    def status(self) -> DaemonStatus:
        """The daemon's release, tier and health."""
        return self._ask(AskStatus(), DaemonStatus)

    def register(
        self,
        pid: int,
        rank: int,
        world_size: int,
        *,
        local_rank: int | None = None,
        name: str | None = None,
        attempt: int | None = None,
    ) -> str:
        """Makes a descendant of the caller a rank of the caller's job `name`; returns its id."""
        request = RegisterRank(pid, rank, world_size, local_rank, name, attempt)
        return self._ask(request, Registered).job

    def _ask(self, request: Record, result_type: type[T], wait: float = 0) -> T:
        try:
            connection = Connection(self._finder.connect(), self.timeout + wait, self._messages)
            try:
                return connection.ask(request, result_type)
            finally:
                connection.close()
        except RankwatchError as error:
            if not self._messages:
                make_plain(error)
            raise

    def _execute(self, plan: calls.Plan[T]) -> T:
        try:
            step = next(plan)
            while True:
                if not isinstance(step, tuple):
                    time.sleep(step)
                    step = next(plan)
                    continue
                try:
                    outcome: object = self._ask(*step, step[0].wait)
                except Unreachable as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(outcome)
        except StopIteration as done:
            result: T = done.value
            return result


class EventStream:
    """Holds no connection between events. After a timeout or an error it can be read on."""

    def __init__(
        self,
        reader: calls.Reader,
        execute: Callable[[calls.Plan[EventRow | None]], EventRow | None],
    ) -> None:
        self._reader = reader
        self._execute = execute

    @property
    def cursor(self) -> str | None:
        """Where another stream would go on from."""
        return self._reader.cursor

    def __iter__(self) -> EventStream:
        return self

    def __next__(self) -> EventRow:
        if event := self._execute(self._reader.next()):
            return event
        raise StopIteration
