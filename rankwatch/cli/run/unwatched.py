"""The report that can be made from a command's exit status alone."""

import os

from rankwatch.diagnosis import diagnose
from rankwatch.model.evidence import JobEvidence, Member, Seat
from rankwatch.model.identity import job_id
from rankwatch.model.masking import mask_command
from rankwatch.model.process import CLOCK_TICK, Process, ProcessExit, ProcessKey
from rankwatch.model.report import Report
from rankwatch.sources import proc
from rankwatch.sources.node import this_node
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
        Seat(JOB_OF_ONE, 0, key),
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
    return diagnose(job)
