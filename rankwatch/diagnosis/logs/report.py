"""The report on a failure that nothing watched."""

import re
import shlex
from signal import SIGABRT

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.logs import kernel
from rankwatch.diagnosis.logs.clock import same_host
from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.errors import nature_of
from rankwatch.diagnosis.logs.gpu_faults import gpus_to_recover, xid_remarks
from rankwatch.diagnosis.logs.kernel import KernelAccount
from rankwatch.diagnosis.logs.kills import find_oom_kill
from rankwatch.diagnosis.logs.root_cause import Failure, lists_every_member, short_name
from rankwatch.diagnosis.logs.verdicts import explain_other, explain_root
from rankwatch.diagnosis.retry import with_retry_advice
from rankwatch.model.causes import cause_info
from rankwatch.model.identity import digest
from rankwatch.model.logs import Traces, quotation
from rankwatch.model.messages import join, msg
from rankwatch.model.process import SECOND
from rankwatch.model.report import (
    SCHEMA,
    CgroupMemory,
    Exit,
    Finding,
    Frame,
    HostMemory,
    Job,
    Memory,
    Placement,
    Report,
)
from rankwatch.model.text import headline, rank_list, sentence, signal_name, timestamp

_NEXT_TIME = msg("To record this next time, use `rankwatch run`. As root, it sees more.")
_LISTED = 40
_OUTPUT_LINES = 3
_OUTPUT_WITHIN = 2000
_NO_WORDS = re.compile(r"\W*$|.*(?:distributed[./]elastic|\.py FAILED$)|Failures:|\s*<NO_OTHER")


def report_from_log(failure: Failure, traces: Traces) -> Report:
    root = failure.root
    last = failure.episode.endings[-1]
    job_id = digest("log", last.text, failure.pids, failure.stamp and failure.stamp.utc)
    first = _root_finding(failure, traces, digest(job_id, 0))
    findings = [first]
    for death in sorted(failure.deaths, key=lambda each: each.position):
        if death is not root:
            verdict = explain_other(failure, death)
            finding = _finding(failure, death, verdict, digest(job_id, len(findings)))
            info = cause_info(verdict.cause)
            if info.family == "consequence" or info.lacked_a_peer:
                finding = finding.replace(caused_by=first.id, advice=[], missing=[])
            findings.append(finding)
    launcher = failure.launcher
    job = Job(
        id=job_id,
        state="failed",
        launcher={"torchrun": launcher, "subprocess": None, None: None}.get(launcher, "generic"),
        world_size=None,
        user=None,
        command=shlex.join(failure.command) or None,
        program=failure.program or msg("the job"),
        started=None,
    )
    return with_retry_advice(Report(SCHEMA, None, True, job, first.id, first, findings))


