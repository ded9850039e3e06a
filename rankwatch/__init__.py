"""Says why a rank of a distributed training job died, and who killed it."""

from rankwatch.client import Client
from rankwatch.model.errors import BadRequest, NotFound, RankwatchError, Unreachable
from rankwatch.model.report import Finding, Report

__version__ = "0.1.0"
__all__ = [
    "BadRequest",
    "Client",
    "Finding",
    "NotFound",
    "RankwatchError",
    "Report",
    "Unreachable",
]
