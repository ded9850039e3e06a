"""Errors of DDP, FSDP, Megatron and Horovod."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "group.not_initialized",
        ["default process group has not been initialized"],
        example="ValueError: Default process group has not been initialized, please make sure to "
        "call init_process_group.",
        near_miss="ValueError: trying to initialize the default process group twice!",
        advice=msg(
            "Something used torch.distributed before init_process_group, or after "
            "destroy_process_group. Call init_process_group first and start with torchrun, or "
            "guard that code with torch.distributed.is_initialized()."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "group.initialized_twice",
        ["initialize the default process group twice"],
        example="ValueError: trying to initialize the default process group twice!",
        near_miss="ValueError: Default process group has not been initialized, please make sure "
        "to call init_process_group.",
        advice=msg(
            "init_process_group was called twice, often once by the script and once by a "
            "framework. Call it only if torch.distributed.is_initialized() is false."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "ddp.models_differ",
        ["ddp expects same model across all ranks", "of the same param in process 0"],
        example="RuntimeError: DDP expects same model across all ranks, but Rank 1 has 291 "
        "params, while rank 0 has inconsistent 290 params.",
        near_miss="ValueError: optimizer got an empty parameter list",
        advice=msg(
            "The ranks have different models: build and freeze the model the same way on every "
            "rank. If a parameter count is 0 or impossible, the check itself failed: look for a "
            "rank that was late, dead or in another collective."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "ddp.nothing_to_train",
        [
            "is not needed when a module doesn't have any parameter",
            "optimizer got an empty parameter list",
        ],
        example="RuntimeError: DistributedDataParallel is not needed when a module doesn't have "
        "any parameter that requires a gradient.",
        near_miss="UserWarning: optimizer contains a parameter group with duplicate parameters",
        advice=msg(
            "There are no parameters to train. Check what was frozen, and that adapters such as "
            "LoRA are added and trainable before this line. A frozen model needs no DDP and no "
            "optimizer."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "ddp.wrapped_attribute",
        ["'distributeddataparallel' object has no attribute"],
        example="AttributeError: 'DistributedDataParallel' object has no attribute 'generate'",
        near_miss="AttributeError: 'LlamaModel' object has no attribute 'module'",
        advice=msg(
            "DDP wraps the model and hides its attributes. Use model.module, or "
            "accelerator.unwrap_model(model)."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "fsdp.mixed_dtypes",
        [
            "must flatten tensors with uniform dtype",
            "fsdp expects uniform original parameter dtype",
        ],
        example="ValueError: Must flatten tensors with uniform dtype but got torch.bfloat16 and "
        "torch.float32",
        near_miss="ValueError: Must flatten tensors on the same device but got both cpu and cuda:0",
        advice=msg(
            "The parameters that FSDP wraps together have different dtypes. Cast them to one "
            "dtype before wrapping, adapters included. With 4-bit weights, set "
            "bnb_4bit_quant_storage to that dtype."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "fsdp.partly_frozen",
        ["must flatten tensors with uniform `requires_grad`"],
        example="ValueError: Must flatten tensors with uniform `requires_grad` when "
        "`use_orig_params=False`",
        near_miss="ValueError: Must flatten tensors on the same device but got both cpu and cuda:0",
        advice=msg(
            "FSDP wraps frozen and trainable parameters together. Pass use_orig_params=True, or "
            "wrap the trainable ones separately."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "fsdp.layer_not_found",
        ["could not find the transformer layer class"],
        example="ValueError: Could not find the transformer layer class LlamaDecoderLayer in the "
        "model.",
        near_miss="ValueError: Could not find the transformer checkpoint",
        advice=msg(
            "The class that FSDP is told to wrap is not in this model. Set "
            "transformer_layer_cls_to_wrap to the class of its layers, as print(model) shows it."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "fsdp.mixed_tensors",
        ["got mixed torch.tensor and dtensor"],
        example="RuntimeError: aten.mul.Tensor: got mixed torch.Tensor and DTensor, need to "
        "convert all torch.Tensor to DTensor before calling distributed operators!",
        near_miss="NotImplementedError: Operator aten.unique.default does not have a sharding "
        "strategy registered.",
        advice=msg(
            "An operation got both a sharded tensor and a plain one. Call sharded modules as "
            "module(x), so that their weights are gathered, and check that every part of the "
            "model is sharded. full_tensor() gives a plain copy."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "fsdp.weight_not_gathered",
        ["'weight' must be 2-d"],
        example="RuntimeError: 'weight' must be 2-D",
        near_miss="RuntimeError: weight should have at least three dimensions",
        advice=msg(
            "An embedding's weight is flat or empty. This happens when FSDP or ZeRO-3 has sharded "
            "it. Call the wrapped model itself, or gather first: FSDP.summon_full_params, or "
            "deepspeed.zero.GatheredParameters."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "megatron.world_size",
        [") is not divisible by "],
        example="AssertionError: world size (12) is not divisible by total_model_size "
        "(total_model_size=8)",
        near_miss="ValueError: image size (225) is not divisible by patch size (16)",
        pattern=r"world[ _]size \(\d+\) is not divisible by ",
        advice=msg(
            "The number of ranks must be a multiple of the product of the parallel sizes (tensor, "
            "pipeline, context or expert). Change those sizes, or the number of nodes and GPUs."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "megatron.batch_size",
        [") is not divisible by micro"],
        example="AssertionError: global batch size (100) is not divisible by micro batch size (2) "
        "times data parallel size (8)",
        near_miss="ValueError: dataset size (100) is not divisible by micro batch size (8)",
        pattern=r"global batch size \(\d+\) is not divisible by micro",
        advice=msg(
            "Make --global-batch-size a multiple of --micro-batch-size times the data parallel "
            "size, which changes with the number of GPUs."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "parallel.heads_not_divisible",
        [
            "must be divisible by tensor parallel size",
            "must be a multiple of tensor_model_parallel_size",
        ],
        example="ValueError: Total number of attention heads (28) must be divisible by tensor "
        "parallel size (8).",
        near_miss="AssertionError: embed_dim must be divisible by num_heads",
        advice=msg(
            "The model cannot be split evenly over that many GPUs. Choose a tensor parallel size "
            "that divides the number in the error, and use the other GPUs for pipeline or data "
            "parallelism."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "parallel.size_not_divisible",
        [" is not divisible by "],
        example="AssertionError: 50257 is not divisible by 4",
        near_miss="ValueError: image size 225 is not divisible by 16",
        pattern=r"^AssertionError: \d+ is not divisible by \d+",
        advice=msg(
            "A size of the model, such as its heads, hidden size or vocabulary, cannot be split "
            "evenly. The second number is most often the tensor parallel size: choose one that "
            "divides the first."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "megatron.max_connections",
        ["the environment variable cuda_device_max_connections to 1"],
        example="AssertionError: Using tensor model parallelism or context parallelism require "
        "setting the environment variable CUDA_DEVICE_MAX_CONNECTIONS to 1",
        near_miss="AssertionError: FSDP requires CUDA_DEVICE_MAX_CONNECTIONS > 1 or unset.",
        pattern=r"requires? setting the environment variable CUDA_DEVICE_MAX_CONNECTIONS to 1",
        advice=msg(
            "Export CUDA_DEVICE_MAX_CONNECTIONS=1 on every node, before the launcher starts."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "horovod.shut_down",
        ["horovod has been shut down"],
        example="horovod.common.exceptions.HorovodInternalError: Horovod has been shut down. This "
        "was caused by an exception on one of the ranks",
        near_miss="ValueError: Horovod has not been initialized; use hvd.init().",
        effect_in="any process",
        advice=msg(
            "Another rank failed or finished first, which caused this error. Look for the first "
            "error in the output of every node, and check that all ranks run the same number of "
            "steps."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "horovod.not_initialized",
        ["horovod has not been initialized"],
        example="ValueError: Horovod has not been initialized; use hvd.init().",
        near_miss="RuntimeError: Horovod has been shut down.",
        advice=msg("Call hvd.init() in every process, before any other call to Horovod."),
        retry=MISTAKE,
    ),
    KnownError(
        "horovod.not_built",
        ["mpi support has not been built", "gloo support has not been built", "extension horovod."],
        example="ValueError: MPI support has not been built.  If this is not expected, ensure MPI "
        "is installed",
        near_miss="RuntimeError: Distributed package doesn't have MPI built in.",
        pattern=r"(?:MPI|Gloo) support has not been built"
        r"|Extension horovod\.\w+ has not been built",
        advice=msg(
            "Horovod was built without that part; `horovodrun --check-build` lists what it has. "
            "Reinstall Horovod with --no-cache-dir and, as needed, HOROVOD_WITH_PYTORCH=1, "
            "HOROVOD_WITH_MPI=1 or HOROVOD_WITH_GLOO=1."
        ),
        retry=MISTAKE,
    ),
]
