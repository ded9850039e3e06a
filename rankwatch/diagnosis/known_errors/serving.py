"""Errors of vLLM and SGLang. They come before those of CUDA, whose words they can hold."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "vllm.gpu_in_use",
        ["is less than desired gpu memory utilization"],
        example="ValueError: Free memory on device cuda:0 (30.1/79.2 GiB) on startup is less than "
        "desired GPU memory utilization (0.9, 71.3 GiB).",
        near_miss="INFO Free memory on device (78.6/79.2 GiB) on startup. Desired GPU memory "
        "utilization is (0.9, 71.3 GiB).",
        advice=msg(
            "The GPU has less free memory than vLLM is set to use. Run nvidia-smi to see which "
            "process uses it, such as an earlier run or a trainer. Stop that process, or lower "
            "--gpu-memory-utilization."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "vllm.cache_too_small",
        ["larger than the available kv cache memory", "tokens that can be stored in kv cache"],
        example="ValueError: The model's max seq len (32768) is larger than the maximum number of "
        "tokens that can be stored in KV cache (9120).",
        near_miss="INFO GPU KV cache size: 91,200 tokens",
        advice=msg(
            "The GPU memory left for the KV cache is too small for one request of the maximum "
            "length. Lower --max-model-len, raise --gpu-memory-utilization, or use more GPUs with "
            "--tensor-parallel-size."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "vllm.no_cache_memory",
        ["no available memory for the cache blocks"],
        example="ValueError: No available memory for the cache blocks. Try increasing "
        "`gpu_memory_utilization` when initializing the engine.",
        near_miss="INFO Available KV cache memory: 12.40 GiB",
        advice=msg(
            "The model fills all the GPU memory that vLLM may use. Raise "
            "--gpu-memory-utilization, lower --max-num-batched-tokens, or use more GPUs with "
            "--tensor-parallel-size."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "vllm.length_beyond_model",
        ["greater than the derived max_model_len"],
        example="ValueError: User-specified max_model_len (65536) is greater than the derived "
        "max_model_len (max_position_embeddings=32768)",
        near_miss="ValueError: The prompt (length 9000) is longer than the maximum model length "
        "of 8192.",
        advice=msg(
            "--max-model-len is more than the model's config allows. Lower it, or set the RoPE "
            "scaling that the model's authors give for longer inputs."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "vllm.warm_up_out_of_memory",
        ["out of memory occurred when warming up"],
        example="RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 "
        "dummy requests.",
        near_miss="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        cause="cuda_oom",
        summary=msg("ran out of GPU memory while vLLM warmed up."),
        advice=msg(
            "Lower --max-num-seqs or --gpu-memory-utilization. vLLM's warm-up with its largest "
            "batch did not fit in GPU memory."
        ),
        in_chain=True,
    ),
    KnownError(
        "vllm.wake_up_out_of_memory",
        ["cumem_allocator.cpp"],
        example="RuntimeError: CUDA Error: out of memory at /src/csrc/cumem_allocator.cpp:62",
        near_miss="RuntimeError: CUDA Error: invalid argument at /src/csrc/cumem_allocator.cpp:96",
        pattern=r"out of memory at \S*cumem_allocator\.cpp",
        cause="cuda_oom",
        summary=msg("ran out of GPU memory while vLLM woke up from sleep mode."),
        advice=msg(
            "The trainer and vLLM do not fit on the GPU together. Lower gpu_memory_utilization, "
            "or offload the trainer (verl: param_offload and optimizer_offload)."
        ),
        in_chain=True,
    ),
    KnownError(
        "sglang.cache_full",
        ["prefill out of memory", "decode out of memory"],
        example="RuntimeError: Prefill out of memory. Try to lower your batch size.",
        near_miss="INFO Prefill batch. #new-seq: 1, #new-token: 7, #cached-token: 0",
        advice=msg(
            "SGLang's KV cache has no room for this batch. Lower --chunked-prefill-size or "
            "--max-running-requests, or raise --mem-fraction-static."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "sglang.watchdog",
        ["watchdog timeout (self.watchdog_timeout"],
        example="Watchdog timeout (self.watchdog_timeout=300)",
        near_miss="ServerArgs(watchdog_timeout=300)",
        advice=msg(
            "One batch timed out, so SGLang exited: a rank hung, or a kernel was being compiled. "
            "Read the stacks that SGLang printed, or raise --watchdog-timeout."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "vllm.out_of_memory",
        ["cuda out of memory. tried"],
        example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB.",
        near_miss="sqlite3.OperationalError: out of memory",
        stack=r"/vllm/",
        example_stack=["/venv/site-packages/vllm/v1/worker/gpu_worker.py"],
        cause="cuda_oom",
        summary=msg("ran out of GPU memory."),
        advice=msg(
            "If vLLM was loading the weights, use more GPUs with --tensor-parallel-size, or a "
            "quantized model. Otherwise lower --gpu-memory-utilization, --max-num-seqs or "
            "--max-num-batched-tokens."
        ),
        in_chain=True,
    ),
    KnownError(
        "sglang.out_of_memory",
        ["cuda out of memory. tried"],
        example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.25 GiB.",
        near_miss="sqlite3.OperationalError: out of memory",
        stack=r"/sglang/",
        example_stack=["/venv/site-packages/sglang/srt/managers/scheduler.py"],
        cause="cuda_oom",
        summary=msg("ran out of GPU memory."),
        advice=msg(
            "If SGLang was loading the weights, use more GPUs with --tp-size. Otherwise lower "
            "--mem-fraction-static, --chunked-prefill-size or --max-running-requests."
        ),
        in_chain=True,
    ),
    KnownError(
        "sglang.no_cache_memory",
        ["try to increase --mem-fraction-static"],
        example="RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        near_miss="Possible solutions: 1. set --mem-fraction-static to a smaller value",
        advice=msg(
            "The weights fill all the GPU memory that SGLang may use. Raise "
            "--mem-fraction-static, use more GPUs with --tp-size, or stop other processes that "
            "use their memory."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "sglang.gpus_unbalanced",
        ["error: the memory capacity is unbalanced"],
        example="RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied by "
        "other processes.",
        near_miss="WARNING The memory capacity is unbalanced. Some GPUs may be occupied by other "
        "processes.",
        advice=msg(
            "One of the GPUs has much less free memory than another. Run nvidia-smi to see which "
            "process uses it. Stop that process, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "sglang.capture_out_of_memory",
        ["capture cuda graph failed"],
        example="Exception: Capture cuda graph failed: CUDA out of memory. Tried to allocate "
        "256.00 MiB.",
        near_miss="Exception: Capture cuda graph failed: CUDA error: invalid argument",
        pattern=r"Capture cuda graph failed: [^\n]{0,40}out of memory",
        cause="cuda_oom",
        summary=msg("ran out of GPU memory while it captured CUDA graphs."),
        advice=msg(
            "Too little GPU memory was left for SGLang's CUDA graphs. Lower --mem-fraction-static "
            "or --cuda-graph-max-bs."
        ),
        in_chain=True,
    ),
]

# This wraps another error, whose own row says more.
VAGUE = [
    KnownError(
        "sglang.capture_failed",
        ["capture cuda graph failed"],
        example="Exception: Capture cuda graph failed: CUDA error: invalid argument",
        near_miss="Capture cuda graph begin. This can take up to several minutes.",
        advice=msg(
            "The model failed while SGLang captured CUDA graphs: read the rest of the error. Run "
            "with --disable-cuda-graph (slower) to test whether the graphs are the cause."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
