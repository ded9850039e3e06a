"""Errors of the program and its installation."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "python.keyboard_interrupt",
        ["keyboardinterrupt"],
        example="KeyboardInterrupt",
        near_miss="RuntimeError: The worker ignored a KeyboardInterrupt",
        pattern=r"^KeyboardInterrupt\b",
        cause="interrupted",
        summary=msg("was interrupted, most likely by Ctrl-C."),
    ),
    KnownError(
        "python.module_not_found",
        ["modulenotfounderror"],
        example="ModuleNotFoundError: No module named 'flash_attn'",
        near_miss="RuntimeError: A plugin raised ModuleNotFoundError",
        pattern=r"^ModuleNotFoundError",
        advice=msg(
            "Install the missing module in the Python environment that the ranks use. It may "
            "differ from your shell's environment."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "ddp.ready_twice",
        ["mark a variable ready only once"],
        example="RuntimeError: Expected to mark a variable ready only once.",
        near_miss="RuntimeError: Expected to have finished reduction in the prior iteration",
        advice=msg("With DDP, use gradient checkpointing with use_reentrant=False."),
        retry=MISTAKE,
    ),
    KnownError(
        "ddp.unused_parameters",
        ["expected to have finished reduction", "find_unused_parameters=true"],
        example="RuntimeError: Expected to have finished reduction in the prior iteration before "
        "starting a new one.",
        near_miss="UserWarning: find_unused_parameters=True was specified in DDP constructor, but "
        "did not find any unused parameters in the forward pass.",
        unless=["did not find any unused parameters"],
        advice=msg(
            "Some parameters were not used to compute the loss. Freeze them, or pass "
            "find_unused_parameters=True to DistributedDataParallel (Trainer: "
            "ddp_find_unused_parameters). TORCH_DISTRIBUTED_DEBUG=DETAIL names them."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "loss.not_finite",
        ["nan", "inf", "finite", "diverge", "loss scale"],
        example="FloatingPointError: Loss is NaN at step 120",
        near_miss="KeyError: 'loss_inf'",
        pattern=r"(?i)^(?!\S*(?:Key|Name|Attribute|Type)Error).*?(?:"
        r"(?:loss|grad(?:ient|.norm)?)(?:es|s)?\b.{0,40}?(?<![\w/-])"
        r"(?:-?nans?|-?inf|infinite|non-?finite|not finite|diverge[ds])\b"
        r"|\b(?:nans?|inf|infinite|non-?finite)\b.{0,30}?(?:loss|gradient|grad.norm)"
        r"|training (?:has )?diverged|Backward\d*' returned nan|loss scale already at minimum)",
        cause="diverged",
        summary=msg("its training diverged"),
        quotes=True,
        advice=msg(
            "Resume from an earlier checkpoint with a lower learning rate or gradient clipping, "
            "and use bf16 rather than fp16. If training diverges at the same step again, check "
            "that step's batch."
        ),
    ),
    KnownError(
        "tensor.shape_mismatch",
        ["shapes cannot be multiplied", "size mismatch for"],
        example="RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x7 and 8x2)",
        near_miss="ValueError: operands could not be broadcast together with shapes (4,) (8,)",
        advice=msg(
            "Two shapes do not match, most often a layer's input and its in_features. Print the "
            "shapes at that line, and compare them with the model's config."
        ),
        retry=MISTAKE,
    ),
]
