"""The state of a process's GPUs, and whether an error of one is what ended the process."""

import re
from collections.abc import Callable, Iterable

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.known_errors import FROM_THE_GPU, all_matches
from rankwatch.diagnosis.raised import known_error_of, known_errors_in
from rankwatch.diagnosis.symptoms import PROMPTLY, ended_by_itself
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.gpu_evidence import GpuIncident
from rankwatch.model.gpus import Gpu, GpuError, GpuProcess
from rankwatch.model.messages import listed, msg
from rankwatch.model.process import SECOND
from rankwatch.model.text import name_pid, printable, rank_list, size
from rankwatch.model.xids import CANCELLED, RECOVERIES, advice_for, reason_of_xid

# NVML is asked every few seconds, so it can tell of a fault after the rank has met it.
_LAG = 5 * SECOND
# Until a call notices: a timeout of a collective may have to pass first.
_UNTIL_NOTICED = 1800 * SECOND
_UNTIL_STOPPED = 60 * SECOND
BLAME = {
    "hardware": msg("The cause is the hardware."),
    "driver": msg("The cause is the driver or the hardware."),
    "program": msg("The cause is probably the program."),
    "unclear": msg("The cause can be the program or the GPU."),
}

_MAX_OTHERS = 8
# Less than this is a context, and no reason to run out of memory.
_NOTABLE_SHARE = 0.05
_NEARLY_FULL = 0.8


def find_gpu_faults(cases: list[Case]) -> None:
    """Makes a fault the first symptom of its rank, where nothing else had failed before it."""
    for attempt in {each.attempt for each in cases if each.member.gpu_incidents}:
        failed = [
            each for each in cases if each.failed and each.time and each.attempt in (attempt, None)
        ]
        if not failed:
            continue
        first = min(failed, key=lambda each: each.time or 0)
        known = known_error_of(first)
        if first.member.oom_kill or (known and known.cause == "cuda_oom"):
            continue
        found = [
            (case, incident)
            for case in cases
            if case.attempt == attempt and case.exit_code != 0
            if (incident := _incident_behind(case, first))
        ]
        # A switch's error goes to every rank. The first to meet it stands for all.
        by_switch = [case for case, incident in found if incident.sxid]
        lead = min(by_switch, key=lambda each: each.time or 1 << 63, default=None)
        found = [(case, incident) for case, incident in found if case is lead or not incident.sxid]
        for case, incident in found:
            case.gpu_incident, case.failed = incident, True
        timeline.put_ahead_of(first, [(case, incident.time) for case, incident in found])


def standing_incident(case: Case, before: int, of_switches: bool = True) -> GpuIncident | None:
    """Return the gravest error that can end a program and after which the rank has not gone on."""
    member = case.member
    signs = [each.time for each in (member.heartbeat.used if member.heartbeat else [])]
    signs += [member.progress.time] if member.progress else []
    fatal = [
        each.origin
        for each in member.gpu_incidents
        if each.origin.meaning.action and max(signs, default=0) - PROMPTLY <= each.time <= before
        if (of_switches or not each.sxid) and not _is_secondary(case.job, each)
    ]
    # An Xid that blames the hardware says how bad the error is that NVML only counted.
    explained = {error.pci for error in fatal if error.xid and error.meaning.blame == "hardware"}
    fatal = [error for error in fatal if error.xid or error.lost or error.pci not in explained]
    # A failing GPU makes kernels fail too, and an Xid says more than a counter.
    return min(fatal, key=gravity, default=None)


def gravity(incident: GpuIncident) -> tuple[bool, bool, bool]:
    """Order the errors of a chain so that its root comes first."""
    return incident.meaning.one_process, not incident.xid, bool(incident.previous)


