"""Assembles the report: the findings, what the job left behind, and whether it died so before."""

import os
import re
import shlex

from rankwatch.diagnosis.activity import activity_of
from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.hangs.counts import collectives_of
from rankwatch.diagnosis.memory.figures import describe_memory
from rankwatch.diagnosis.memory.patterns import WEIGHTS
from rankwatch.diagnosis.other_errors import past_failures
from rankwatch.diagnosis.raised import first_in_chain
from rankwatch.diagnosis.retry import with_retry_advice
from rankwatch.diagnosis.root_cause import Chain
from rankwatch.diagnosis.rules.gpu import gpus_of
from rankwatch.diagnosis.rules.link_flaps import link_flaps
from rankwatch.diagnosis.slow.profiles import pace_of, slow_of
from rankwatch.model.causes import cause_info
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.identity import finding_id
from rankwatch.model.last_moments import Traceback
from rankwatch.model.lookup import MAX_PAST_DEATHS, REGISTERED
from rankwatch.model.messages import msg
from rankwatch.model.process import SECOND, SignalSender
from rankwatch.model.redaction import without_secrets_of_members
from rankwatch.model.report import (
    SCHEMA,
    Ancestor,
    Cause,
    Checkpoint,
    Exit,
    Finding,
    Job,
    JobState,
    Leftovers,
    Orphan,
    Placement,
    PythonException,
    Recurrence,
    Report,
    Sender,
)
from rankwatch.model.text import (
    duration,
    is_library,
    printable,
    program_name,
    signal_name,
    timestamp,
    unit_of,
)

_COLLECTORS = {"systemd-coredump": "coredumpctl info {pid}", "apport": "/var/crash (apport)"}
_CHECKPOINT = re.compile(r"model|weights|checkpoint|ckpt|optim|\.(safetensors|distcp)", re.I)

_ABOUT = 0.25
_ABOUT_THE_STEP = 0.05


# Samples in a history. Those of the other ranks share a budget, so that a report stays small.
_POINTS = 64
_POINTS_OF_ALL_RANKS = 256
_FEWEST_POINTS = 8
_FINDINGS_IN_FULL = 4
# The process that starts their ranks is a helper, whose command the user never typed.
_PROXIED = ("mpiexec", "ray")


def core_of(case: Case) -> str | None:
    """Its path, with * for what only the kernel knew; or how to get it from its collector."""
    core, process = case.member.core, case.member.process
    if not core:
        return None
    kernel_pid = process.kernel_pid or process.key.pid
    if core.pattern.startswith(("|", "@")):
        collector = os.path.basename(core.pattern.lstrip("|@ ").partition(" ")[0])
        if collector in _COLLECTORS:
            return _COLLECTORS[collector].format(pid=kernel_pid)
        return msg("sent to {program}", program=collector)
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
        slot = case.member.seat
        if not case.failed or not slot or case.attempt != case.job.attempt:
            continue
        rank = slot.values.rank if case.job.launcher else None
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


