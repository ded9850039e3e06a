"""How a summary refers to a process of which a log may give very little."""

from rankwatch.diagnosis.logs.blame import Failure
from rankwatch.diagnosis.logs.death import Death
from rankwatch.model.text import sentence, signal_name


def short_name(failure: Failure, death: Death) -> str:
    if death.role == "launcher":
        told = death.clue("signalled")
        return told.source if told else "the launcher"
    owner = None
    if death.rank is not None:
        srun = bool(death.clues) and death.clues[0].source == "srun"
        owner = f"{'task' if srun else 'rank'} {death.rank}"
    elif death.local_rank is not None:
        owner = f"local rank {death.local_rank}"
    if death.role == "worker":
        return f"a data worker of {owner}" if owner else "a data worker"
    if owner or (owner := death.fact("name")):
        return owner
    if failure.launcher == "Ray":
        return "a Ray worker"
    if failure.launcher in (None, "subprocess"):
        return failure.program or "the job"
    return "a rank"


def title(failure: Failure, death: Death) -> str:
    name = short_name(failure, death)
    if name not in (failure.program, death.fact("name"), "torchrun", "deepspeed"):
        name = sentence(name)
    several_hosts = len({each.host for each in failure.deaths if each.host}) > 1
    where = f" on {death.host}" if death.host and (several_hosts or not death.pid) else ""
    return f"{name} (pid {death.pid}{where})" if death.pid else name + where


def how_it_ended(death: Death) -> str:
    if death.code is not None:
        meaning = f", which stands for {signal_name(death.signal)}" if death.signal else ""
        return f"exited with status {death.code}{meaning}"
    return f"died of {signal_name(death.signal)}" if death.signal else "died"