def _is_secondary(job: JobEvidence, incident: GpuIncident) -> bool:
    """Whether a rank of the job has an error that explains its end better than this one."""
    if not incident.sxid and not incident.previous:
        return False
    others = (
        other
        for member in job.members.values()
        for other in member.gpu_incidents
        if other.meaning.action and not other.sxid and other.time >= incident.time - PROMPTLY
    )
    if incident.previous:
        return any((other.pci, other.xid) == (incident.pci, incident.previous) for other in others)
    # A GPU that fails takes its switch's ports down. And a kernel that fails much later shows that
    # the job outlived the switch's error.
    return any(
        not other.meaning.one_process or other.time > incident.time + PROMPTLY for other in others
    )


def recovery_of(incidents: Iterable[GpuIncident], pci: str | None) -> str | None:
    """Return what the driver last asked for that GPU: "reset", "reboot" or nothing."""
    codes = [each.recovery for each in incidents if each.pci == pci and each.recovery is not None]
    return RECOVERIES.get(codes[-1]) if codes else None


def chain_remarks(incident: GpuIncident, recovery: str | None) -> list[str]:
    """Say what the driver's further Xids add to this one."""
    cancelled = msg(
        "Xid {xid} says that work was cancelled because of Xid {previous}.",
        xid=CANCELLED,
        previous=incident.previous,
    )
    asked = (
        msg("The driver asks for a reboot (Xid 154).")
        if recovery == "reboot"
        else msg("The driver asks for a reset (Xid 154).")
    )
    return [*[cancelled] * bool(incident.previous), *[asked] * bool(recovery)]


def explain_gpu_fault(case: Case) -> Verdict | None:
    if case.gpu_incident:
        return explain_incident(case, case.gpu_incident)
    if not ended_by_itself(case):
        return None
    rows = known_errors_in(case.raised) if case.raised else all_matches(case.last_words)
    known = next((row for row in rows if row.cause == "gpu_fault"), None)
    if not known:
        return None
    return Verdict(
        "gpu_fault",
        "inferred",
        msg(
            "{process} {predicate}",
            process=case.title,
            predicate=known.summary or msg("had an error on its GPU."),
        ),
        advice=[known.advice] if known.advice else [],
        basis=[msg("CUDA reported this error in the process's last output.")],
        missing=[msg("Which GPU: neither the kernel log nor NVML showed an error.")],
        reason=known.reason,
    )


def explain_incident(case: Case, incident: GpuIncident) -> Verdict:
    meaning, sample = incident.meaning, case.member.gpu_sample or case.job.gpu_sample
    if incident.sxid:
        return Verdict(
            "gpu_fault",
            "inferred",
            msg(
                "{process} was stopped by {error} ({label}). {blame}",
                process=case.title,
                error=meaning.text,
                label=incident.label,
                blame=BLAME["hardware"],
            ),
            advice=[meaning.action or ""],
            basis=[msg("The driver logged this error for the switch at {pci}.", pci=incident.pci)],
            missing=[msg("Whether the job's GPUs used the failed part of the switch.")],
            reason=reason_of_xid(None, sxid=incident.sxid),
        )
    known = (each.index for each in (sample.gpus if sample else []) if each.pci == incident.pci)
    index = next(known, None)
    gpu = msg("the GPU at {pci}", pci=incident.pci) if index is None else f"GPU {index}"
    error = meaning.text
    if incident.xid:
        error = msg("{error} (Xid {xid})", error=error, xid=incident.xid)
    rows = all_matches(case.last_words) if meaning.blame == "program" else []
    specific = next((row.advice for row in rows if row.in_kernel), None)
    named = incident.pid and (meaning.one_process or incident.previous)
    recovery = recovery_of(case.member.gpu_incidents, incident.pci)
    subject = msg("this process") if named else msg("the GPU that the process was using")
    return Verdict(
        "gpu_fault",
        "observed" if named and ended_by_itself(case) else "inferred",
        msg(
            "{process} had a fault on {gpu}: {error}. {blame}",
            process=case.title,
            gpu=gpu,
            error=error,
            blame=BLAME[meaning.blame],
        ),
        advice=[advice_for(specific or meaning.action or "", recovery)],
        basis=[
            msg("The driver logged this error for {subject}.", subject=subject)
            if incident.xid
            else msg("NVML showed this error for {subject}.", subject=subject),
            *chain_remarks(incident, recovery),
        ],
        reason=reason_of_xid(incident.xid, incident.lost),
    )


