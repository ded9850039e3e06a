"""Errors of Transformers, Accelerate and the Hugging Face Hub."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "hub.gated",
        ["trying to access a gated repo", "cannot access gated repo"],
        example="OSError: You are trying to access a gated repo.",
        near_miss="ValueError: Unknown activation: gated-relu2",
        advice=msg(
            "That model or dataset needs permission. Accept its terms on its Hugging Face page, "
            "and set HF_TOKEN for the ranks to a token of that account."
        ),
    ),
    KnownError(
        "hub.unreachable",
        [
            "to load the files, and couldn't find them",
            "to load this file, couldn't find it",
            "cannot find the requested files in the",
            "offlinemodeisenabled",
        ],
        example="OSError: We couldn't connect to 'https://huggingface.co' to load the files, and "
        "couldn't find them in the cached files.",
        near_miss="OSError: We couldn't connect to the database",
        advice=msg(
            "The files are not in the cache, and the Hugging Face Hub is unreachable or "
            "HF_HUB_OFFLINE is set. Download them first, into an HF_HOME that the nodes see. If "
            "you meant a local folder, check its path."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "hub.not_found",
        [
            "is not a valid model identifier",
            "repo id must be in the form",
            "repositorynotfounderror",
        ],
        example="OSError: team/modle is not a local folder and is not a valid model identifier "
        "listed on 'https://huggingface.co/models'",
        near_miss="ValueError: 'my model' is not a valid identifier",
        advice=msg(
            "The name is not a local folder, and not a repository that you can access. Check the "
            "path, on every node and inside the container, or the name's spelling. A private "
            "repository needs HF_TOKEN."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "transformers.unknown_model_type",
        ["transformers does not recognize this architecture"],
        example="ValueError: The checkpoint you are trying to load has model type `newnet` but "
        "Transformers does not recognize this architecture.",
        near_miss="UserWarning: You are using a model of type llama to instantiate a model of "
        "type mistral.",
        advice=msg(
            "This version of Transformers does not support that model type. Upgrade Transformers "
            "to at least the transformers_version in the model's config.json."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "transformers.no_padding_token",
        ["tokenizer does not have a padding token", "if no padding token is defined"],
        example="ValueError: Asking to pad but the tokenizer does not have a padding token.",
        near_miss="Setting `pad_token_id` to `eos_token_id`:2 for open-end generation.",
        advice=msg(
            "Batches need a padding token. Set tokenizer.pad_token, for example to "
            "tokenizer.eos_token, and set model.config.pad_token_id to its id."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "transformers.no_weights",
        ["error no file named", "does not appear to have a file named"],
        example="OSError: Error no file named model.safetensors found in directory "
        "out/checkpoint-500.",
        near_miss="FileNotFoundError: [Errno 2] No such file or directory: 'model.safetensors'",
        advice=msg(
            "A model file is missing from that folder or repository. Check whether it contains "
            "only an adapter, or DeepSpeed or FSDP shards. Merge those first (zero_to_fp32.py; "
            "accelerate merge-weights)."
        ),
    ),
    KnownError(
        "transformers.custom_code",
        ["contains custom code which must be executed"],
        example="ValueError: The repository team/model contains custom code which must be "
        "executed to correctly load the model.",
        near_miss="A new version of the following files was downloaded: modeling_net.py",
        advice=msg(
            "The repository contains custom Python code. Read that code, and pass "
            "trust_remote_code=True if you trust it."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "transformers.no_loss",
        ["the model did not return a loss"],
        example="ValueError: The model did not return a loss from the inputs, only the following "
        "keys: logits.",
        near_miss="KeyError: 'eval_loss'",
        advice=msg(
            "The model got no labels, or computes no loss. Give the batch a key 'labels' (for "
            "language models, DataCollatorForLanguageModeling adds it), and use a model class "
            "with a head for your task."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "transformers.unequal_lengths",
        ["unable to create tensor, you should probably activate"],
        example="ValueError: Unable to create tensor, you should probably activate truncation "
        "and/or padding with 'padding=True' 'truncation=True'",
        near_miss="OSError: Unable to create file (unable to lock file)",
        advice=msg(
            "The samples of a batch differ in length, or contain text. Use a collator that pads "
            "the field that the error names (DataCollatorForSeq2Seq pads labels), and remove "
            "columns of text."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "transformers.torch_too_old",
        ["we now require users to upgrade torch"],
        example="ValueError: Due to a serious vulnerability issue in `torch.load`, even with "
        "`weights_only=True`, we now require users to upgrade torch to at least v2.6",
        near_miss="FutureWarning: You are using `torch.load` with `weights_only=False` (the "
        "current default value)",
        advice=msg(
            "Transformers loads .bin and .pt files only with torch 2.6 or newer. Upgrade torch, "
            "or use weights in safetensors files."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "accelerate.device_map",
        ["loaded with `device_map='auto'` in any distributed mode"],
        example="ValueError: You can't train a model that has been loaded with "
        "`device_map='auto'` in any distributed mode.",
        near_miss="ValueError: You can't move a model that has some modules offloaded to cpu or "
        "disk.",
        advice=msg(
            "device_map='auto' spreads one model over all GPUs, but each rank needs its own copy. "
            "Remove device_map, or pass device_map={mapping}.",
            mapping="{'': local_rank}",
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "accelerate.no_peer_to_peer",
        ["series doesn't support faster communication"],
        example="NotImplementedError: Using RTX 4000 series doesn't support faster communication "
        "broadband via P2P or IB.",
        near_miss="NCCL INFO NCCL_P2P_DISABLE set by environment to 1",
        advice=msg(
            "These GPUs cannot access each other's memory directly. Set NCCL_P2P_DISABLE=1 and "
            "NCCL_IB_DISABLE=1, or start with `accelerate launch`."
        ),
        retry=MISTAKE,
    ),
]
