"""What an exception in a log means: a cause of its own, or only news of another's death."""

import re
from typing import Literal

from rankwatch.model.logs import Traceback
from rankwatch.model.report import Cause

Nature = Literal["own", "relayed", "lost_peer", "lost_worker", "timeout"]

# A launcher raises these to pass on what its child did.
_RELAYED = re.compile(
    r"(?:ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|ActorDiedError"
    r"|RayActorError|WorkerCrashedError|EngineDeadError|ray\.exceptions\.OutOfMemoryError): "
    r"|^Exception: (?:-- )?[Pp]rocess \d+ terminated|^Exception: $"
    r"|CalledProcessError: Command '\['[^']*(?:python[\d.]*|torchrun|deepspeed|mpirun)'"
)
_TIMEOUT = re.compile(
    r"collective operation timeout|Timed out waiting \d+ms for|Socket Timeout|wait timeout after"
    r"|Timed out after \d+ seconds waiting for clients"
)
_LOST_PEER = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Broken pipe|[Ff]ailed to recv, got 0 bytes"
    r"|RendezvousConnectionError|Connection was likely closed"
)
# The same words come from a download or a pipe, so something must point to the process group.
_DISTRIBUTED = re.compile(r"gloo|NCCL|nccl|c10d|TCPStore|Dist\w+Error|[/.]distributed[/.]")
_LOST_CONNECTION = re.compile(r"ConnectionRe\w+Error|EOFError|BrokenPipeError")

_KNOWN: list[tuple[str, Cause, str]] = [
    (
        r"(?:CUDA|HIP)(?: error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED",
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
        r"unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing",
        "python_exception",
        "torch.save says that when a write fails, most often on a full disk. Check df and quota.",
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
    (
        r"[Aa]ddress already in use|EADDRINUSE",
        "python_exception",
        "Another job holds the port. Choose another with --master-port, or use --standalone.",
    ),
    (
        r"device-side assert|illegal memory access",
        "python_exception",
        "CUDA reports errors late, so the line may be wrong. Run with CUDA_LAUNCH_BLOCKING=1, and "
        "check that labels and token ids are in range.",
    ),
    (
        r"Expected to have finished reduction",
        "python_exception",
        "Some parameters got no gradient. Freeze them, or set find_unused_parameters=True.",
    ),
]


def words_of(traceback: Traceback) -> str:
    return f"{traceback.exception.type}: {traceback.detail}"


def nature_of(traceback: Traceback) -> Nature:
    words = words_of(traceback)
    if _RELAYED.search(words):
        return "relayed"
    files = " ".join(each.file for each in traceback.stack)
    fetching = "/dataloader.py" in files and "/multiprocessing/" in files.partition(" ")[0]
    if "DataLoader worker (pid" in words or (fetching and _LOST_CONNECTION.match(words)):
        return "lost_worker"
    innermost = " ".join(each.file for each in traceback.stack[:2])
    return nature_of_words(words) if _DISTRIBUTED.search(f"{words} {innermost}") else "own"


def nature_of_words(words: str) -> Nature:
    if _TIMEOUT.search(words):
        return "timeout"
    return "lost_peer" if _LOST_PEER.search(words) else "own"


def known_error(words: str) -> tuple[Cause, str] | None:
    """Its cause, and what to do."""
    return next(((cause, fix) for pattern, cause, fix in _KNOWN if re.search(pattern, words)), None)
