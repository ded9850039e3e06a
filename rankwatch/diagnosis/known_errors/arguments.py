"""Errors in a program's arguments and configuration. Most are bare lines."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "arguments.local_rank",
        ["unrecognized arguments:", "hfargumentparser: "],
        example="train.py: error: unrecognized arguments: --local-rank=0",
        near_miss="train.py: error: unrecognized arguments: --lora-rank=8",
        pattern=r"(?:unrecognized arguments: |HfArgumentParser: )[^\n]*--local[-_]rank",
        advice=msg(
            "The script does not accept the launcher's option for the local rank. Start it with "
            "torchrun and read os.environ['LOCAL_RANK'], or accept both --local-rank and "
            "--local_rank."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "arguments.unknown",
        [": error: unrecognized arguments:"],
        example="train.py: error: unrecognized arguments: --epoch 3",
        near_miss="WARNING: ignoring unrecognized arguments: --epoch 3",
        advice=msg(
            "Compare the unrecognized options with the program's --help. Put the launcher's "
            "options before the script's name, and the script's options after it."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "arguments.missing",
        [": error: the following arguments are required:"],
        example="train.py: error: the following arguments are required: --output_dir",
        near_miss="TypeError: forward() missing 1 required positional argument: 'x'",
        advice=msg(
            "Add the required options. If they are already in the command, check the lines above "
            "them for a missing backslash, or a space after a backslash."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "arguments.bad_value",
        [": error: argument "],
        example="train.py: error: argument --lr: expected one argument",
        near_miss="TypeError: argument of type 'NoneType' is not iterable",
        advice=msg(
            "The option has an invalid value, or no value. Compare it with --help, and check that "
            "no shell variable in the command is empty."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "arguments.not_used",
        ["are not used by the hfargumentparser"],
        example="ValueError: Some specified arguments are not used by the HfArgumentParser: "
        "['--evaluation_strategy', 'steps']",
        near_miss="Some weights of the model checkpoint were not used when initializing BertModel",
        advice=msg(
            "The script does not know those arguments. Check their spelling against --help: some "
            "were renamed between versions of Transformers, such as evaluation_strategy to "
            "eval_strategy."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "hydra.unknown_override",
        ["could not override '"],
        example="hydra.errors.ConfigCompositionException: Could not override 'trainer.epochs'.",
        near_miss="TypeError: Could not override method forward",
        advice=msg(
            "The configuration has no such key or group. Check its spelling, or add a new key "
            "with a plus sign: +key=value."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "hydra.config_not_found",
        ["cannot find primary config", "missingconfigexception"],
        example="hydra.errors.MissingConfigException: Cannot find primary config 'train'. Check "
        "that it's in your config search path.",
        near_miss="KeyError: 'Cannot find config for layer 3'",
        advice=msg(
            "Hydra did not find that configuration file. Check --config-name and --config-path; a "
            "relative path starts at the script's folder, not at the working directory."
        ),
    ),
    KnownError(
        "hydra.missing_value",
        ["missing mandatory value"],
        example="omegaconf.errors.MissingMandatoryValue: Missing mandatory value: data.path",
        near_miss="ValueError: Input contains a missing value",
        advice=msg(
            "The key is ??? in the configuration, so it needs a value: add key=value to the "
            "command."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "hydra.unknown_key",
        ["' is not in struct"],
        example="omegaconf.errors.ConfigAttributeError: Key 'warmup' is not in struct",
        near_miss="ValueError: 'warmup' is not in list",
        advice=msg(
            "The configuration has no such key. Check its spelling and that the file matches this "
            "version of the code, or add it with +key=value."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "hydra.target_not_found",
        ["error locating target '"],
        example="hydra.errors.InstantiationException: Error locating target 'models.Net', set env "
        "var HYDRA_FULL_ERROR=1 to see chained exception.",
        near_miss="hydra.errors.InstantiationException: Error in call to target 'models.Net':",
        advice=msg(
            "Hydra could not import the name in _target_. Check its spelling and PYTHONPATH. "
            "HYDRA_FULL_ERROR=1 shows the error of the import."
        ),
    ),
]
