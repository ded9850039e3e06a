"""Errors that tell of the end of a child process."""

import re

from rankwatch.diagnosis.known_errors.row import KnownError
from rankwatch.model.messages import msg

_WORKER_LOST = msg("failed because a data worker exited.")
_FIND_ITS_ERROR = msg(
    "Run with num_workers=0 to see the worker's error, and check dmesg for an OOM kill."
)
# These have no row, since they have no cause of their own: the child's end is the failure.
_RELAYED = (
    r"(?:ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|ActorDiedError"
    r"|RayActorError|WorkerCrashedError|EngineDeadError|ray\.exceptions\.OutOfMemoryError): "
    r"|^Exception: (?:-- )?[Pp]rocess \d+ terminated|^Exception: $"
    r"|CalledProcessError: Command '\['[^']*(?:python[\d.]*|torchrun|deepspeed|mpirun)'"
)

ROWS = [
    KnownError(
        "worker.died",
        ["dataloader worker (pid"],
        example="RuntimeError: DataLoader worker (pid(s) 4250) exited unexpectedly",
        near_miss="RuntimeError: Caught KeyError in DataLoader worker process 0.",
        cause="worker_lost",
        summary=_WORKER_LOST,
        advice=_FIND_ITS_ERROR,
        in_chain=True,
    ),
    KnownError(
        "worker.connection_closed",
        ["connectionre", "eoferror", "brokenpipeerror"],
        example="ConnectionResetError: [Errno 104] Connection reset by peer",
        near_miss="ValueError: A worker raised EOFError",
        pattern=r"^(?:ConnectionRe\w+Error|EOFError|BrokenPipeError)",
        stack=r"^\S*/multiprocessing/.*/dataloader\.py",
        example_stack=[
            "/usr/lib/python3.11/multiprocessing/connection.py",
            "/venv/lib/python3.11/site-packages/torch/utils/data/dataloader.py",
        ],
        cause="worker_lost",
        summary=_WORKER_LOST,
        advice=_FIND_ITS_ERROR,
    ),
]


def is_relayed(error_text: str) -> bool:
    """Whether a launcher raised this to pass on what its child did."""
    return bool(re.search(_RELAYED, error_text))
