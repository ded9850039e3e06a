"""The further calls of the shipper and the Kubernetes agent. They are no public interface."""

from rankwatch.client.blocking import Client
from rankwatch.model.fleet import ChangePage
from rankwatch.model.requests import DescribePod, FollowJobs


class NodeClient(Client):
    def changes(self, after: str | None = None, *, wait: float = 0) -> ChangePage:
        """The jobs saved since a cursor. Waits up to `wait` seconds for the first."""
        return self._ask(FollowJobs(after, wait), ChangePage, wait)

    def describe_pod(self, description: DescribePod) -> None:
        self._ask(description, type(None))
