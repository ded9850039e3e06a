"""The errors that training jobs often meet, by their text: for watched jobs and for logs."""

import re

CUDA_OOM = r"(?:CUDA|HIP) (?:error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
LOST_CONNECTION = (
    r"[Cc]onnection (?:closed|reset) by (?:remote )?peer|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Broken pipe|[Ff]ailed to recv, got 0 bytes"
    r"|RendezvousConnectionError|Connection was likely closed"
)
FROM_THE_GPU = r"CUDA|cuda|CUBLAS|CUDNN|cuDNN|NCCL|nccl|Accelerator|Triton Error"
TIMEOUT = (
    r"collective operation timeout|due to a collective timeout|watchdog got stuck for"
    r"|Timed out waiting \d+ms for|Application timeout caused pair closure|Socket Timeout"
    r"|wait timeout after|Timed out after \d+ seconds waiting for clients|RendezvousTimeoutError"
    r"|failed to pass monitoredBarrier|client socket has timed out"
)
# The same words come from a download or a pipe, so something must point to the process group.
DISTRIBUTED = r"gloo|NCCL|nccl|c10d|TCPStore|Dist\w+Error|[/.]distributed[/.]"
_ADVICE = [
    (
        r"EADDRINUSE|[Aa]ddress already in use",
        "Another process has that port, often an earlier run that is still alive: end it, or "
        "choose another with --master-port (torchrun --standalone picks a free one).",
    ),
    (
        r"device-side assert",
        "A GPU kernel found an index out of range, most often a token id or a label beyond its "
        "table. The line shown may be a later one: CUDA_LAUNCH_BLOCKING=1 gives the true line.",
    ),
    (
        r"illegal memory access|misaligned address",
        "A GPU kernel failed, perhaps before the line shown: CUDA_LAUNCH_BLOCKING=1 gives that.",
    ),
    (
        r"Expected to have finished reduction|find_unused_parameters",
        "Some parameters took no part in the loss. Freeze them, or pass "
        "find_unused_parameters=True "
        "to DistributedDataParallel (Trainer: ddp_find_unused_parameters). "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL names them.",
    ),
    (
        r"mark a variable ready only once",
        "With DDP, use gradient checkpointing with use_reentrant=False.",
    ),
    (
        r"invalid device ordinal|Duplicate GPU detected",
        "There are more ranks than visible GPUs: compare --nproc-per-node with "
        "CUDA_VISIBLE_DEVICES, and choose the GPU by LOCAL_RANK.",
    ),
    (
        r"^ModuleNotFoundError",
        "Install it into the environment that the ranks run in, which may not be your shell's.",
    ),
    (
        r"^MemoryError|DefaultCPUAllocator|Cannot allocate memory",
        "One allocation of host memory was refused. Check the size asked for, ulimit -v and "
        "vm.max_map_count.",
    ),
    (
        r"unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing",
        "torch.save says that when a write fails, most often on a full disk. Check df and quota.",
    ),
    (r"File too large", "A file reached the size limit: raise ulimit -f."),
]


def advice_on(error: str) -> str | None:
    """`error` is "Type: message"."""
    return next((advice for sign, advice in _ADVICE if re.search(sign, error, re.M)), None)
