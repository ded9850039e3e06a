"""`rankwatch slurm-epilog`: gives a failed job's verdict to its output and to `sacct`.

It runs as root on each of the job's nodes. The output file is where they meet: a node writes only
if its verdict tells more than the one that is there, as an OOM kill does beside a lost peer.
"""

import contextlib
import fcntl
import os
import pwd
import re
import stat
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator

from rankwatch.client.node import NodeClient
from rankwatch.model.causes import cause_info
from rankwatch.model.errors import BadRequest, NotFound
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.model.text import printable
from rankwatch.render.answer import render_answer
from rankwatch.sources.node import host_name

# The most telling last. Other nodes read them back, so they are never translated.
_HEADINGS = ("had a secondary error", "was stopped", "failed")
_HEADING = "\n--- rankwatch: job {} {} on {} ---\n"
_SEARCHED = 1 << 20
_WAIT = 4.0
_COMMAND_DEADLINE = 10.0
_COMMENT = 240
_RETRY_AFTER = (0, 1, 2, 4, 4)


def epilog(_: Namespace) -> None:
    number, uid = (os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_JOB_UID"))
    if not (number.isdigit() and uid.isdigit()):
        raise BadRequest(
            msg("slurm-epilog is for Slurm's Epilog, which sets SLURM_JOB_ID and _UID")
        )
    # As the user, since anyone's job can claim that id in its variables.
    with _as_user(int(uid)), contextlib.suppress(NotFound):
        report = NodeClient().why(job=number, wait=_WAIT)
        if not report.root_cause or number not in report.job.names:
            return
        rank = _rank_of(report)
        with _locked_output(_output_of(number)) as output:
            if output is not None and _told_before(output, number) >= rank:
                return
            if output is not None:
                heading = _HEADING.format(number, _HEADINGS[rank], printable(host_name()))
                os.write(output, f"{heading}{render_answer(report)}\n".encode())
            # With no file to meet in, only the node that holds the cause speaks.
            if output is not None or rank or not _spans_nodes(report):
                with _as_user(0):
                    _comment(report.job.slurm_array or number, report.root_cause.summary)


def _rank_of(report: Report) -> int:
    assert report.root_cause
    info = cause_info(report.root_cause.cause)
    is_vague = report.root_cause.reason in ("slurm.unstated", "slurm.task_failure")
    if info.lacked_a_peer or info.family == "consequence" or is_vague:
        return 0
    return 1 if info.family == "stop" else 2


def _spans_nodes(report: Report) -> bool:
    ranks = {finding.rank for finding in report.findings if finding.role == "rank"}
    return len(ranks) < (report.job.world_size or 0)


def _output_of(number: str) -> str | None:
    """Return where the batch script's errors go. Slurm has put its patterns in."""
    listed = _slurm("scontrol", "show", "job", number)
    # The id of an array's last task also lists the others.
    own = next((each for each in listed.split("\n\n") if each.startswith(f"JobId={number} ")), "")
    found = re.search(r"(?m)^ +StdErr=(/.*)$", own)
    return found[1] if found else None


@contextlib.contextmanager
def _locked_output(path: str | None) -> Iterator[int | None]:
    """Yield its descriptor, if it is a plain file that exists and that the user may write."""
    with contextlib.ExitStack() as held:
        output = None
        with contextlib.suppress(OSError):
            opened = os.open(path or "", os.O_RDWR | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
            held.callback(os.close, opened)
            if stat.S_ISREG(os.fstat(opened).st_mode):
                output = opened
                fcntl.flock(opened, fcntl.LOCK_EX)
        yield output


def _told_before(output: int, number: str) -> int:
    """Return the rank of the verdict with which the file ends, or -1."""
    end = os.pread(output, _SEARCHED, max(os.fstat(output).st_size - _SEARCHED, 0))
    # A requeued job that appends has written its own lines since the last verdict.
    last = b"\n".join(end.split(b"\n")[-40:]).decode(errors="replace")
    starts = (_HEADING.format(number, each, "\0").partition("\0")[0] for each in _HEADINGS)
    return max((rank for rank, start in enumerate(starts) if start in f"\n{last}"), default=-1)


def _comment(job: str, summary: str) -> None:
    # sacctmgr takes quotes apart, and `sacct -P` divides its columns with a bar.
    text = re.sub(r"""["'`\\|]""", "", printable(f"{host_name()}: {summary}"))[:_COMMENT]
    modify = ["modify", "job", "where", f"jobid={job}", "set", f"AdminComment={text}"]
    # A short job reaches the accounting only some seconds after its end.
    for pause in _RETRY_AFTER:
        time.sleep(pause)
        if "Modified" in _slurm("sacctmgr", "-i", *modify):
            return
        if "accounting_storage/slurmdbd" not in _slurm("scontrol", "show", "config"):
            return


def _slurm(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_COMMAND_DEADLINE)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)


@contextlib.contextmanager
def _as_user(uid: int) -> Iterator[None]:
    """Change only the effective ids, so that the user can neither signal nor trace this."""
    before = os.geteuid(), os.getegid(), os.getgroups()

    def become(user: int, group: int, groups: list[int]) -> None:
        if os.getuid() == 0:
            os.seteuid(0)
            os.setgroups(groups)
            os.setegid(group)
            os.seteuid(user)

    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        raise BadRequest(msg("this node does not know uid {uid}", uid=uid)) from None
    become(uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid))
    try:
        yield
    finally:
        become(*before)