def _root_finding(failure: Failure, traces: Traces, finding_id: str) -> Finding:
    root = failure.root
    oom_kill = find_oom_kill(failure, traces)
    trap = kernel.account_of(failure, traces, "trap")
    trap = trap if trap and trap.signal == root.signal else None
    account = oom_kill or trap
    if account and account.pid in failure.suspects and not root.pid:
        _identify(failure, account)
    verdict = explain_root(failure, traces, oom_kill, trap)
    if verdict.cause == "scheduler" and root.is_a_task:
        root.rank = None  # it ended them all
    remarks = [] if verdict.cause == "scheduler" and root.nature else _remarks(failure)
    verdict = verdict.replace(basis=verdict.basis + remarks, missing=[*verdict.missing])
    if verdict.cause != "gpu_fault":
        verdict.basis += xid_remarks(failure, traces)
    if (
        root.pid is None is root.rank
        and root.local_rank is None
        and failure.launcher == "deepspeed"
    ):
        verdict.missing.append(
            msg(
                "Which rank failed: deepspeed's --local_rank only shows the last rank that it "
                "started."
            )
        )
    if verdict.missing and root.nature != "timeout":
        verdict.missing = [*verdict.missing[:-1], join([verdict.missing[-1], _NEXT_TIME])]
    if _may_be_a_victim(failure):
        doubt = msg("Another rank may have failed first: the log lacks the ranks' own output.")
        verdict.summary = join([verdict.summary, doubt])
        verdict.advice = [
            msg("Pass the job's whole output to --log. The error is above these lines.")
        ]
    if root.nature in ("timeout", "lost_peer"):
        verdict.advice = _on_a_quiet_file(failure) + verdict.advice
    if failure.episode.went_on:
        went_on = msg("The log shows more progress after this failure, which is its last.")
        verdict.summary = join([went_on, verdict.summary])
    verdict.missing = failure.gaps + verdict.missing

    finding = _finding(failure, root, verdict, finding_id)
    noticed = failure.stamp.local if failure.stamp else None
    if moment := (account.moment if account else None) or noticed:
        finding.time = timestamp(round(moment * 1000) * (SECOND // 1000))
    if oom_kill:
        finding.signal, finding.exit = "SIGKILL", finding.exit or Exit(None, "SIGKILL", None)
        finding.memory.limit_cgroup = oom_kill.facts.get("cgroup")
        finding.memory.cgroup.path = oom_kill.facts.get("home")
        for name in ("anon", "file", "shmem"):
            if name in oom_kill.facts:
                setattr(finding.memory, name, int(oom_kill.facts[name]) << 10)
    if verdict.cause == "gpu_fault":
        finding.gpus = gpus_to_recover(failure, traces)
    if not root.traceback:
        finding.stack = _crash_stack(failure)
        is_told = failure.hang or finding.stack
        finding.output = _last_output(failure) if not is_told or root.words else None
    return finding


def _on_a_quiet_file(failure: Failure) -> list[str]:
    """Point to the one file with no error, which may be that of the rank that was waited for."""
    quiet = failure.episode.quiet_files
    if len(quiet) != 1 or len(failure.episode.files) < 2:
        return []
    path, line = quiet[0]
    return [
        msg(
            'Start with {path}, the only file with no error. Its last line is "{line}".',
            path=quotation(path[-200:]),
            line=line,
        )
    ]


def _may_be_a_victim(failure: Failure) -> bool:
    """Whether only a status is known that a lost peer gives too, in a log cut off at its start."""
    root, episode = failure.root, failure.episode
    if root.words or failure.hang or not (root.code == 1 or root.signal == SIGABRT):
        return False
    if episode.speakers or episode.log.has_too_many:
        return False
    only_a_summary = failure.launcher == "torchrun" and not episode.of_kind("failed")
    is_cut = bool(failure.launcher) and not episode.start and not _last_output(failure)
    return only_a_summary or is_cut


def _identify(failure: Failure, account: KernelAccount) -> None:
    """Which of deepspeed's pids it was. They are listed in the order of their local ranks."""
    suspects = failure.suspects
    is_one_node = len(failure.episode.of_kind("failed")) == 1
    if is_one_node and account.pid and lists_every_member(failure.episode):
        failure.root.local_rank = suspects.index(account.pid)
    failure.root.pid = account.pid


def _finding(failure: Failure, death: Death, verdict: Verdict, finding_id: str) -> Finding:
    signal = signal_name(death.signal) if death.signal else None
    ended = death.has_status and not death.clue("signalled")
    traceback = death.traceback
    finding = Finding(
        id=finding_id,
        host=death.host or failure.host,
        pid=death.pid,
        ns_pid=None,
        name=short_name(failure, death),
        command=None,
        role=death.role,
        rank=death.rank,
        local_rank=death.local_rank,
        attempt=None,
        time=None,
        exit=Exit(death.code, None if death.code else signal, None) if ended else None,
        caused_by=None,
        signal=None if traceback and death.was_stopped else signal,
        sender=None,
        memory=Memory(CgroupMemory(), HostMemory()),
        placement=Placement(False, msg("it was not watched")),
        **vars(verdict),
    )
    if traceback:
        finding.exception, finding.stack = traceback.exception, traceback.stack
        finding.wrapped_exception = traceback.wrapped
    return finding


def _remarks(failure: Failure) -> list[str]:
    remarks: list[str] = []
    # Each node's launcher blames one of its own.
    here = [each for each in failure.deaths if same_host(each.host, failure.root.host) is not False]
    blamed = next((each for each in here if each.clue("blamed", "failed")), None)
    if failure.hang or failure.launcher == "deepspeed":  # that names no rank
        blamed = None
    if blamed and blamed is not failure.root and blamed.nature in ("lost_peer", "timeout"):
        name = short_name(failure, blamed)
        remarks.append(
            msg(
                "{launcher} blames {process}, which failed only because of another rank.",
                launcher=failure.launcher or msg("The log"),
                process=name,
            )
        )
    elif (
        blamed
        and blamed is not failure.root
        and blamed.clue("blamed")
        and not blamed.nature
        and _is_named(failure.root)
    ):
        remarks.append(
            msg(
                "torchrun blames {process}, but it often names the wrong rank.",
                process=short_name(failure, blamed),
            )
        )
    if len(alike := _ranks_that_raised_the_same(failure)) > 1:
        ranks = sentence(rank_list(alike)) if len(rank_list(alike)) < _LISTED else msg("Many ranks")
        remarks.append(msg("{ranks} raised the same exception.", ranks=ranks))
    remarks += _unexplained_error(failure)
    if len(failure.episode.files) > 1 and (failure.root.clues or failure.root.traceback):
        traceback = failure.root.traceback
        path = failure.episode.file_at(traceback.start if traceback else failure.root.position)
        remarks.append(msg("The failure is in {path}.", path=quotation((path or "")[-200:])))
    for clue in failure.episode.of_kind("remark")[-1:]:
        remarks.append(msg('The log also has "{line}".', line=clue.text[:90]))
    return remarks


def _unexplained_error(failure: Failure) -> list[str]:
    """Quote an error that no work followed, where the verdict is about something else."""
    episode, root = failure.episode, failure.root
    if root.nature == "own":
        stop = next((each for each in episode.of_kind("cancelled") if "reason" in each.facts), None)
        return (
            [msg("Slurm ended the job only later: {reason}.", reason=stop.facts["reason"].lower())]
            if stop
            else []
        )
    errors = [
        each.exception
        for each in episode.tracebacks
        if each.reach != "aside" and each is not root.traceback and nature_of(each) == "own"
        if not episode.progress_after(each.end) and each.exception.type != "KeyboardInterrupt"
    ]
    return [
        msg("The log also has {error}", error=headline(each.type, each.message))
        for each in errors[:1]
    ]


def _is_named(death: Death) -> bool:
    return (death.pid, death.rank, death.local_rank) != (None, None, None)


def _ranks_that_raised_the_same(failure: Failure) -> list[int]:
    if not (first := failure.root.traceback) or failure.root.nature != "own":
        return []
    return sorted(
        {
            each.rank
            for each in failure.episode.tracebacks
            if each.rank is not None and each.exception.type == first.exception.type
            if each.stack[:1] == first.stack[:1]
        }
    )


def _crash_stack(failure: Failure) -> list[Frame]:
    said = [each for each in failure.root.clues if each.source == "Python"]
    later = (each for each in failure.log.crash_stacks if said and each.start > said[0].start)
    return next((each.stack for each in later), [])


def _last_output(failure: Failure) -> list[str] | None:
    """Ranks share a log, so these lines may be any rank's."""
    root, episode = failure.root, failure.episode
    if words := root.words:
        return [words]
    starts = [each.start for each in episode.clues if each.kind not in ("start", "program", "size")]
    starts += [
        each.start
        for each in episode.tracebacks
        if each.reach == "top" or nature_of(each) == "relayed"
    ]
    end = min(starts, default=0)
    begin = max(end - _OUTPUT_WITHIN, episode.start)
    # The last piece is the prefix of the launcher's line, and the first may be half a line.
    lines = failure.log.text[begin:end].split("\n")[bool(begin) : -1]
    shown = [quotation(each, 200) for each in lines if not _NO_WORDS.match(each)]
    return shown[-_OUTPUT_LINES:] or None