def _incident_behind(case: Case, first: Case) -> GpuIncident | None:
    began = first.time or 0
    from_the_gpu = ended_by_itself(first) and re.search(FROM_THE_GPU, first.last_words)
    # Killing a process that uses a GPU can itself cause an Xid.
    incident = standing_incident(case, began + (_LAG if from_the_gpu else 0), bool(from_the_gpu))
    window = _UNTIL_NOTICED if from_the_gpu else PROMPTLY if first.raised else _UNTIL_STOPPED
    if not incident or began - incident.time > window:
        return None
    is_aftermath = (
        incident.time > began and incident.meaning.one_process and not ended_by_itself(case)
    )
    return None if is_aftermath else incident


def gpus_of(case: Case, when: Callable[[int], str]) -> list[Gpu]:
    """The one on which it held most comes first."""
    member, gpus = case.member, []
    if sample := member.gpu_sample:
        now = (member.exit and member.exit.time) or (member.memory and member.memory.time) or 0
        age = round(max(now - sample.time, 0) / SECOND, 3)
        gpus = [each.replace(age=age, others=_others(case, each)) for each in sample.gpus]
    for incident in member.gpu_incidents:
        pci = gpus[0].pci if incident.sxid and gpus else incident.pci
        if all(each.pci != pci for each in gpus):
            gpus.append(Gpu(None, pci=pci))
        gpu, meaning = next(each for each in gpus if each.pci == pci), incident.meaning
        error = GpuError(
            when(incident.time), incident.xid, meaning.text, meaning.blame, meaning.action
        )
        gpu.errors = [*gpu.errors, error.replace(sxid=incident.sxid)]
        gpu.recovery = recovery_of(member.gpu_incidents, pci)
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
        if any(each.instance is not None for each in gpu.others):  # and in any of its instances
            return None
    else:
        return None
    # A MIG instance's size is not known, but it was nearly full.
    notable = _NOTABLE_SHARE * (gpu.total or gpu.used or 0)
    rivals = [each for each in _others(case, gpu) if (each.used or 0) >= notable]
    if not rivals:
        return None
    holders = listed(
        msg("{process} held {size}", process=_name(each), size=size(each.used or 0))
        for each in rivals[:2]
    )
    if any(each.key.pid == rivals[0].pid for each in case.job.seated(case.member.seat)):
        advice = msg(
            "Do not use the GPU in datasets or collate functions: the process's own worker held "
            "the memory."
        )
    elif rivals[0].rank is not None:
        advice = msg(
            "Give each rank its own GPU: call torch.cuda.set_device(local_rank) first, and pass "
            "map_location to torch.load."
        )
    else:
        advice = msg(
            "Use a free GPU, or stop the other process if it is left over from an earlier run."
        )
    if own:
        return msg("On GPU {index}, {holders}.", index=gpu.index, holders=holders), advice
    return msg(
        "On GPU {index}, which may be its GPU, {holders}.", index=gpu.index, holders=holders
    ), advice


def _others(case: Case, gpu: Gpu) -> list[GpuProcess]:
    own = (case.key.pid, case.job.kernel_pid(case.member))
    others = [each for each in gpu.others if each.pid not in own]
    return [each.replace(rank=_rank_of(case.job, each.pid)) for each in others[:_MAX_OTHERS]]


def _rank_of(job: JobEvidence, pid: int) -> int | None:
    members = (each for each in job.members.values() if pid in (each.key.pid, job.kernel_pid(each)))
    return next((each.seat.values.rank for each in members if each.seat and job.launcher), None)


def _name(process: GpuProcess) -> str:
    if process.rank is not None:
        return msg(
            "{name} ({details})", name=rank_list([process.rank]), details=name_pid(process.pid)
        )
    name, pid = printable(process.name or msg("a process")), name_pid(process.pid)
    if not process.user:
        return msg("{name} ({details})", name=name, details=pid)
    return msg("{name} ({pid}, user {user})", name=name, pid=pid, user=printable(process.user))
