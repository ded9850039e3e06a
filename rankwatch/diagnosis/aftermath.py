"""What a failed job leaves: a core, a half-written checkpoint, processes and files."""

import os
import re

from rankwatch.diagnosis.activity import activity_of
from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.memory.story import WEIGHTS
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.report import Checkpoint, Leftovers, Orphan
from rankwatch.model.text import is_library, printable

_COLLECTORS = {"systemd-coredump": "coredumpctl info {pid}", "apport": "/var/crash (apport)"}
_CHECKPOINT = re.compile(r"model|weights|checkpoint|ckpt|optim|\.(safetensors|distcp)", re.I)


def core_of(case: Case) -> str | None:
    """Its path, with * for what only the kernel knew; or how to get it from its collector."""
    core, process = case.member.core, case.member.process
    if not core:
        return None
    kernel_pid = process.kernel_pid or process.key.pid
    if core.pattern.startswith(("|", "@")):
        collector = os.path.basename(core.pattern.lstrip("|@ ").partition(" ")[0])
        return _COLLECTORS.get(collector, "handed to {name}").format(pid=kernel_pid, name=collector)
    thread = case.fatal and case.fatal.thread_name
    values = {
        "%": "%",
        "p": process.ns_pid,
        "P": kernel_pid,
        "u": process.uid,
        "s": case.exit_signal,
        "e": thread and thread.replace("/", "!"),
    }
    name = re.sub("%(.?)", lambda code: str(values.get(code[1]) or "*"), core.pattern)
    if core.appends_pid and "%p" not in core.pattern:
        name += f".{process.ns_pid}"
    return os.path.join(core.folder or "", name)


def unfinished_checkpoint(cases: list[Case]) -> Checkpoint | None:
    """Of any rank, since one that is stopped while it saves leaves the same."""
    unnamed = None
    for case in cases:
        seat = case.member.seat
        if not case.failed or not seat or case.attempt != case.job.attempt:
            continue
        rank = seat.values.rank if case.job.launcher else None
        written = [
            (each.path, each.size) for each in case.member.open_files if each.access == "writing"
        ]
        if case.verdict and case.verdict.cause == "disk_full":
            places = (each.place for each in case.job.record_of(case.member).refusals)
            written += [(each.path, each.size) for each in places if each]
        activity = activity_of(case)
        saving = activity.phase and activity.phase.name == "saving" and not activity.stack_age
        for path, size in written:
            if WEIGHTS.search(path) and (saving or _CHECKPOINT.search(path)):
                return Checkpoint(path, size, rank)
        # The user's own function can raise before it has written anything.
        if (
            activity.phase
            and saving
            and (not case.raised or is_library(activity.stack[activity.phase.frame].file))
        ):
            unnamed = unnamed or Checkpoint(None, None, rank)
    return unnamed


def leftovers_of(job: JobEvidence) -> Leftovers | None:
    ended = {each.seat.first for each in job.with_role("rank") if each.seat and not each.alive}
    wrappers = {each.key for each in job.with_role("wrapper")}
    orphans = [
        _orphan(each, each.seat.values.rank)
        for each in job.with_role("worker")
        if each.alive and each.seat and each.seat.first in ended and not each.doomed_at
        if each.parent not in wrappers
        # It cleans up after the others, and then leaves.
        if "multiprocessing.resource_tracker" not in " ".join(each.command)
    ]
    return Leftovers(orphans, job.left_files) if orphans or job.left_files else None


def _orphan(worker: Member, rank: int) -> Orphan:
    orphan = Orphan(worker.key.pid, printable(worker.process.comm), rank)
    if worker.gpu_sample:
        gpus = worker.gpu_sample.gpus
        orphan.gpu, orphan.gpu_memory = gpus[0].index, sum(each.own or 0 for each in gpus) or None
    return orphan
