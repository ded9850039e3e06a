"""Errors of NCCL that are not about the network."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

_PEER_LEFT = ["by peer", "by remote peer"]

ROWS = [
    KnownError(
        "nccl.out_of_memory",
        ["cuda failure 2 'out of memory'", "cuda failure 'out of memory'", "failed to cuda calloc"],
        example="torch.distributed.DistBackendError: ncclUnhandledCudaError: Call to CUDA "
        "function failed. Last error: Cuda failure 2 'out of memory'",
        near_miss="torch.distributed.DistBackendError: ncclUnhandledCudaError: Call to CUDA "
        "function failed. Last error: Cuda failure 1 'invalid argument'",
        cause="cuda_oom",
        summary=msg("ran out of GPU memory in NCCL."),
        advice=msg(
            "Leave some GPU memory free for NCCL's buffers, which are outside PyTorch's cache: "
            "lower the batch size, or call torch.cuda.empty_cache() first. Check that each rank "
            "uses its own GPU."
        ),
    ),
    KnownError(
        "nccl.nvls",
        ["failed to bind nvlink sharp", "transport/nvls.cc"],
        example="NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : "
        "CUDA error 1 'invalid argument'.",
        near_miss="NCCL INFO NVLS multicast support is not available on dev 0",
        pattern=r"Failed to bind NVLink SHARP"
        r"|transport/nvls\.cc:\d+ (?:\(\w+\) )?NCCL WARN Cuda failure",
        advice=msg(
            "NCCL could not set up NVLink SHARP, most often because the Fabric Manager or an "
            "NVSwitch has a fault. Set NCCL_NVLS_ENABLE=0 to run without NVLink SHARP, and tell "
            "the node's administrator."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.peer_to_peer",
        ["failed to peer with device", "p2p is disabled between nvlink connected gpus"],
        example="NCCL WARN failed to peer with device 1: 711 unknown",
        near_miss="NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC",
        advice=msg(
            "NCCL could not connect two GPUs of this node directly. Check `nvidia-smi topo -m` "
            "and `nvidia-smi nvlink -s`. NCCL_P2P_DISABLE=1 goes through host memory instead, "
            "which is slower."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.version_mismatch",
        ["mismatched nccl version detected"],
        example="NCCL WARN Mismatched NCCL version detected : rank 8 version 22703 rank 0 version "
        "22105",
        near_miss="NCCL INFO NCCL version 2.27.3+cuda12.9",
        advice=msg(
            "The ranks have loaded different versions of NCCL. Use the same environment or image "
            "on every node, with the same LD_LIBRARY_PATH."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.segment_not_shared",
        ["error while attaching to shared memory segment"],
        example="NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-a1B2c3 "
        "(size 9637888)",
        near_miss="NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct",
        advice=msg(
            "A rank could not open another rank's file in /dev/shm. Check that the other rank is "
            "running, that both see the same /dev/shm, and that systemd's RemoveIPC is off. "
            "NCCL_SHM_DISABLE=1 avoids /dev/shm."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.not_built",
        ["doesn't have nccl built in"],
        example="RuntimeError: Distributed package doesn't have NCCL built in",
        near_miss="RuntimeError: Distributed package doesn't have MPI built in.",
        advice=msg(
            "This PyTorch build has no NCCL (CPU, Windows and macOS builds have none). Install a "
            "CUDA build for Linux, or use the backend 'gloo'."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "nccl.cpu_tensor",
        ["no backend type associated with device type cpu", "tensors must be cuda and dense"],
        example="RuntimeError: No backend type associated with device type cpu",
        near_miss="RuntimeError: No backend type associated with device type xpu",
        advice=msg(
            "NCCL accepts only dense GPU tensors. Move the tensor to the GPU before the "
            "collective, or start the group with the backend 'cpu:gloo,cuda:nccl'."
        ),
        retry=MISTAKE,
    ),
]

# These wrap another error, whose own row says more.
VAGUE = [
    KnownError(
        "nccl.cuda_error",
        ["ncclunhandledcudaerror", "unhandled cuda error"],
        example="torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled "
        "cuda error (run with NCCL_DEBUG=INFO for details)",
        near_miss="RuntimeError: CUDA error: invalid argument",
        advice=msg(
            "A CUDA call failed inside NCCL. Run with NCCL_DEBUG=WARN and read the first 'Cuda "
            "failure' line. Common reasons are full GPU memory, or a driver that is too old for "
            "this NCCL."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.system_error",
        ["ncclsystemerror", "unhandled system error"],
        example="torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled "
        "system error (run with NCCL_DEBUG=INFO for details)",
        near_miss="SystemError: initialization of _internal failed without raising an exception",
        unless=_PEER_LEFT,
        advice=msg(
            "A system call failed inside NCCL. Run with NCCL_DEBUG=WARN and read the first "
            "warning. Common reasons are a small /dev/shm (--shm-size), a wrong "
            "NCCL_SOCKET_IFNAME, or a low `ulimit -l`."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.invalid_usage",
        ["ncclinvalidusage", "invalid usage (run with nccl_debug"],
        example="RuntimeError: NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)",
        near_miss="ValueError: invalid usage of --resume",
        advice=msg(
            "NCCL refused a call or a setting; NCCL_DEBUG=WARN says which. Most often two ranks "
            "use one GPU: call torch.cuda.set_device with LOCAL_RANK before the first collective."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "nccl.internal_error",
        ["ncclinternalerror", "please report this issue to the nccl developers"],
        example="RuntimeError: NCCL error: internal error - please report this issue to the NCCL "
        "developers",
        near_miss='RuntimeError: INTERNAL ASSERT FAILED at "Functions.cpp":88, please report a '
        "bug to PyTorch.",
        unless=_PEER_LEFT,
        advice=msg(
            "One of NCCL's own checks failed. Run with NCCL_DEBUG=WARN and read the first "
            "warning. Check that all nodes have the same NCCL and the same NCCL_ variables, and "
            "that NCCL_SOCKET_IFNAME is right."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
