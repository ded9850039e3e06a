"""Diagnoses a job, and falls back on its exit statuses if that raises.

A bug in one rule must not lose the job: it is still answered, announced and stored with its
evidence, which a later release can diagnose from a bundle.
"""

import shlex
from collections import deque

from rankwatch.diagnosis import diagnose
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.identity import finding_id
from rankwatch.model.messages import join, msg, sentence
from rankwatch.model.redaction import without_secrets_of_members
from rankwatch.model.report import (
    SCHEMA,
    CgroupMemory,
    Exit,
    Finding,
    HostMemory,
    Job,
    Memory,
    Placement,
    Report,
)
from rankwatch.model.text import name_pid, program_name, signal_name, timestamp


class DiagnosisFailures:
    """Counts the jobs whose diagnosis has failed, and logs the first exception of each."""

    def __init__(self) -> None:
        self.count = 0
        self._recent: deque[str] = deque(maxlen=4096)

    def note(self, job_id: str) -> None:
        """Call it while the exception is being handled."""
        import logging  # late, since `why` has to start fast

        if job_id not in self._recent:
            self._recent.append(job_id)
            self.count += 1
            logging.getLogger(__name__).exception("cannot diagnose job %s", job_id)


failures = DiagnosisFailures()


def try_diagnose(job: JobEvidence) -> Report | None:
    """Return the job's report, or None if diagnosis raised."""
    try:
        return diagnose(job)
    except Exception:
        failures.note(job.id)
        return None


def report_on(job: JobEvidence) -> Report:
    """Return the job's report. If diagnosis raises, the cause in it is `unknown`."""
    return try_diagnose(job) or undiagnosed_report(job)


def undiagnosed_report(job: JobEvidence) -> Report:
    """Return a report that says only which processes have ended, and with what status."""
    job = without_secrets_of_members(job)
    findings = {member.key: _finding(job, member) for member in job.with_role("launcher", "rank")}
    ends = [
        (member.exit, member.key) for member in (*job.current_ranks, job.launcher_member) if member
    ]
    failed = [(end.time or 0, key) for end, key in ends if end and end.status]
    root = findings[min(failed)[1]] if failed else None
    slot = next((rank.seat for rank in job.current_ranks), None)
    about = Job(
        id=job.id,
        state="failed" if root else "unknown" if job.ended else "running",
        launcher=job.launcher,
        world_size=slot.values.world_size if slot else None,
        user=job.user,
        command=shlex.join(job.script_command) or None,
        program=program_name(job.script_command) or msg("the job"),
        started=timestamp(job.started),
        within=job.within,
        warnings=job.warnings,
        rendezvous=(slot and (slot.values.rendezvous or "").strip(":")) or None,
        slurm_job=job.slurm_job,
        slurm_step=job.slurm_step,
        slurm_array=job.slurm_array,
        pod=job.pod,
        workload=job.workload,
    )
    return Report(SCHEMA, job.node.tier, job.ended, about, None, root, list(findings.values()))


def _finding(job: JobEvidence, member: Member) -> Finding:
    end, slot = member.exit, member.seat
    offset = job.node.clock_offset if member.clock_offset is None else member.clock_offset
    time = timestamp(end.time + offset) if end and end.time else None
    signal = signal_name(end.signal) if end and end.signal else None
    name = msg("rank {rank}", rank=slot.values.rank) if slot else msg("the launcher")
    who = msg("{name} ({details})", name=sentence(name), details=name_pid(member.key.pid))
    if not end:
        state = msg("{process} is running.", process=who)
    elif signal:
        state = msg("{process} was killed by {signal}.", process=who, signal=signal)
    elif end.code is None:
        state = msg("{process} has ended.", process=who)
    else:
        state = msg("{process} exited with status {code}.", process=who, code=end.code)
    return Finding(
        id=finding_id(job.id, member.key),
        host=job.node.host,
        pid=member.key.pid,
        ns_pid=member.process.ns_pid,
        name=name if slot else member.process.comm,
        command=None,
        role=member.role,
        rank=slot.values.rank if slot else None,
        local_rank=slot.values.local_rank if slot else None,
        attempt=slot.attempt if slot else None,
        time=time,
        exit=Exit(end.code, signal, time) if end else None,
        cause="unknown" if end else "running",
        confidence="unknown" if end else "observed",
        caused_by=None,
        summary=join(
            [state, msg("No more is known, since rankwatch's own diagnosis failed on this job.")]
        ),
        advice=[
            msg(
                "Report this bug in rankwatch with the file from `rankwatch bundle --job {job}`, "
                "which holds the job's evidence.",
                job=job.id,
            )
        ],
        basis=[],
        ruled_out=[],
        missing=[
            msg(
                "The root cause: the diagnosis raised an exception. Any process may have failed "
                "first."
            )
        ],
        signal=signal,
        sender=None,
        fault=None,
        memory=Memory(CgroupMemory(), HostMemory()),
        placement=job.record_of(member).placement or Placement(False, None),
    )
