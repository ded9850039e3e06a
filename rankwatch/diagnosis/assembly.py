"""Assembles the report."""

import shlex

from rankwatch.diagnosis.activity import activity_of
from rankwatch.diagnosis.aftermath import core_of, leftovers_of, unfinished_checkpoint
from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.chain import Chain
from rankwatch.diagnosis.gpu_state import gpus_of
from rankwatch.diagnosis.hangs.counts import collectives_of
from rankwatch.diagnosis.indexed import IndexedJob
from rankwatch.diagnosis.memory.figures import describe_memory
from rankwatch.diagnosis.recurrence import find_recurrence
from rankwatch.diagnosis.retrying import with_retry_advice
from rankwatch.model.discretion import without_secrets_of_members
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.identity import finding_id
from rankwatch.model.lookup import REGISTERED
from rankwatch.model.process import SECOND, SignalSender
from rankwatch.model.report import (
    SCHEMA,
    Ancestor,
    Exit,
    Finding,
    Job,
    JobState,
    Placement,
    PythonException,
    Report,
    Sender,
)
from rankwatch.model.text import program_name, signal_name, timestamp, unit_of

# Samples in a history. Those of the other ranks share a budget, so that a report stays small.
_POINTS = 64
_POINTS_OF_ALL_RANKS = 256
_FEWEST_POINTS = 8
_FINDINGS_IN_FULL = 4
# The process that starts their ranks is a helper, whose command the user never typed.
_PROXIED = ("mpiexec", "ray")


def diagnose(job: JobEvidence) -> Report:
    job = IndexedJob.of(without_secrets_of_members(job))
    chain = Chain(job)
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
        user=job.user_name(job.uid),
        command=shlex.join(command) or None,
        program=program_name(job.script_command or command) or "the job",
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
        name=values.rendezvous if values and job.launcher == REGISTERED else None,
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
    job, member, seat, verdict = case.job, case.member, case.member.seat, case.verdict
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
    workers = [each for each in chain.family(case) if each.member.role == "worker"]
    return Finding(
        id=finding_id(job.id, case.key),
        host=job.node.host,
        pid=case.key.pid,
        ns_pid=member.process.ns_pid,
        name=case.short_name,
        command=(shlex.join(member.command) or None) if member.process.uid == job.uid else None,
        role="worker" if member.role == "wrapper" else member.role,
        rank=seat.values.rank if seat else None,
        local_rank=seat.values.local_rank if seat else None,
        attempt=case.attempt,
        time=when(case.time) if case.time else None,
        exit=Exit(end.code, exit_signal, when(end.time) if end.time else None) if end else None,
        caused_by=finding_id(job.id, case.follows.key) if case.follows else None,
        signal=signal_name(case.trigger.number) if case.trigger else exit_signal,
        sender=_sender(job, sender) if sender else None,
        memory=describe_memory(case, when, _POINTS if in_full else points, in_full),
        recurrence=recurrence,
        placement=job.record_of(member).placement
        or Placement(False, None if seat else "it is the launcher"),
        workers=sum(each.member.alive for each in workers) if member.role == "rank" else 0,
        exception=PythonException(case.raised.type, case.raised.message) if case.raised else None,
        output=member.output.lines if member.output else None,
        core=core_of(case),
        gpus=gpus_of(case, when),
        collective=collectives[-1] if collectives else None,
        communicators=collectives,
        **vars(activity),
        **vars(verdict),
    )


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
