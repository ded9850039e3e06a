"""The GPUs of a process as its finding shows them, and who else held their memory."""

from collections.abc import Callable

from rankwatch.diagnosis.case import Case
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.gpus import Gpu, GpuError, GpuProcess
from rankwatch.model.process import SECOND
from rankwatch.model.text import printable, size

_MAX_OTHERS = 8
# Less than this is a context, and no reason to run out of memory.
_NOTABLE_SHARE = 0.05
_NEARLY_FULL = 0.8


def gpus_of(case: Case, when: Callable[[int], str]) -> list[Gpu]:
    """The one on which it held most comes first."""
    member, gpus = case.member, []
    if sample := member.gpu_sample:
        now = (member.exit and member.exit.time) or (member.memory and member.memory.time) or 0
        age = round(max(now - sample.time, 0) / SECOND, 3)
        gpus = [each.replace(age=age, others=_others(case, each)) for each in sample.gpus]
    for incident in member.gpu_incidents:
        if all(each.pci != incident.pci for each in gpus):
            gpus.append(Gpu(None, pci=incident.pci))
        gpu, meaning = next(each for each in gpus if each.pci == incident.pci), incident.meaning
        error = GpuError(
            when(incident.time), incident.xid, meaning.text, meaning.blame, meaning.action
        )
        gpu.errors = [*gpu.errors, error]
    return sorted(gpus, key=lambda each: -(each.own or 0))


def rivals_for_memory(case: Case) -> tuple[str, str] | None:
    """Who else held much of the GPU that it ran out of, and what to do about that."""
    own, node = case.member.gpu_sample, case.job.gpu_sample
    if own:
        gpu = max(own.gpus, key=lambda each: each.own or 0)
    elif node and (
        full := [each for each in node.gpus if (each.used or 0) >= _NEARLY_FULL * (each.total or 1)]
    ):
        # It may have failed at its first allocation, before it was seen on any.
        gpu = full[0]
    else:
        return None
    rivals = [
        each for each in _others(case, gpu) if (each.used or 0) >= _NOTABLE_SHARE * (gpu.total or 0)
    ]
    if not rivals:
        return None
    named = ", ".join(f"{_name(each)} held {size(each.used or 0)}" for each in rivals[:2])
    which = f"GPU {gpu.index}" + ("" if own else ", which may be its GPU")
    if any(each.key.pid == rivals[0].pid for each in case.job.seated(case.member.seat)):
        advice = "That is its own worker: keep the GPU out of datasets and collate functions."
    elif rivals[0].rank is not None:
        advice = (
            "Give each rank its own GPU: call torch.cuda.set_device(local_rank) first, and pass "
            "map_location to torch.load."
        )
    else:
        advice = "Use a free GPU, or have that process ended if it is left over from another run."
    return f"On {which}, {named}.", advice


def _others(case: Case, gpu: Gpu) -> list[GpuProcess]:
    own = (case.key.pid, case.job.kernel_pid(case.member))
    others = [each for each in gpu.others if each.pid not in own]
    return [each.replace(rank=_rank_of(case.job, each.pid)) for each in others[:_MAX_OTHERS]]


def _rank_of(job: JobEvidence, pid: int) -> int | None:
    members = (each for each in job.members.values() if pid in (each.key.pid, job.kernel_pid(each)))
    return next((each.seat.values.rank for each in members if each.seat and job.launcher), None)


def _name(process: GpuProcess) -> str:
    if process.rank is not None:
        return f"rank {process.rank} (pid {process.pid})"
    user = f", user {printable(process.user)}" if process.user else ""
    return f"{printable(process.name or 'a process')} (pid {process.pid}{user})"
