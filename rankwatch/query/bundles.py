"""Makes a job's evidence fit to leave the node, and diagnoses it again where it arrives."""

import os
import time

from rankwatch import __version__
from rankwatch.diagnosis import diagnose
from rankwatch.diagnosis.rules.signals import is_manager
from rankwatch.model.bundle import ALSO_OF_ROOT, FORMAT, HOLDS, VERSION, Bundle
from rankwatch.model.errors import NotFound, Unreachable
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.lookup import Caller
from rankwatch.model.memory import MemoryHolders, is_within
from rankwatch.model.messages import msg
from rankwatch.model.oom_daemons import memory_watchdog
from rankwatch.model.process import Process, ProcessKey, Signal, SignalSender
from rankwatch.model.record import Malformed
from rankwatch.model.redaction import without_secrets_of_members
from rankwatch.model.report import Report
from rankwatch.model.text import timestamp
from rankwatch.query.recovery import abandoned_job
from rankwatch.query.reports import as_seen_by
from rankwatch.query.safe_diagnosis import report_on
from rankwatch.store import Store


def make_bundle(job: JobEvidence, subject: str | None) -> Bundle:
    """Bundle what the job's owner may see, also when root asks: it is made to be passed on."""
    evidence = _without_other_users(without_secrets_of_members(job))
    now, verdict = timestamp(time.time_ns()), verdict_of(report_on(evidence))
    holds = HOLDS + [ALSO_OF_ROOT] * (job.uid == 0 and _has_other_users(job))
    return Bundle(FORMAT, VERSION, __version__, now, holds, subject, verdict, evidence)


def verdict_of(report: Report) -> str | None:
    told = report.root_cause or report.job.stall or report.job.slow
    return told.summary if told else None


def diagnose_bundle(bundle: Bundle) -> Report:
    report = diagnose(bundle.evidence)
    subject = report.finding(bundle.subject)
    owner = Caller(bundle.evidence.uid, 0, None)
    return as_seen_by(owner, report.replace(subject=subject.id if subject else None))


def _has_other_users(job: JobEvidence) -> bool:
    return any(member.process.uid != job.uid for member in job.members.values())


def _without_other_users(job: JobEvidence) -> JobEvidence:
    def with_senders(member: Member) -> Member:
        return member.replace(signals=[_signal(job, sent) for sent in member.signals])

    own_cgroups = set(_cgroups_of(job))
    return job.replace(
        members={key: with_senders(member) for key, member in job.members.items()},
        helpers=[with_senders(helper) for helper in job.helpers],
        ancestors=[_process(job, ancestor) for ancestor in job.ancestors],
        run_root=job.run_root and _process(job, job.run_root),
        censuses=[_memory_holders(job, holders, own_cgroups) for holders in job.censuses],
    )


def _process(job: JobEvidence, process: Process) -> Process:
    if job.is_owners(process) or process.key in job.members:
        return process
    # Diagnosis tells the watcher by its start time.
    key = process.key if process.key == job.node.watcher else ProcessKey(process.key.pid, 0)
    return Process(key, process.uid, process.comm, program="")


def _signal(job: JobEvidence, signal: Signal) -> Signal:
    sender = signal.sender
    if not sender:
        return signal
    if job.is_owners(sender.process):
        ancestors = [_process(job, ancestor) for ancestor in sender.ancestors]
        return signal.replace(sender=sender.replace(ancestors=ancestors))
    process = _process(job, sender.process).replace(program=_telling_program(sender))
    # These show that the job itself had it sent, as through sudo.
    ancestors = [ancestor for ancestor in sender.ancestors if ancestor.key in job.members]
    return signal.replace(sender=SignalSender(process, ancestors=ancestors))


def _telling_program(sender: SignalSender) -> str:
    """Return the executable's name only where the verdict depends on it, and tells it anyway."""
    process = sender.process
    if watchdog := memory_watchdog(sender):
        return watchdog.name
    is_telling = is_manager(process) or process.is_shell or process.program == "timeout"
    return process.program if is_telling else ""


def _memory_holders(
    job: JobEvidence, holders: MemoryHolders, own_cgroups: set[str]
) -> MemoryHolders:
    """Hide other users' cgroups, except for which of the job's own limits they are under."""

    def shared_with_the_job(cgroup: str | None) -> str:
        while cgroup and cgroup.strip("/") and not any(is_within(o, cgroup) for o in own_cgroups):
            cgroup = os.path.dirname(cgroup)
        return cgroup or "/"

    neighbours = [
        neighbour
        if job.is_owners(neighbour.process)
        else neighbour.replace(
            process=_process(job, neighbour.process), cgroup=shared_with_the_job(neighbour.cgroup)
        )
        for neighbour in holders.neighbours
    ]
    return holders.replace(neighbours=neighbours)


def _cgroups_of(job: JobEvidence) -> list[str]:
    paths: list[str | None] = []
    for member in job.members.values():
        around, counted = member.surroundings, member.exit and member.exit.counted_kill
        paths += (
            [group.path for group in (around.cgroup, *around.limits) if group] if around else []
        )
        paths += [kill.limit_cgroup for kill in (member.oom_kill, member.oom_log, counted) if kill]
    return [path for path in paths if path]


def from_store(store: Store | None, answer: Report) -> Bundle:
    """Return the bundle of the stored job that `answer` is about."""
    stored = store.evidence(answer.job.id) if store else None
    if not store or stored is None:
        raise NotFound(msg("the evidence of job {job} is no longer kept", job=answer.job.id))
    try:
        job = JobEvidence.from_dict(stored)
    except Malformed as error:
        raise Unreachable(
            msg(
                "job {job} in {path} cannot be read: {reason}",
                job=answer.job.id,
                path=store.path,
                reason=error,
            )
        ) from None
    if not job.ended:
        job = abandoned_job(store, job.id) or job
    return make_bundle(job, answer.subject)
