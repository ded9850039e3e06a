"""Errors of CUDA and of the GPU."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_AT_FAULT, NODE_UNKNOWN
from rankwatch.model.messages import msg
from rankwatch.model.xids import ECC_ERROR

CUDA_OOM = (
    r"(?:CUDA|HIP) (?:[Ee]rror: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|(?:Triton Error \[CUDA\]|cuda runtime error \(2\) |cudaErrorMemoryAllocation): out of memory"
    r"|CUDA_ERROR_OUT_OF_MEMORY: out of memory"
)
FROM_THE_GPU = r"CUDA|cuda|CUBLAS|CUDNN|cuDNN|NCCL|nccl|Accelerator|Triton Error"
_UNCORRECTABLE = True, msg("CUDA reported an uncorrectable error.")
_TOO_MANY_RANKS = msg(
    "There are more ranks than visible GPUs: compare --nproc-per-node with CUDA_VISIBLE_DEVICES, "
    "and choose the GPU by LOCAL_RANK."
)

HARDWARE = [
    KnownError(
        "gpu.ecc",
        ["uncorrectable ecc error encountered"],
        example="RuntimeError: CUDA error: uncorrectable ECC error encountered",
        near_miss="Volatile Uncorr. ECC errors: 0",
        cause="gpu_fault",
        summary=msg("had an uncorrectable ECC error on its GPU. This is a hardware fault."),
        advice=ECC_ERROR.action,
        retry=NODE_AT_FAULT,
        avoid_node=_UNCORRECTABLE,
        in_chain=True,
    ),
    KnownError(
        "gpu.nvlink",
        ["uncorrectable nvlink error detected"],
        example="RuntimeError: CUDA error: uncorrectable NVLink error detected during the "
        "execution",
        near_miss="RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a "
        "hardware error",
        cause="gpu_fault",
        summary=msg("had an uncorrectable NVLink error on its GPU. This is a hardware fault."),
        advice=ECC_ERROR.action,
        retry=NODE_AT_FAULT,
        avoid_node=_UNCORRECTABLE,
        in_chain=True,
    ),
]

ROWS = [
    KnownError(
        "cuda.out_of_memory",
        ["out of memory", "cublas_status_alloc_failed"],
        example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        near_miss="sqlite3.OperationalError: out of memory",
        pattern=CUDA_OOM,
        cause="cuda_oom",
        summary=msg("ran out of GPU memory."),
        advice=msg(
            "Lower the batch size or sequence length, turn on gradient checkpointing, or shard "
            "the model. Check with nvidia-smi that nothing else holds memory on that GPU."
        ),
        in_chain=True,
    ),
    KnownError(
        "xla.out_of_memory",
        ["resource_exhausted: out of memory"],
        example="XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate "
        "4096 bytes.",
        near_miss="RESOURCE_EXHAUSTED: Quota exceeded for requests per minute",
        cause="cuda_oom",
        summary=msg("ran out of memory on its accelerator."),
        advice=msg(
            "Lower the batch size or shard the model. JAX uses 75% of the GPU memory unless "
            "XLA_PYTHON_CLIENT_MEM_FRACTION allows more."
        ),
    ),
    KnownError(
        "cuda.device_assert",
        ["device-side assert", "assertion `"],
        example="RuntimeError: CUDA error: device-side assert triggered",
        near_miss="RuntimeError: CUDA error: invalid argument Compile with `TORCH_USE_CUDA_DSA` "
        "to enable device-side assertions.",
        # Every CUDA error ends in a hint on how "to enable device-side assertions".
        pattern=r"device-side assert(?!ions)"
        r"|Assertion `(?:srcIndex < |t >= 0 && t < n_classes|[^`]*index out of bounds)",
        advice=msg(
            "A GPU kernel found an index out of range, most often a token id or a label that is "
            "too large. Run with CUDA_LAUNCH_BLOCKING=1 to find the line that failed: it may be "
            "before the line shown."
        ),
        retry=MISTAKE,
        in_kernel=True,
    ),
    KnownError(
        "cuda.illegal_address",
        ["illegal memory access", "misaligned address"],
        example="RuntimeError: CUDA error: an illegal memory access was encountered",
        near_miss="RuntimeError: CUDA error: an illegal instruction was encountered",
        advice=msg(
            "Run with CUDA_LAUNCH_BLOCKING=1 to find the line whose GPU kernel failed: it may be "
            "before the line shown."
        ),
        avoid_node=NODE_UNKNOWN,
        in_kernel=True,
    ),
    KnownError(
        "cuda.duplicate_gpu",
        ["duplicate gpu detected", "multiple ranks are using the same gpu"],
        example="torch.distributed.DistBackendError: Duplicate GPU detected : rank 1 and rank 0 "
        "both on CUDA device 1000",
        near_miss="ValueError: Duplicate key detected: gpu",
        advice=msg(
            "Two ranks use one GPU. Call torch.cuda.set_device(LOCAL_RANK) before the first "
            "collective, and compare --nproc-per-node with CUDA_VISIBLE_DEVICES."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "cuda.invalid_device",
        ["invalid device ordinal"],
        example="RuntimeError: CUDA error: invalid device ordinal",
        near_miss="RuntimeError: CUDA error: invalid device function",
        advice=_TOO_MANY_RANKS,
        avoid_node=NODE_UNKNOWN,  # it may have lost a GPU
    ),
    KnownError(
        "cuda.forked_process",
        ["cannot re-initialize cuda in forked subprocess"],
        example="RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
        "multiprocessing, you must use the 'spawn' start method",
        near_miss="RuntimeError: context has already been set",
        advice=msg(
            "A process that was forked after CUDA had started cannot use CUDA. Do not use CUDA in "
            "datasets or collate_fn, or use the start method 'spawn' (vLLM: "
            "VLLM_WORKER_MULTIPROC_METHOD=spawn)."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "cuda.no_kernel_image",
        ["no kernel image is available"],
        example="RuntimeError: CUDA error: no kernel image is available for execution on the "
        "device",
        near_miss="RuntimeError: No available kernel. Aborting execution.",
        advice=msg(
            "PyTorch or an extension was not built for this GPU architecture. Compare "
            "torch.cuda.get_arch_list() with the GPU. Install a build that supports it, or "
            "rebuild the extension with TORCH_CUDA_ARCH_LIST."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.launch_failure",
        ["unspecified launch failure"],
        example="RuntimeError: CUDA error: unspecified launch failure",
        near_miss="RuntimeError: CUDA error: too many resources requested for launch",
        advice=msg(
            "A GPU kernel crashed because of a bug or a faulty GPU. Look for an Xid in dmesg. If "
            "the same GPU always fails, avoid that GPU. If not, run with CUDA_LAUNCH_BLOCKING=1 "
            "to find the line that failed."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.device_busy",
        ["busy or unavailable"],
        example="RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        near_miss="OSError: [Errno 16] Device or resource busy: '.nfs0001'",
        advice=msg(
            "The GPU is busy or unavailable. Check with nvidia-smi whether it is in exclusive "
            "mode and already in use, or needs a reset. Each rank must choose its own GPU, by "
            "LOCAL_RANK."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.initialization_error",
        ["cuda error: initialization error"],
        example="RuntimeError: CUDA error: initialization error",
        near_miss="RuntimeError: Engine core initialization failed. See root cause above.",
        advice=msg(
            "CUDA could not start in this process. Most often a forked DataLoader worker used a "
            "GPU tensor: try num_workers=0 or the start method 'spawn'. Otherwise check "
            "nvidia-smi."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.illegal_instruction",
        ["an illegal instruction was encountered"],
        example="RuntimeError: CUDA error: an illegal instruction was encountered",
        near_miss="train.sh: line 4: 4242 Illegal instruction (core dumped) python train.py",
        advice=msg(
            "A GPU kernel ran an instruction that this GPU does not accept. "
            "CUDA_LAUNCH_BLOCKING=1 shows which kernel: check that its package supports this GPU. "
            "If the same GPU always fails, look for an Xid in dmesg."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.peer_memory_fault",
        ["invalid access of peer gpu memory"],
        example="torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over "
        "nvlink or a hardware error",
        near_miss="RuntimeError: CUDA error: peer access is already enabled",
        advice=msg(
            "A GPU kernel could not use another GPU's memory, or the hardware had an error. Check "
            "first whether another rank had died. Then look for Xid or SXid lines in dmesg, on "
            "every node that shares the NVLink."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.peer_access",
        ["peer access is not supported", "peer mapping resources exhausted"],
        example="RuntimeError: CUDA error: peer access is not supported between these two devices",
        near_miss="RuntimeError: CUDA error: operation not supported",
        advice=msg(
            "Two GPUs could not access each other's memory directly. `nvidia-smi topo -p2p r` "
            "shows which can. With NCCL, set NCCL_P2P_DISABLE=1; with vLLM, also pass "
            "--disable-custom-all-reduce."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.invalid_configuration",
        ["cuda error: invalid configuration argument"],
        example="RuntimeError: CUDA error: invalid configuration argument",
        near_miss="ValueError: Invalid configuration argument: lr",
        advice=msg(
            "A GPU kernel was launched with a size that the GPU does not allow, most often for an "
            "empty or a very large tensor. Run with CUDA_LAUNCH_BLOCKING=1, and check the shapes "
            "at the line that fails."
        ),
    ),
    KnownError(
        "cuda.graph_capture",
        ["not permitted when stream is capturing", "due to a previous error during capture"],
        example="RuntimeError: CUDA error: operation not permitted when stream is capturing",
        near_miss="RuntimeError: CUDA error: operation not permitted",
        advice=msg(
            "An operation cannot be captured in a CUDA graph, such as .item() or a copy to the "
            "CPU. Remove it, or turn graphs off (vLLM: --enforce-eager; SGLang: "
            "--disable-cuda-graph)."
        ),
    ),
    KnownError(
        "cuda.launch_timeout",
        ["the launch timed out and was terminated"],
        example="RuntimeError: CUDA error: the launch timed out and was terminated",
        near_miss="RuntimeError: CUDA error: device not ready",
        advice=msg(
            "The driver stopped a GPU kernel that ran too long. This happens on a GPU with a "
            "display attached. Use a GPU without a display, and look for an Xid in dmesg."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cuda.unknown_error",
        ["cuda error: unknown error", "cuda unknown error"],
        example="RuntimeError: CUDA error: unknown error",
        near_miss="RuntimeError: CUDA error: invalid argument",
        advice=msg(
            "The driver failed and gave no reason. Check that nvidia-smi still shows every GPU, "
            "and look for an Xid in dmesg. The node or the container may need a restart."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
