"""Asks the node's daemon. Loads fast, since it is installed into training environments."""

from rankwatch.client.blocking import Client, EventStream
from rankwatch.model.errors import NoDaemon

__all__ = ["Client", "EventStream", "NoDaemon"]