def find_recurrence(
    job: JobEvidence, cause: Cause, seconds: float, step: int | None
) -> Recurrence | None:
    earlier = [each for each in job.earlier_deaths if each.cause == cause]
    if cause_info(cause).is_vague:
        earlier = [each for each in earlier if step and each.step == step]
    if not earlier or cause == "interrupted":
        return None
    times = [*(each.seconds for each in earlier), round(seconds, 3)]
    steps = [*(each.step for each in earlier), step]
    typical = sorted(times)[len(times) // 2]
    if step and all(each == step for each in steps):
        when = msg("always at step {step}", step=f"{step:,}")
    elif step and all(each and abs(each - step) <= _ABOUT_THE_STEP * step for each in steps):
        when = msg("always near step {step}", step=f"{step:,}")
    elif all(abs(each - typical) <= _ABOUT * typical for each in times):
        when = msg("each time about {duration} after the start", duration=duration(typical))
    else:
        least, most = duration(min(times)), duration(max(times))
        when = msg("from {shortest} to {longest} after the start", shortest=least, longest=most)
    if len(job.earlier_deaths) >= MAX_PAST_DEATHS:
        summary = msg(
            "This command has died this way at least {count} times, {when}.",
            count=len(times),
            when=when,
        )
    else:
        summary = msg(
            "This command has died this way {count} times, {when}.", count=len(times), when=when
        )
    return Recurrence(len(times), times, summary, steps)


def diagnose(job: JobEvidence) -> Report:
    chain = Chain(without_secrets_of_members(job))
    job = chain.job
    own_causes = [case for case in chain.cases if case.failed and not case.follows]
    ranks = [case for case in chain.cases if case.member.role == "rank"]
    in_full = [chain.root, *(own_causes or ranks[:1])[:_FINDINGS_IN_FULL]]
    findings = [_finding(case, chain, case in in_full) for case in chain.cases]
    report = Report(
        schema=SCHEMA,
        tier=job.node.tier,
        final=job.ended,
        job=_job(job, chain),
        subject=None,
        root_cause=findings[chain.cases.index(chain.root)] if chain.root else None,
        findings=findings,
    )
    return with_retry_advice(report)


def _job(job: JobEvidence, chain: Chain) -> Job:
    ranks = [each for each in job.with_role("rank") if each.seat]
    launcher = job.launcher_member
    commands = [each.command for each in ranks]
    if (
        launcher
        and job.launcher not in _PROXIED
        and (job.launcher_owns_job or not launcher.process.is_shell)
    ):
        commands.insert(0, launcher.command)
    elif not job.launcher:
        commands = [each.command for each in job.with_role("wrapper")] + commands
    command = next(filter(None, commands), [])
    values = ranks[-1].seat.values if ranks and ranks[-1].seat else None
    return Job(
        id=job.id,
        state=_state(job, chain),
        launcher=job.launcher,
        world_size=values.world_size if values else None,
        user=job.user,
        command=shlex.join(command) or None,
        program=program_name(job.script_command or command) or msg("the job"),
        started=timestamp(job.started),
        within=job.within,
        stall=chain.stall if chain.stall and chain.stall.cause else None,
        waiting=chain.stall if chain.stall and not chain.stall.cause else None,
        gpu_note=job.gpu_note,
        warnings=job.warnings,
        unfinished_checkpoint=unfinished_checkpoint(chain.cases),
        leftovers=leftovers_of(job),
        rendezvous=(values and (values.rendezvous or "").strip(":")) or None,
        slurm_job=job.slurm_job,
        slurm_step=job.slurm_step,
        slurm_array=job.slurm_array,
        pod=job.pod,
        workload=job.workload,
        name=values.rendezvous if values and job.launcher == REGISTERED else None,
        other_error=chain.other_error,
        past_failures=past_failures(chain),
        link_flaps=link_flaps(job),
        slow=slow_of(job),
        pace=pace_of(job),
    )


def _state(job: JobEvidence, chain: Chain) -> JobState:
    if chain.root:
        return "failed"
    if not job.ended:
        return "running"
    unseen = any(
        case.member.role == "rank" and case.verdict and case.verdict.cause == "unknown"
        for case in chain.cases
        if case.attempt == job.attempt
    )
    return "unknown" if unseen else "completed"


def _finding(case: Case, chain: Chain, in_full: bool) -> Finding:
    job, member, slot, verdict = case.job, case.member, case.member.seat, case.verdict
    assert verdict
    offset = job.node.clock_offset if member.clock_offset is None else member.clock_offset

    def when(time: int) -> str:
        return timestamp(time + offset)

    points = min(max(_POINTS_OF_ALL_RANKS // len(chain.cases), _FEWEST_POINTS), _POINTS)
    activity, recurrence = activity_of(case), None
    if not in_full:
        del activity.threads[1:]
    if case is chain.root and case.time:
        seconds = (case.time + offset - job.started) / SECOND
        step = activity.step.number if activity.step else None
        recurrence = find_recurrence(job, verdict.cause, seconds, step)
    end, collectives = member.exit, collectives_of(member.heartbeat, when)
    exit_signal = signal_name(case.exit_signal) if case.exit_signal else None
    sender = case.trigger.sender if case.trigger else None
    rank = slot.values.rank if slot and not (case.is_helper and job.launcher) else None
    silence = job.silences.get(case.attempt or 0)
    view = silence.views.get(case.key) if silence and case.stood_at else None
    workers = [each for each in chain.family(case) if each.member.role == "worker"]
    return Finding(
        id=finding_id(job.id, case.key),
        host=job.node.host,
        pid=case.key.pid,
        ns_pid=member.process.ns_pid,
        name=case.short_name,
        command=(shlex.join(member.command) or None) if member.process.uid == job.uid else None,
        role="worker" if member.role == "wrapper" else member.role,
        rank=rank if case.named_rank is None else case.named_rank,
        local_rank=slot.values.local_rank if slot and rank is not None else None,
        attempt=case.attempt,
        time=when(case.time) if case.time else None,
        exit=Exit(end.code, exit_signal, when(end.time) if end.time else None) if end else None,
        caused_by=finding_id(job.id, case.follows.key) if case.follows else None,
        signal=signal_name(case.trigger.number) if case.trigger else exit_signal,
        sender=_sender(job, sender) if sender else None,
        memory=describe_memory(case, when, _POINTS if in_full else points, in_full),
        recurrence=recurrence,
        placement=job.record_of(member).placement
        or Placement(False, None if slot else msg("it is the launcher")),
        workers=sum(each.member.alive for each in workers) if member.role == "rank" else 0,
        exception=_exception(case.raised),
        wrapped_exception=_exception(case.raised and first_in_chain(case.raised)),
        output=member.output.lines if member.output else None,
        core=core_of(case),
        gpus=gpus_of(case, when),
        collective=collectives[-1] if collectives else None,
        communicators=collectives,
        stuck_worker=view.stuck_worker if view else None,
        **vars(activity),
        **vars(verdict),
    )


def _exception(raised: Traceback | None) -> PythonException | None:
    return PythonException(raised.type, raised.message) if raised else None


def _sender(job: JobEvidence, sender: SignalSender) -> Sender:
    process = sender.process
    return Sender(
        pid=process.key.pid or None,
        uid=process.uid,
        user=job.user_name(process.uid),
        comm=process.comm or None,
        exe=sender.exe,
        cmdline=shlex.join(sender.command) or None,
        unit=unit_of(sender.cgroup),
        ancestors=[Ancestor(each.key.pid or None, each.comm) for each in sender.ancestors],
    )
