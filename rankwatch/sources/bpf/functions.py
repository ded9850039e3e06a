"""Finds the functions of NCCL, gloo and PyTorch that are probed for collectives."""

import re
from typing import NamedTuple

from rankwatch.sources.bpf import layout
from rankwatch.sources.elf import Elf

# NCCL is linked into libtorch_cuda in some builds, and gloo always into libtorch_cpu.
LIBRARIES = re.compile(rb"libnccl(-[0-9a-f]{8})?\.so|libtorch_(cpu|cuda)\.so")


class Function(NamedTuple):
    """A library's function to probe. Argument positions count from 1."""

    kind: int
    op: int = 0
    communicator: int = 0
    data: int = 0
    number_at: int = 0
    op_at: int = 0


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
    "ncclCommAbort\0": Function(layout.NCCL_ABORT),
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
    """Returns the functions to probe, by their offsets in the file."""
    wanted = _GLOO if name.startswith("libtorch_cpu") else _NCCL
    found = library.functions_starting_with(list(wanted))
    return {found[offset]: function for offset, function in wanted.items() if offset in found}


class _WorkClass(NamedTuple):
    """A backend's class for a queued call."""

    name: str
    check: str  # the method that is called again and again while it is unfinished
    queued_before: int  # how many bytes before its number it keeps the time of queueing
    has_op: bool


_WORK_CLASSES = (
    _WorkClass("4c10d16ProcessGroupNCCL8WorkNCCL", "12checkTimeoutE", 8, has_op=True),
    _WorkClass("4c10d5nccl28WorkNCCL", "11checkStatusE", 32, has_op=False),
)
_OP_GETTER = "_ZNK4c10d4Work14retrieveOpTypeEv\0"
# A landing pad if the build has them, a load of a word or a byte from the object, and a return.
_X86_GETTER = re.compile(
    rb"(?:\xf3\x0f\x1e\xfa)?(?:\x48\x8b|\x0f\xb6)(?:\x47([\x00-\x7f])|\x87(..)\x00\x00)\xc3", re.S
)
_ARM64_GETTER = re.compile(rb"(?:\x5f\x24\x03\xd5)?(\x00..[\x39\xf9])\xc0\x03\x5f\xd6", re.S)
_ARM64_OFFSET_BITS = 0xFFF << 10
# Of `ldrb w0, [x0]` and `ldr x0, [x0]`, the unit in which the offset counts.
_ARM64_LOADS = {0x39400000: 1, 0xF9400000: 8}
_LONGEST_GETTER = 12


def op_offset_in(libtorch_cpu: Elf) -> int:
    """Returns where a piece of work keeps its operation, or 0."""
    getter = libtorch_cpu.functions_starting_with([_OP_GETTER]).get(_OP_GETTER)
    return _member_read_by(libtorch_cpu, getter)


def work_checks_in(libtorch_cuda: Elf, op_at: int) -> dict[int, Function]:
    """Returns the functions that show unfinished work, by their offsets in the file."""
    checks = {}
    for each in _WORK_CLASSES:
        check, getter = f"_ZN{each.name}{each.check}", f"_ZNK{each.name}17getSequencenumberEv\0"
        found = libtorch_cuda.functions_starting_with([check, getter])
        if check in found and (number_at := _member_read_by(libtorch_cuda, found.get(getter))):
            checks[found[check]] = Function(
                layout.NCCL_WORK,
                data=each.queued_before,
                number_at=number_at,
                op_at=op_at if each.has_op else 0,
            )
    return checks


def _member_read_by(library: Elf, getter: int | None) -> int:
    """Returns the offset of the member that a getter returns, which moves with each release."""
    code = library.read_exactly(_LONGEST_GETTER, getter) if getter else b""
    if load := _ARM64_GETTER.match(code):
        instruction = int.from_bytes(load[1], "little")
        unit = _ARM64_LOADS.get(instruction & ~_ARM64_OFFSET_BITS, 0)
        return ((instruction & _ARM64_OFFSET_BITS) >> 10) * unit
    load = _X86_GETTER.match(code)
    return int.from_bytes(load[1] or load[2], "little") if load else 0
