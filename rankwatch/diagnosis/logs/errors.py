"""What an exception in a log means: a cause of its own, or only news of another's death."""

import re
from typing import Literal

from rankwatch.diagnosis.known_errors import (
    CUDA_OOM,
    DISTRIBUTED,
    LOST_CONNECTION,
    TIMEOUT,
    advice_on,
)
from rankwatch.model.logs import LogTraceback
from rankwatch.model.report import Cause

Nature = Literal["own", "relayed", "lost_peer", "lost_worker", "timeout"]

# A launcher raises these to pass on what its child did.
_RELAYED = re.compile(
    r"(?:ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|ActorDiedError"
    r"|RayActorError|WorkerCrashedError|EngineDeadError|ray\.exceptions\.OutOfMemoryError): "
    r"|^Exception: (?:-- )?[Pp]rocess \d+ terminated|^Exception: $"
    r"|CalledProcessError: Command '\['[^']*(?:python[\d.]*|torchrun|deepspeed|mpirun)'"
)
_LOST_PIPE = re.compile(r"ConnectionRe\w+Error|EOFError|BrokenPipeError")

_KNOWN: list[tuple[str, Cause, str]] = [
    (
        CUDA_OOM,
        "cuda_oom",
        "Lower the batch size or sequence length, turn on gradient checkpointing, or shard the "
        "model. Check with nvidia-smi that nothing else holds memory on that GPU.",
    ),
    (
        r"(?:</torch_|shared memory|/dev/shm).{0,200}No space left",
        "shm_full",
        "Enlarge /dev/shm (docker run --shm-size), or lower num_workers and prefetch_factor.",
    ),
    (
        r"No space left on device|Disk quota exceeded",
        "disk_full",
        "Check df and your quota where it writes, and keep fewer checkpoints.",
    ),
    (
        r"Too many open files",
        "resource_limit",
        "Raise ulimit -n, or call torch.multiprocessing.set_sharing_strategy('file_system').",
    ),
    (
        r"can't start new thread",
        "resource_limit",
        "Raise ulimit -u or the cgroup's pids.max, or start fewer workers and threads.",
    ),
]


def words_of(traceback: LogTraceback) -> str:
    return f"{traceback.exception.type}: {traceback.detail}"


def nature_of(traceback: LogTraceback) -> Nature:
    words = words_of(traceback)
    if _RELAYED.search(words):
        return "relayed"
    files = " ".join(each.file for each in traceback.stack)
    fetching = "/dataloader.py" in files and "/multiprocessing/" in files.partition(" ")[0]
    if "DataLoader worker (pid" in words or (fetching and _LOST_PIPE.match(words)):
        return "lost_worker"
    innermost = " ".join(each.file for each in traceback.stack[:2])
    return nature_of_words(words) if re.search(DISTRIBUTED, f"{words} {innermost}") else "own"


def nature_of_words(words: str) -> Nature:
    if re.search(TIMEOUT, words):
        return "timeout"
    return "lost_peer" if re.search(LOST_CONNECTION, words) else "own"


def known_error(words: str) -> tuple[Cause, str] | None:
    """Its cause, and what to do."""
    for pattern, cause, fix in _KNOWN:
        if re.search(pattern, words):
            return cause, fix
    advice = advice_on(words)
    return ("python_exception", advice) if advice else None
