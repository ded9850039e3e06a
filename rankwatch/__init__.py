"""Says why a rank of a distributed training job died, and who killed it."""

import sys

from rankwatch._moved import MovedModules
from rankwatch.client import Client, EventStream
from rankwatch.model.errors import BadRequest, NoDaemon, NotFound, RankwatchError, Unreachable
from rankwatch.model.listings import EventRow, JobRow, JobStacks, RankRow
from rankwatch.model.report import Finding, Report

__version__ = "0.1.0"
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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.client.asynchronous import AsyncClient, AsyncEventStream
else:

    def __getattr__(name):
        """Importing asyncio takes longer than all the rest."""
        if name not in ("AsyncClient", "AsyncEventStream"):
            raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
        from rankwatch.client import asynchronous

        return getattr(asynchronous, name)
