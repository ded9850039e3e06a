"""The rows of an answer on a rank's GPUs."""

from rankwatch.model.causes import cause_info
from rankwatch.model.gpus import Gpu
from rankwatch.model.messages import join, listed, msg
from rankwatch.model.report import Finding, Report
from rankwatch.model.text import duration, size
from rankwatch.render.layout import Words, series

_SHOWN = 2
_WORTH_SAYING = 5.0
# Families of causes in which a healthy GPU has no part.
_NOT_THE_GPU = ("exception", "storage", "limit")
# And those in which ranks may be waiting for one.
_MAY_WAIT_FOR_A_GPU = ("hang", "timeout", "network", "none")
_GPU_REASONS = ("gpu.", "cuda.", "cublas.", "cudnn.", "nccl.", "driver.", "toolkit.")
_THROTTLING = Words(
    msg("power cap"), msg("hardware slowdown"), msg("heat"), msg("overheating"), msg("power brake")
)
_RECOVERIES = Words(reset=msg("needs a reset"), reboot=msg("needs a reboot"))


def gpu_rows(report: Report, finding: Finding) -> list[str]:
    """Nothing, where the GPU cannot matter."""
    family, note = cause_info(finding.cause).family, report.job.gpu_note
    is_about_gpu = finding.cause == "cuda_oom" or (finding.reason or "").startswith(_GPU_REASONS)
    rows = [
        _gpu(each, finding)
        for each in finding.gpus[:_SHOWN]
        if is_about_gpu or family not in _NOT_THE_GPU or _troubles(each)
    ]
    matters = rows or is_about_gpu or (family in _MAY_WAIT_FOR_A_GPU and _uses_gpus(report))
    return [*rows, note] if note and matters else rows


def _uses_gpus(report: Report) -> bool:
    return any(
        each.gpus or (each.collective and each.collective.library == "nccl")
        for each in report.findings
    )


def _gpu(gpu: Gpu, finding: Finding) -> str:
    facts = _memory(gpu)
    lacked_ram = cause_info(finding.cause).family == "memory"
    if not lacked_ram and finding.cause != "cuda_oom":
        facts += [msg("{percent}% busy", percent=gpu.utilization)] * (gpu.utilization is not None)
        facts += [f"{gpu.temperature} C"] * (gpu.temperature is not None)
    if gpu.throttling:
        reasons = listed(_THROTTLING[each] for each in gpu.throttling)
        facts.append(msg("throttled ({reasons})", reasons=reasons))
    facts += _troubles(gpu) or [msg("no errors")]
    name = gpu.pci if gpu.index is None else gpu.index
    # Translators: a name, and what there is to say of it.
    text = msg("{name}: {text}", name=name, text=series(facts))
    if lacked_ram:
        text = msg("{state}: not a GPU memory problem", state=text)
    if finding.cause == "gpu_fault" and gpu.errors and gpu.uuid:
        text = join([text, f"{gpu.pci}, {gpu.uuid}"], msg("; "))
    if gpu.age and gpu.age >= _WORTH_SAYING:
        return msg("{state} ({duration} earlier)", state=text, duration=duration(gpu.age))
    return text


def _memory(gpu: Gpu) -> list[str]:
    used = size(gpu.used or 0)
    if gpu.used is not None and gpu.total:
        text = msg("{used} of {total}", used=used, total=size(gpu.total))
        if gpu.others and gpu.own:
            text = msg("{usage} ({size} by this process)", usage=text, size=size(gpu.own))
        return [text]
    if gpu.instance is not None:
        return [msg("{size} in MIG instance {instance}", size=used, instance=gpu.instance)]
    return []


def _troubles(gpu: Gpu) -> list[str]:
    xids = sorted({each.xid for each in gpu.errors if each.xid})
    sxids = sorted({each.sxid for each in gpu.errors if each.sxid})
    possible = [
        (gpu.lost, msg("the GPU is lost")),
        (xids, f"Xid {', '.join(map(str, xids))}"),
        (sxids, f"NVSwitch SXid {', '.join(map(str, sxids))}"),
        (gpu.recovery, _RECOVERIES[gpu.recovery or ""]),
        (gpu.ecc_uncorrected, msg("uncorrected ECC errors: {number}", number=gpu.ecc_uncorrected)),
        (gpu.remapping_failed, msg("row remapping failed")),
        (gpu.remapping_pending, msg("row remapping pending")),
        (gpu.nvlink_errors, msg("NVLink errors: {number}", number=gpu.nvlink_errors)),
        (gpu.pcie_replays, msg("PCIe replays: {number}", number=gpu.pcie_replays)),
    ]
    return [text for present, text in possible if present] or [
        each.meaning for each in gpu.errors[:1]
    ]
