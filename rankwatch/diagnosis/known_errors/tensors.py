"""Errors of tensors, autograd and mixed precision."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "tensor.two_devices",
        ["expected all tensors to be on the same device"],
        example="RuntimeError: Expected all tensors to be on the same device, but found at least "
        "two devices, cuda:0 and cpu!",
        near_miss="RuntimeError: Expected all tensors to have the same dtype",
        advice=msg(
            "Move the inputs, and tensors made in forward, to the model's device. If both devices "
            "are GPUs, choose the GPU by LOCAL_RANK, and do not use device_map='auto' with DDP."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "tensor.input_and_weight",
        [") and weight type (", ") and bias type ("],
        example="RuntimeError: Input type (torch.FloatTensor) and weight type "
        "(torch.cuda.FloatTensor) should be the same",
        near_miss="RuntimeError: Given groups=1, weight of size [64, 3, 7, 7], expected input[8, "
        "1, 224, 224] to have 3 channels",
        advice=msg(
            "The input and the layer differ in device or dtype. Convert the input to match the "
            "model: x.to(device, dtype)."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "tensor.dtype_mismatch",
        ["must have the same dtype", "to have the same dtype", "expected scalar type"],
        example="RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16",
        near_miss="RuntimeError: Tensors must have same number of dimensions: got 2 and 3",
        advice=msg(
            "An operation got a tensor of the wrong dtype. Cast the input with .to(), or run the "
            "model under torch.autocast. Class labels must be torch.long, and NumPy's floats are "
            "float64 by default."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "tensor.dtype_not_implemented",
        ["\" not implemented for '"],
        example="RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'",
        near_miss="NotImplementedError: Sharding is not implemented for 'Conv3d'",
        advice=msg(
            "PyTorch does not support that operation for that dtype on this device. Cast the "
            "input: most often to float32, or to torch.long for labels. If the error names the "
            "CPU, check that the model is on the GPU."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "tensor.sizes_differ",
        ["must match the size of tensor b", "sizes of tensors must match except in dimension"],
        example="RuntimeError: The size of tensor a (512) must match the size of tensor b (640) "
        "at non-singleton dimension 1",
        near_miss="RuntimeError: The size of the dataset must match the number of labels",
        advice=msg(
            "Two tensors differ in a dimension that must be equal. Print their shapes at that "
            "line. If only some batches fail, look for a sequence that is too long, or a last "
            "batch that is smaller."
        ),
    ),
    KnownError(
        "tensor.invalid_view",
        ["' is invalid for input of size"],
        example="RuntimeError: shape '[8, 128, 12, 64]' is invalid for input of size 393216",
        near_miss="RuntimeError: view size is not compatible with input tensor's size and stride",
        advice=msg(
            "The shape given to view or reshape does not match the tensor's number of elements. "
            "Look for a hard-coded batch size or length in that line, or a config that does not "
            "match the weights."
        ),
    ),
    KnownError(
        "tensor.index_out_of_range",
        ["indexerror: index out of range in self"],
        example="IndexError: index out of range in self",
        near_miss="IndexError: list index out of range",
        advice=msg(
            "An index is out of range, most often a token id or a position in an embedding. After "
            "adding tokens, call resize_token_embeddings. Truncate inputs to the model's maximum "
            "length."
        ),
    ),
    KnownError(
        "tensor.on_meta_device",
        ["cannot copy out of meta tensor"],
        example="NotImplementedError: Cannot copy out of meta tensor; no data!",
        near_miss="UserWarning: for weight: copying from a non-meta parameter in the checkpoint "
        "to a meta parameter",
        advice=msg(
            "Some weights are still on the meta device, so they have no values. Check that the "
            "checkpoint has them all and that none were offloaded. For an empty model, call "
            "to_empty() and then load it."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "autograd.no_gradient",
        ["does not require grad and does not have a grad_fn"],
        example="RuntimeError: element 0 of tensors does not require grad and does not have a "
        "grad_fn",
        near_miss="RuntimeError: Can't call numpy() on Tensor that requires grad.",
        advice=msg(
            "The loss does not depend on any trainable parameter. Look for no_grad, detach or "
            "frozen weights. With LoRA and gradient checkpointing, pass use_reentrant=False or "
            "call enable_input_require_grads()."
        ),
    ),
    KnownError(
        "autograd.changed_in_place",
        ["has been modified by an inplace operation", "is being used in an in-place operation"],
        example="RuntimeError: one of the variables needed for gradient computation has been "
        "modified by an inplace operation",
        near_miss="RuntimeError: Inplace update to inference tensor outside InferenceMode is not "
        "allowed.",
        advice=msg(
            "A tensor that backward needs was changed in place, for example by += or "
            "inplace=True. torch.autograd.set_detect_anomaly(True) shows where it was used. With "
            "DDP and two forward passes, try broadcast_buffers=False."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "autograd.backward_twice",
        ["backward through the graph a second time"],
        example="RuntimeError: Trying to backward through the graph a second time (or directly "
        "access saved tensors after they have already been freed).",
        near_miss="UserWarning: Using backward() with create_graph=True will create a reference "
        "cycle",
        advice=msg(
            "backward ran twice through the same graph. Detach tensors that you keep between "
            "steps, such as a hidden state, or sum the losses and call backward once."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "autograd.loss_not_scalar",
        ["grad can be implicitly created only for scalar outputs"],
        example="RuntimeError: grad can be implicitly created only for scalar outputs",
        near_miss="ValueError: only one element tensors can be converted to Python scalars",
        advice=msg("The loss has more than one element. Call .mean() on it before backward."),
        retry=MISTAKE,
    ),
    KnownError(
        "autograd.recomputation_differs",
        ["recomputed values for the following tensors", "different number of tensors was saved"],
        example="torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: Recomputed "
        "values for the following tensors have different metadata than during the forward pass.",
        near_miss="UserWarning: torch.utils.checkpoint: the use_reentrant parameter should be "
        "passed explicitly.",
        advice=msg(
            "With gradient checkpointing, the second forward pass differed from the first. Set "
            "use_cache=False, and look for branches that depend on changing state. With ZeRO-3, "
            "try use_reentrant=True."
        ),
    ),
    KnownError(
        "autograd.inference_tensor",
        ["inference tensors cannot be saved for backward"],
        example="RuntimeError: Inference tensors cannot be saved for backward.",
        near_miss="RuntimeError: Inference failed for batch 3",
        advice=msg(
            "A tensor that was made under torch.inference_mode, perhaps cached during an "
            "evaluation, is used in training. Clone it, or use torch.no_grad there instead."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "amp.fp16_gradients",
        ["attempting to unscale fp16 gradients"],
        example="ValueError: Attempting to unscale FP16 gradients.",
        near_miss="RuntimeError: unscale_() has already been called on this optimizer since the "
        "last update().",
        advice=msg(
            "With fp16 mixed precision, the trainable weights must be in fp32. Load the model in "
            "fp32, or cast only the trainable parameters to fp32, or train in bf16."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "amp.no_gradients",
        ["no inf checks were recorded"],
        example="AssertionError: No inf checks were recorded for this optimizer.",
        near_miss="RuntimeError: step() has already been called since the last update().",
        advice=msg(
            "GradScaler found no gradients in the optimizer's parameters. Check that they belong "
            "to the model and are trainable, and that scaler.scale(loss).backward() runs before "
            "scaler.step."
        ),
    ),
    KnownError(
        "amp.no_bf16",
        [
            "doesn't support bf16",
            "does not support bfloat16",
            "bfloat16 is only supported on gpus with",
        ],
        example="ValueError: Your setup doesn't support bf16/gpu.",
        near_miss="TypeError: Got unsupported ScalarType BFloat16",
        advice=msg(
            "bf16 needs an Ampere GPU or newer. On an older one, use fp16. On a newer one, check "
            "that the process sees it: torch.cuda.is_available()."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
