"""What `run` can do with its command's exit status alone."""

import contextlib
import os

from rankwatch.model.errors import RankwatchError
from rankwatch.model.evidence import JobEvidence, Member, RankSlot
from rankwatch.model.identity import job_id
from rankwatch.model.masking import mask_command
from rankwatch.model.process import CLOCK_TICK, Process, ProcessExit, ProcessKey
from rankwatch.model.report import Report
from rankwatch.model.signature import command_signature
from rankwatch.query.recovery import abandoned_job
from rankwatch.query.safe_diagnosis import report_on
from rankwatch.query.snapshot import snapshot
from rankwatch.sources import proc
from rankwatch.sources.node import this_node
from rankwatch.store import Store, state_folder
from rankwatch.tracking.launchers import JOB_OF_ONE


def report_from_status(
    pid: int, command: list[str], status: int, ended: int, problem: str | None
) -> Report:
    node = this_node(None, problem)
    found = proc.stat(pid)
    key = found.key if found else ProcessKey(pid, ended // CLOCK_TICK)
    uid, name = os.getuid(), os.path.basename(command[0])
    member = Member(
        Process(key, uid, name, name, ns_pid=pid),
        "rank",
        RankSlot(JOB_OF_ONE, 0, key),
        mask_command(command),
        exit=ProcessExit(ended, status),
    )
    job = JobEvidence(
        id=job_id(node, None, key, uid),
        node=node,
        uid=uid,
        launcher=None,
        started=node.start_of(key),
        members={key: member},
        user_names={uid: proc.user_name(uid)},
        ended=True,
    )
    return report_on(job)


def note_end_in_store(engine: int, pid: int, status: int, ended: int) -> None:
    """Or a job that outlived its engine would look as if it had been killed with it."""
    with (
        contextlib.suppress(RankwatchError),
        contextlib.closing(Store(state_folder(), create=True)) as store,
    ):
        for stored in store.unfinished(None):
            job = abandoned_job(store, stored.report.job.id, {pid: ProcessExit(ended, status)})
            if not job or job.node.watcher.pid != engine:
                continue
            current = snapshot(job)
            store.save(
                current, job.to_dict(messages=True), current.processes, command_signature(job)
            )
