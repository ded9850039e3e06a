"""The client of rankwatch's own commands. It is no public interface."""

from __future__ import annotations

from rankwatch.client.blocking import Client
from rankwatch.model.requests import DescribePod, FollowJobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.model.fleet import ChangePage


class NodeClient(Client):
    """Gets sentences that can be translated, and has the calls of the shipper and the agent."""

    _messages = True

    def changes(self, after: str | None = None, *, wait: float = 0) -> ChangePage:
        """The jobs saved since a cursor. Waits up to `wait` seconds for the first."""
        from rankwatch.model.fleet import ChangePage  # late, since `why` has to start fast

        return self._ask(FollowJobs(after, wait), ChangePage, wait)

    def describe_pod(self, description: DescribePod) -> None:
        self._ask(description, type(None))
