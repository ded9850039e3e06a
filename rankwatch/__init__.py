"""Says why a rank of a distributed training job died, and who killed it."""

import sys

from rankwatch._moved import MovedModules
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
    from rankwatch.client.blocking import Client, EventStream
else:

    def __getattr__(name):
        """Imports a client at its first use.

        asyncio takes longer to import than all the rest, and `run` must start its command even
        where msgpack cannot be imported.
        """
        if name in ("Client", "EventStream"):
            from rankwatch.client import blocking as module
        elif name in ("AsyncClient", "AsyncEventStream"):
            from rankwatch.client import asynchronous as module
        else:
            raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
        return getattr(module, name)

    def __dir__():
        return sorted({*globals(), *__all__})
