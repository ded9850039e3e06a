"""Which frameworks a job uses, and their settings that bound host memory."""

import re

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg

_IN_COMMAND = {
    "deepspeed": re.compile(r"deepspeed|ds_config|zero[-_]?(stage|[123])", re.I),
    "fsdp": re.compile(r"fsdp", re.I),
    "accelerate": re.compile(r"(^|/)accelerate launch"),
    "transformers": re.compile(
        r"--(per.device.(train|eval).batch.size|model.name.or.path|eval(uation)?.strategy|do.eval)"
    ),
}
_BY_PACKAGE = {"tokenizers": "transformers"}

# For each situation the first framework that the job uses decides; None fits any job.
_SETTINGS: dict[str, list[tuple[str | None, str]]] = {
    "loading": [
        (
            "deepspeed",
            msg(
                "With ZeRO-3, build the model under deepspeed.zero.Init (with Trainer: create "
                "TrainingArguments before from_pretrained), so that each rank holds only its part."
            ),
        ),
        (
            "fsdp",
            msg(
                "Load on rank 0 only: fsdp_cpu_ram_efficient_loading with fsdp_sync_module_states."
            ),
        ),
        (
            "transformers",
            msg(
                "Load straight to the GPU with from_pretrained(device_map=local_rank, "
                "dtype='auto')."
            ),
        ),
        (
            None,
            msg(
                "Load one rank at a time, or straight to the GPU, or with torch.load(mmap=True), "
                "which shares one copy."
            ),
        ),
    ],
    "saving": [
        (
            "deepspeed",
            msg(
                "With ZeRO-3, set stage3_gather_16bit_weights_on_model_save to false, and merge "
                "the shards afterwards with zero_to_fp32.py."
            ),
        ),
        (
            "fsdp",
            msg("Save shards instead of a gathered copy: state dict type SHARDED_STATE_DICT."),
        ),
        ("transformers", msg("Save from one rank only, in smaller pieces (max_shard_size).")),
        (None, msg("Save from one rank only, or in shards with torch.distributed.checkpoint.")),
    ],
    "evaluating": [
        (
            "transformers",
            msg(
                "Trainer keeps every logit: reduce them per batch with "
                "preprocess_logits_for_metrics, or set batch_eval_metrics."
            ),
        ),
        (
            None,
            msg("Reduce each batch's outputs to what the metric needs, instead of keeping them."),
        ),
    ],
    "known_place": [(None, msg("Check what the lines in the rank's Python stack allocate."))],
    "new_phase": [
        (
            "transformers",
            msg(
                "If evaluation begins at that time, note that Trainer keeps every logit: reduce "
                "them per batch with preprocess_logits_for_metrics, or set batch_eval_metrics."
            ),
        ),
        (
            None,
            msg(
                "Check what the job starts at that time: loading data or weights, or an "
                "evaluation that keeps all its outputs."
            ),
        ),
    ],
    "fewer_workers": [
        ("transformers", msg("Lower dataloader_num_workers or dataloader_prefetch_factor.")),
        (None, msg("Lower the DataLoader's num_workers or prefetch_factor.")),
    ],
    "pinned": [
        ("deepspeed", msg("Set pin_memory to false under offload_optimizer and offload_param.")),
        ("transformers", msg("Set dataloader_pin_memory to False.")),
        (None, msg("Set the DataLoader's pin_memory to False.")),
    ],
}


def frameworks_of(job: JobEvidence) -> set[str]:
    commands = {" ".join(each.command) for each in job.with_role("launcher", "rank")}
    found = {name for name, sign in _IN_COMMAND.items() if any(map(sign.search, commands))}
    files = {
        frame.file
        for each in job.with_role("rank")
        for stack in each.stacks
        for frame in stack.frames
    }
    found |= {name for name in _IN_COMMAND if any(f"/{name}/" in file for file in files)}
    return found | {_BY_PACKAGE.get(name, name) for name in job.frameworks}


def is_sharded(frameworks: set[str]) -> bool:
    """With fewer ranks, each of these would hold more."""
    return not frameworks.isdisjoint({"deepspeed", "fsdp"})


def setting_for(situation: str, frameworks: set[str]) -> str:
    return next(text for name, text in _SETTINGS[situation] if name is None or name in frameworks)
