"""Which functions of NCCL and gloo are probed, and where their arguments are."""

import re
from typing import NamedTuple

from rankwatch.sources.bpf import layout
from rankwatch.sources.elf import Elf

# NCCL is linked into libtorch_cuda in some builds, and gloo always into libtorch_cpu.
LIBRARIES = re.compile(rb"libnccl(-[0-9a-f]{8})?\.so|libtorch_(cpu|cuda)\.so")


class Function(NamedTuple):
    """Argument positions count from 1."""

    kind: int
    op: int = 0
    communicator: int = 0
    data: int = 0


# ncclBcast is left out, since it calls ncclBroadcast.
_NCCL_COLLECTIVES = {
    "AllReduce": (layout.OP_ALL_REDUCE, 6),
    "ReduceScatter": (layout.OP_REDUCE_SCATTER, 6),
    "AllGather": (layout.OP_ALL_GATHER, 5),
    "Broadcast": (layout.OP_BROADCAST, 6),
    "Reduce": (layout.OP_REDUCE, 7),
    "AlltoAll": (layout.OP_ALL_TO_ALL, 5),
    "Gather": (layout.OP_GATHER, 6),
    "Scatter": (layout.OP_SCATTER, 6),
}
# In the order of attaching: if a communicator is seen to form, none of its calls is missed.
_NCCL = {
    **{
        f"nccl{name}{variant}\0": Function(layout.NCCL_CALL, op, communicator, 3)
        for name, (op, communicator) in _NCCL_COLLECTIVES.items()
        for variant in ("", "Config")
    },
    "ncclSend\0": Function(layout.NCCL_CALL, layout.OP_SEND, 5, 2),
    "ncclRecv\0": Function(layout.NCCL_CALL, layout.OP_RECV, 5, 2),
    "ncclCommGetAsyncError\0": Function(layout.NCCL_POLL),
    "ncclCommSplit\0": Function(layout.NCCL_SPLIT),
    "ncclCommInitRank\0": Function(layout.NCCL_INIT),
    "ncclCommInitRankConfig\0": Function(layout.NCCL_INIT),
    "ncclCommInitRankScalable\0": Function(layout.NCCL_INIT_SCALABLE),
}
# Mangled names, up to the last argument that is read. What finishes comes before what starts.
_GROUP = "_ZN4c10d16ProcessGroupGloo"
_OUTPUTS = "St6vectorIS{}_IN2at6TensorESaIS{}_EESaIS{}_EENS_6OpTypeEm"
_GLOO = {
    f"{_GROUP}9AsyncWork14finishWorkGlooE": Function(layout.GLOO_FINISHED),
    f"{_GROUP}9AsyncWork19finishWorkGlooErrorE": Function(layout.GLOO_FAILED),
    f"{_GROUP}9AsyncWorkC2ESt10shared_ptrIN4gloo7ContextEE{_OUTPUTS.format(6, 8, 'A')}": Function(
        layout.GLOO_WORK, communicator=2, data=3
    ),
    # Older releases do not pass the group, so all of a rank's groups count as one.
    f"{_GROUP}9AsyncWorkC2E{_OUTPUTS.format(2, 4, 6)}": Function(layout.GLOO_WORK, data=2),
    f"{_GROUP}4sendERSt6vectorIN2at6Tensor": Function(layout.GLOO_TRANSFER, layout.OP_SEND),
    f"{_GROUP}4recvERSt6vectorIN2at6Tensor": Function(layout.GLOO_TRANSFER, layout.OP_RECV),
}


def functions_in(library: Elf, name: str) -> dict[int, Function]:
    """By their offsets in the file."""
    wanted = _GLOO if name.startswith("libtorch_cpu") else _NCCL
    found = library.functions_starting_with(list(wanted))
    return {found[each]: function for each, function in wanted.items() if each in found}
