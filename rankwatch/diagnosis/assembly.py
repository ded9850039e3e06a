"""Assembles the report."""

import shlex
from datetime import datetime, timedelta, timezone

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.chain import Chain
from rankwatch.diagnosis.memory_report import describe_memory
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.identity import finding_id
from rankwatch.model.process import SignalSender
from rankwatch.model.report import (
    SCHEMA,
    Ancestor,
    Exit,
    Finding,
    Job,
    JobState,
    Placement,
    Report,
    Sender,
)
from rankwatch.model.text import program_name, signal_name

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def diagnose(job: JobEvidence) -> Report:
    chain = Chain(job)
    findings = [_finding(case, chain) for case in chain.cases]
    return Report(
        schema=SCHEMA,
        tier=job.node.tier,
        final=job.ended,
        job=_job(job, chain),
        subject=None,
        root_cause=findings[chain.cases.index(chain.root)] if chain.root else None,
        findings=findings,
    )


def timestamp(wall_nanoseconds: int) -> str:
    moment = _EPOCH + timedelta(microseconds=wall_nanoseconds // 1000)
    return moment.isoformat(timespec="microseconds")


def _job(job: JobEvidence, chain: Chain) -> Job:
    ranks = [each for each in job.with_role("rank") if each.seat]
    launcher = job.launcher_member
    commands = [each.command for each in ranks]
    if launcher and (job.launcher_owns_job or not launcher.process.is_shell):
        commands.insert(0, launcher.command)
    elif not job.launcher:
        commands = [each.command for each in job.with_role("wrapper")] + commands
    command = next(filter(None, commands), [])
    return Job(
        id=job.id,
        state=_state(job, chain),
        launcher=job.launcher,
        world_size=ranks[-1].seat.values.world_size if ranks and ranks[-1].seat else None,
        user=job.user_name(job.uid),
        command=shlex.join(command) or None,
        program=program_name(ranks[0].command if ranks else command) or "the job",
        started=timestamp(job.started),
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


def _finding(case: Case, chain: Chain) -> Finding:
    job, member, seat, verdict = case.job, case.member, case.member.seat, case.verdict
    assert verdict
    offset = job.node.clock_offset if member.clock_offset is None else member.clock_offset

    def when(time: int | None) -> str | None:
        return None if time is None else timestamp(time + offset)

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
        time=when(case.time),
        exit=Exit(case.exit_code, exit_signal, when(member.exit.time)) if member.exit else None,
        caused_by=finding_id(job.id, case.follows.key) if case.follows else None,
        signal=signal_name(case.trigger.number) if case.trigger else exit_signal,
        sender=_sender(job, sender) if sender else None,
        memory=describe_memory(case),
        placement=Placement(False, "ranks are measured in the cgroup where they start"),
        workers=sum(each.member.alive for each in workers) if member.role == "rank" else 0,
        **vars(verdict),
    )


def _sender(job: JobEvidence, sender: SignalSender) -> Sender:
    process = sender.process
    parts = (sender.cgroup or "").split("/")
    return Sender(
        pid=process.key.pid or None,
        uid=process.uid,
        user=job.user_name(process.uid),
        comm=process.comm or None,
        exe=sender.exe,
        cmdline=shlex.join(sender.command) or None,
        unit=next(
            (part for part in reversed(parts) if part.endswith((".service", ".scope"))), None
        ),
        ancestors=[Ancestor(each.key.pid or None, each.comm) for each in sender.ancestors],
    )
