"""Errors of cuBLAS, cuDNN, FlashAttention, Triton and torch.compile."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "cublas.not_initialized",
        ["cublas_status_not_initialized"],
        example="RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling "
        "`cublasCreate(handle)`",
        near_miss="RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling "
        "`cublasCreate(handle)`",
        advice=msg(
            "cuBLAS could not start. Most often the GPU's memory is full, or an earlier GPU "
            "kernel used an index out of range. Check nvidia-smi, and run with "
            "CUDA_LAUNCH_BLOCKING=1 to see the first error."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cublas.execution_failed",
        ["cublas_status_execution_failed", "cublas_status_internal_error"],
        example="RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling "
        "`cublasGemmEx(handle, opa, opb, m, n, k)`",
        near_miss="RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        advice=msg(
            "A matrix multiplication failed, often only because an earlier GPU kernel had failed. "
            "Run with CUDA_LAUNCH_BLOCKING=1 to see the first error. Check that token ids and "
            "labels are in range, and that the GPU has free memory."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cublas.not_supported",
        [
            "cublas_status_not_supported",
            "cublas_status_invalid_value",
            "cublas_status_arch_mismatch",
        ],
        example="RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling "
        "`cublasGemmEx(handle, opa, opb, m, n, k)`",
        near_miss="RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
        advice=msg(
            "cuBLAS refused a matrix multiplication. Check that this GPU supports the dtype (bf16 "
            "needs Ampere or newer), and that LD_LIBRARY_PATH does not put another cuBLAS before "
            "the one that came with PyTorch."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cudnn.version_mismatch",
        [
            "cudnn version incompatibility",
            "cudnn_status_sublibrary_",
            "cudnn_status_version_mismatch",
        ],
        example="RuntimeError: cuDNN version incompatibility: PyTorch was compiled  against (9, "
        "10, 2) but found runtime version (9, 1, 0).",
        near_miss="RuntimeError: cuDNN error: CUDNN_STATUS_BAD_PARAM",
        advice=msg(
            "The cuDNN that was loaded is incomplete, or not the one that PyTorch needs. Remove "
            "other copies of cuDNN from LD_LIBRARY_PATH, or reinstall PyTorch's own nvidia-cudnn "
            "package."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cudnn.not_initialized",
        ["cudnn_status_not_initialized"],
        example="RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        near_miss="RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling "
        "`cublasCreate(handle)`",
        advice=msg(
            "cuDNN could not start. Check that the GPU has free memory, that the driver is new "
            "enough for this PyTorch, and that LD_LIBRARY_PATH contains no other cuDNN."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cudnn.no_algorithm",
        ["unable to find an engine to execute", "unable to find a valid cudnn algorithm"],
        example="RuntimeError: GET was unable to find an engine to execute this computation",
        near_miss="ValueError: Unable to find a usable engine; tried using: 'pyarrow', "
        "'fastparquet'.",
        advice=msg(
            "cuDNN found no algorithm for this operation. Most often the GPU's memory is nearly "
            "full, or LD_LIBRARY_PATH contains another cuDNN. Try a smaller batch, and check that "
            "the GPU supports the dtype."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cudnn.execution_failed",
        [
            "cudnn_status_execution_failed",
            "cudnn_status_internal_error",
            "cudnn_status_mapping_error",
        ],
        example="RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        near_miss="RuntimeError: cuDNN error: CUDNN_STATUS_BAD_PARAM",
        advice=msg(
            "cuDNN failed, often because the GPU ran out of memory or an earlier GPU kernel had "
            "failed. Try a smaller batch. CUDA_LAUNCH_BLOCKING=1 with "
            "torch.backends.cudnn.enabled = False often gives a clearer error."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "cudnn.not_supported",
        ["cudnn error: cudnn_status_not_supported"],
        example="RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if "
        "you passed in a non-contiguous input.",
        near_miss="UserWarning: Plan failed with a cudnnException: cudnnFinalize Descriptor "
        "Failed cudnn_status: CUDNN_STATUS_NOT_SUPPORTED",
        advice=msg(
            "cuDNN cannot handle this input. Call .contiguous() on it, or try a smaller batch: "
            "some cuDNN operations do not support very large tensors."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "attention.old_gpu",
        ["flashattention only supports ampere"],
        example="RuntimeError: FlashAttention only supports Ampere GPUs or newer.",
        near_miss="RuntimeError: FlashAttention forward only supports head dimension at most 256",
        advice=msg(
            "This build of FlashAttention does not run on this GPU. Use another attention "
            "implementation, such as attn_implementation='sdpa' in Transformers."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "attention.wrong_dtype",
        ["flashattention only support fp16", "flashattention only supports fp16"],
        example="RuntimeError: FlashAttention only support fp16 and bf16 data type",
        near_miss="RuntimeError: FlashAttention backward only supports head dimension at most 256",
        advice=msg(
            "FlashAttention got a tensor that is not fp16 or bf16, most often fp32. Load the "
            "model in torch.bfloat16, or run it under torch.autocast."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "triton.out_of_resources",
        ["out of resource: shared memory"],
        example="triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: "
        "131072, Hardware limit: 101376.",
        near_miss="RuntimeError: unable to open shared memory object </torch_4250_1_0> in "
        "read-write mode",
        advice=msg(
            "A Triton kernel needs more on-chip shared memory (not /dev/shm) than this kind of "
            "GPU has. Lower the kernel's block sizes or num_stages, or use a kernel that was made "
            "for this GPU."
        ),
    ),
    KnownError(
        "compile.no_compiler",
        ["failed to find c compiler", "no working c++ compiler found"],
        example="RuntimeError: Failed to find C compiler. Please specify via CC environment "
        "variable.",
        near_miss="UserWarning: Your compiler (c++) is not compatible with the compiler Pytorch "
        "was built with",
        advice=msg(
            "Triton and torch.compile build code while the job runs. Install gcc and g++ where "
            "the ranks run, or set CC and CXX to their paths."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "compile.no_triton",
        ["cannot find a working triton installation"],
        example="torch._inductor.exc.TritonMissing: Cannot find a working triton installation. "
        "Either the package is not installed or it is too old.",
        near_miss="UserWarning: Triton is not available, falling back to the slow path",
        advice=msg(
            "torch.compile needs Triton on a GPU. Install the version of triton that your torch "
            "requires, or run without compiling: TORCHDYNAMO_DISABLE=1."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "compile.output_overwritten",
        ["output of cudagraphs that has been overwritten"],
        example="RuntimeError: Error: accessing tensor output of CUDAGraphs that has been "
        "overwritten by a subsequent run.",
        near_miss="skipping cudagraphs due to mutated inputs (2 instances)",
        advice=msg(
            "CUDA graphs overwrite their output tensors in the next call. Clone the outputs that "
            "you keep, call torch.compiler.cudagraph_mark_step_begin() before each step, or "
            "compile without mode='reduce-overhead'."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "compile.graph_break",
        ["torch._dynamo.exc.unsupported:"],
        example="torch._dynamo.exc.Unsupported: Data-dependent branching",
        near_miss="TypeError: unsupported operand type(s) for +: 'int' and 'NoneType'",
        advice=msg(
            "torch.compile cannot trace this code as one graph. Compile without fullgraph=True, "
            "or change the line that the error names. TORCH_LOGS=graph_breaks lists all such "
            "places."
        ),
    ),
]

# These wrap another error, whose own row says more.
VAGUE = [
    KnownError(
        "compile.backend_failed",
        ["backendcompilerfailed:", "inductorerror:"],
        example="torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised: "
        "AssertionError",
        near_miss="UserWarning: TensorFloat32 tensor cores are available but not enabled "
        "(torch/_inductor/compile_fx.py)",
        advice=msg(
            "torch.compile could not build a kernel: read the rest of the error. "
            "TORCHDYNAMO_DISABLE=1 runs without compiling. If the error names a cache file, give "
            "each node its own TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
