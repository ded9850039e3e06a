"""Asks the node's daemon. Loads fast, since it is installed into training environments."""

from __future__ import annotations

from rankwatch.client.connection import Connection, NoDaemon
from rankwatch.client.protocol import socket_path
from rankwatch.model.listings import EventRow, JobRow, JobStacks, RankRow
from rankwatch.model.record import Record
from rankwatch.model.report import Report
from rankwatch.model.requests import ListEvents, ListJobs, ListRanks, TakeStacks, Why

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

__all__ = ["Client", "NoDaemon"]


class Client:
    """Each call makes its own connection, so a client survives forks and daemon restarts.

    Calls raise NotFound, BadRequest or Unreachable.
    """

    def __init__(self, socket: str | None = None, timeout: float = 10.0) -> None:
        self.socket = socket or socket_path()
        self.timeout = timeout

    def why(self, pid: int | None = None, *, job: str | None = None) -> Report:
        """The report on a process or a job; with neither, on the caller's latest failure."""
        return self._ask(Why(pid, job), Report)

    def jobs(self, limit: int = 20) -> list[JobRow]:
        """The caller's jobs, newest first."""
        return self._ask(ListJobs(limit), list[JobRow])

    def ranks(self) -> list[RankRow]:
        """The launchers and ranks of the caller's jobs that have not ended."""
        return self._ask(ListRanks(), list[RankRow])

    def recent_events(self, limit: int = 20) -> list[EventRow]:
        """The latest deaths and warnings of the caller's jobs, oldest first."""
        return self._ask(ListEvents(limit), list[EventRow])

    def stacks(self, pid: int | None = None, *, job: str | None = None) -> list[JobStacks]:
        """Where the ranks of a running job are; with neither, of all the caller's jobs."""
        return self._ask(TakeStacks(pid, job), list[JobStacks])

    def _ask(self, request: Record, result_type: type[T]) -> T:
        connection = Connection.open(self.socket, self.timeout)
        try:
            return connection.ask(request, result_type)
        finally:
            connection.close()
