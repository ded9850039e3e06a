"""Errors of DeepSpeed's configuration, ZeRO and its extensions."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "deepspeed.batch_size",
        ["train_batch_size is not equal to micro_batch_per_gpu"],
        example="AssertionError: Check batch related parameters. train_batch_size is not equal to "
        "micro_batch_per_gpu * gradient_acc_step * world_size 64 != 4 * 2 * 4",
        near_miss="ValueError: Expected input batch_size (8) to match target batch_size (4).",
        advice=msg(
            "train_batch_size must equal micro batch size * accumulation steps * number of ranks. "
            "Remove it from DeepSpeed's config, or set it to 'auto' with Trainer. If the error "
            "shows too few ranks (its last number), check the launcher."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "deepspeed.config_mismatch",
        ["deepspeed config values that mismatch trainingarguments"],
        example="ValueError: Please correct the following DeepSpeed config values that mismatch "
        "TrainingArguments values:",
        near_miss="UserWarning: Config parameter cpu_offload is deprecated, use offload_optimizer "
        "instead",
        advice=msg(
            "DeepSpeed's config and the Trainer's arguments disagree. Set the values that the "
            "error lists to 'auto' in DeepSpeed's config."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "deepspeed.cpu_adam",
        ["object has no attribute 'ds_opt_adam'"],
        example="AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
        near_miss="AttributeError: 'DeepSpeedEngine' object has no attribute 'model'",
        advice=msg(
            "DeepSpeed's extension cpu_adam was not built, and an earlier error says why. Check "
            "`ds_report`, and that nvcc matches torch.version.cuda. Without offload_optimizer, "
            "cpu_adam is not needed."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "deepspeed.op_not_compatible",
        ["unable to jit load the"],
        example="RuntimeError: Unable to JIT load the async_io op due to it not being compatible "
        "due to hardware/software issue.",
        near_miss="Time to load fused_adam op: 0.31 seconds",
        advice=msg(
            "DeepSpeed cannot build that extension here. Run `ds_report` and install what is "
            "missing, such as libaio-dev for async_io."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "deepspeed.offload_optimizer",
        ["using zero-offload with a client provided optimizer"],
        example="deepspeed.runtime.zero.utils.ZeRORuntimeException: You are using ZeRO-Offload "
        "with a client provided optimizer (<class 'torch.optim.adamw.AdamW'>)",
        near_miss="Using client Optimizer as basic optimizer",
        advice=msg(
            "With offloading, DeepSpeed expects its own optimizer. Use DeepSpeedCPUAdam, or set "
            "zero_force_ds_cpu_optimizer to false in its config."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "deepspeed.device_map",
        ["deepspeed zero-3 is not compatible with"],
        example="ValueError: DeepSpeed Zero-3 is not compatible with passing a `device_map`.",
        near_miss="Detected DeepSpeed ZeRO-3: activating zero.init() for this model",
        advice=msg(
            "Remove device_map from from_pretrained, because ZeRO-3 places the weights itself. "
            "Also remove low_cpu_mem_usage if the error names it."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "deepspeed.no_sync",
        ["no_sync context manager is incompatible"],
        example="AssertionError: no_sync context manager is incompatible with gradient "
        "partitioning logic of ZeRO stage 2",
        near_miss="AssertionError: no_sync context manager reentry is unsupported",
        advice=msg(
            "ZeRO 2 and 3 do not allow no_sync, which older versions of Accelerate and "
            "Transformers use to accumulate gradients. Upgrade both packages, or remove no_sync "
            "from your own loop."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "deepspeed.parameter_in_flight",
        ["cannot partition a param in flight", "still have inflight params"],
        example="AssertionError: Parameter containing: tensor([]) Cannot partition a param in "
        "flight",
        near_miss="Parameter Offload: Total persistent parameters: 266240 in 65 params",
        advice=msg(
            "ZeRO-3 prefetched a parameter that was not used. This happens when the order of the "
            "modules changes. Set stage3_prefetch_bucket_size to 0, or use stage 2."
        ),
    ),
]
