"""Says why a rank of a distributed training job died, and who killed it."""

import sys

from rankwatch._moved import MovedModules
from rankwatch.model.errors import BadRequest, NoDaemon, NotFound, RankwatchError, Unreachable
from rankwatch.model.listings import EventRow, JobRow, JobStacks, RankRow
from rankwatch.model.report import Finding, Report

__version__ = "0.2.0"
__all__ = [
    "AsyncClient",
    "AsyncEventStream",
    "BadRequest",
    "Client",
    "EventRow",
    "EventStream",
    "Finding",
    "JobRow",
    "JobStacks",
    "NoDaemon",
    "NotFound",
    "RankRow",
    "RankwatchError",
    "Report",
    "Unreachable",
]

sys.meta_path.append(MovedModules())

# `run` must start its command even if msgpack is broken. A user of the client gets the error below.
try:  # noqa: SIM105 (contextlib takes a while to import)
    from rankwatch.client import Client, EventStream
except Exception:
    pass

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.client.asynchronous import AsyncClient, AsyncEventStream
else:

    def __getattr__(name):
        """Imports the asynchronous client late, since asyncio takes longer than all the rest."""
        if name in ("AsyncClient", "AsyncEventStream"):
            from rankwatch.client import asynchronous as module
        elif name in ("Client", "EventStream"):
            from rankwatch.client import blocking as module
        else:
            raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
        return getattr(module, name)
