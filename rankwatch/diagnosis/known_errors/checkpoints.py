"""Errors in loading a checkpoint."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "checkpoint.weights_only",
        ["weights only load failed"],
        example="_pickle.UnpicklingError: Weights only load failed. This file can still be "
        "loaded, to do so you have two options",
        near_miss="FutureWarning: You are using `torch.load` with `weights_only=False` (the "
        "current default value)",
        advice=msg(
            "Since PyTorch 2.6, torch.load accepts only tensors and plain data by default. Allow "
            "the class with torch.serialization.add_safe_globals, or pass weights_only=False if "
            "you trust the file."
        ),
    ),
    KnownError(
        "checkpoint.size_mismatch",
        ["copying a param with shape", "`ignore_mismatched_sizes"],
        example="RuntimeError: Error(s) in loading state_dict for Net: size mismatch for "
        "head.weight: copying a param with shape torch.Size([10, 512]) from checkpoint",
        near_miss="RuntimeError: size mismatch, got input (8), mat (8x4), vec (7)",
        advice=msg(
            "The model and the checkpoint have different sizes: compare their configs, such as "
            "vocabulary size and number of classes. A shape of [0] means that ZeRO-3 or FSDP had "
            "sharded that weight."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "checkpoint.keys_differ",
        [
            "missing key(s) in state_dict",
            "unexpected key(s) in state_dict",
            "missing key in checkpoint state_dict",
        ],
        example="RuntimeError: Error(s) in loading state_dict for Net: Missing key(s) in "
        'state_dict: "head.weight".',
        near_miss="KeyError: 'state_dict'",
        advice=msg(
            "The checkpoint's keys do not match the model. If they differ by 'module.' or "
            "'_orig_mod.', it was saved through DDP or torch.compile: remove that prefix. "
            "Otherwise check that it is the same model."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "checkpoint.damaged",
        ["failed finding central directory", "pytorchstreamreader failed reading"],
        example="RuntimeError: PytorchStreamReader failed reading zip archive: failed finding "
        "central directory",
        near_miss="RuntimeError: PytorchStreamReader failed locating file constants.pkl: file not "
        "found",
        advice=msg(
            "Use an earlier checkpoint. This file is truncated or corrupt: its save or download "
            "did not finish, or another rank was still writing it. Save from one rank, under a "
            "temporary name, and rename the file at the end."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "checkpoint.safetensors_damaged",
        ["error while deserializing header"],
        example="safetensors_rust.SafetensorError: Error while deserializing header: incomplete "
        "metadata, file not fully covered",
        near_miss="safetensors_rust.SafetensorError: Error while serializing: I/O error: "
        "Permission denied",
        advice=msg(
            "The file is truncated, or is not a safetensors file. Check its size: a few hundred "
            "bytes is a Git LFS pointer (git lfs pull). Download it again, or use an earlier "
            "checkpoint."
        ),
    ),
    KnownError(
        "checkpoint.not_a_pickle",
        ["unpicklingerror: invalid load key"],
        example="_pickle.UnpicklingError: invalid load key, 'v'.",
        near_miss="KeyError: 'invalid key: load'",
        advice=msg(
            "The data is corrupt, or not in the format of pickle or torch.save. For a file, the "
            "key 'v' means a Git LFS pointer: run `git lfs pull`. The key '<' means a web page: "
            "download the file again."
        ),
    ),
    KnownError(
        "checkpoint.device_missing",
        ["attempting to deserialize object on"],
        example="RuntimeError: Attempting to deserialize object on CUDA device 3 but "
        "torch.cuda.device_count() is 1.",
        near_miss="RuntimeError: Attempting to run cuBLAS, but there was no current CUDA context!",
        advice=msg(
            "The checkpoint was saved from a GPU that this process does not see. Pass "
            "map_location='cpu' to torch.load. If the process should see that GPU, check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "checkpoint.optimizer_differs",
        [
            "doesn't match the size of optimizer's group",
            "has a different number of parameter groups",
        ],
        example="ValueError: loaded state dict contains a parameter group that doesn't match the "
        "size of optimizer's group",
        near_miss="ValueError: some parameters appear in more than one parameter group",
        advice=msg(
            "The optimizer and the saved optimizer have different parameters. Freeze and group "
            "them as in the earlier run, or load only the model's weights."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "checkpoint.not_found",
        ["can't find a valid checkpoint at", "no valid checkpoint found in output directory"],
        example="ValueError: No valid checkpoint found in output directory (out)",
        near_miss="INFO No checkpoint found, starting from scratch",
        advice=msg(
            "Trainer found no checkpoint to resume from. In a first run, remove "
            "resume_from_checkpoint. Otherwise check that the folder is complete, and that every "
            "node sees it."
        ),
    ),
]
