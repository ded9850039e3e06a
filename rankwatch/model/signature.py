"""What makes two runs the same command, although a port or an output folder differs."""

import os
import re

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.identity import digest

_VARYING_OPTION = re.compile(
    r"(^|[-_.])(port|addr|rdzv.\w+|endpoint|dist.url|init.method|local.rank|node.rank|o|out|outdir"
    r"|output|logdir|resume[\w-]*|(run|job|exp|experiment|wandb)[-_.](name|id)"
    r"|(out|output|save|log|logging|ckpt|checkpoint|work|exp|result|run|root)s?"
    r"[-_.](dir|path|folder|file|to))$",
    re.I,
)
_OUTPUT_FOLDER = re.compile(r"((^|/)(out|output|run|log|exp|result|ckpt)s?)(/.*|[-_]?\d.*|$)", re.I)
_UNIQUE_PART = re.compile(r"\d{4}-?\d\d-?\d\d[\d_:T.-]*|\d{9,}|[0-9a-f-]{32,36}|(?<=\w:)\d{4,5}\b")


def command_signature(job: JobEvidence) -> str | None:
    rank = next(job.with_role("rank"), None)
    if not rank or not rank.seat or not job.script_command or job.launcher == "ray":
        return None
    owner = (job.pod and job.pod.namespace) or job.owner
    return digest(owner, rank.seat.values.world_size, *normalised(job.script_command))


def normalised(command: list[str]) -> list[str]:
    words = [os.path.basename(command[0])]
    option = ""  # the one that the next argument may be the value of
    for argument in command[1:]:
        name, assigned, _ = argument.partition("=")
        is_option = argument.startswith("-")
        if (is_option or assigned) and _VARYING_OPTION.search(name):
            words.append(name)
        elif is_option or assigned or os.path.splitext(argument)[1][1:].isalpha() or option:
            if is_option or not _VARYING_OPTION.search(option):
                words.append(_UNIQUE_PART.sub("#", argument))
        else:
            words.append(_UNIQUE_PART.sub("#", _OUTPUT_FOLDER.sub(r"\1", argument)))
        option = name if is_option and not assigned else ""
    return words
