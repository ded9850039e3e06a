"""The checks, and what each tier has to answer in them."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankwatch.model.bundle import Bundle
from rankwatch.model.messages import join, msg
from rankwatch.model.report import Report
from rankwatch.model.selftest import MISSED, NOT_MADE, PASSED, CheckResult
from rankwatch.model.tiers import WITH_PROBES

_REPORT_IT = msg("If that does not explain it, report a bug and attach the folder named below.")
_SEE_DOCTOR = join([msg("Run `rankwatch doctor` to see what is missing here."), _REPORT_IT])


class Seen(NamedTuple):
    """What came of a check's job."""

    report: Report | None
    bundle: Bundle | None
    victim: int | None  # the pid of the last rank
    obstacle: str | None  # why the failure did not happen


class Check(NamedTuple):
    """A job whose last rank fails. `name` is also its action in victim.py."""

    name: str
    cause: str | None  # the right answer; None for a healthy job
    lacks: Callable[[Report], str | None] = lambda _: None  # what else the answer has to have
    ranks: int = 2
    on_gpu: bool = False
    needs_probes: bool = False
    without_probes: Mapping[str, str] = {}  # causes that are right too, each with the reason
    advice: str = _SEE_DOCTOR

    @property
    def hangs(self) -> bool:
        return (self.cause or "").startswith("hang_")

    @property
    def deadline(self) -> float:
        return 90.0 if self.on_gpu else 40.0


def _sender(report: Report) -> str | None:
    sender = report.root_cause and report.root_cause.sender
    is_right = report.tier not in WITH_PROBES or (sender and sender.pid == os.getpid())
    return None if is_right else msg("the sender, pid {pid}", pid=os.getpid())


def _exception(words: str) -> Callable[[Report], str | None]:
    def lacks(report: Report) -> str | None:
        exception = report.root_cause and report.root_cause.exception
        return (
            None
            if exception and words in exception.message
            else msg("the error message {text}", text=repr(words))
        )

    return lacks


def _stack(report: Report) -> str | None:
    functions = [frame.function for finding in report.findings for frame in finding.stack]
    return None if "on_cpu" in functions else msg("the rank's Python stack")


def _gpu_state(report: Report) -> str | None:
    if any(gpu.total and gpu.own for finding in report.findings for gpu in finding.gpus):
        return None
    reason = report.job.gpu_note or msg("NVML did not list it")
    return msg("the rank's GPU and its memory there ({reason})", reason=reason)


BASIC = [
    Check(
        "healthy",
        None,
        ranks=1,
        advice=join([msg("On a very busy machine the job can really stall."), _REPORT_IT]),
    ),
    Check(
        "kill",
        "killed_by_process",
        _sender,
        without_probes={
            "unknown": msg(
                "The answer names the right rank. Only eBPF sees who sent a signal; `rankwatch "
                "doctor` says how to get eBPF."
            )
        },
    ),
    Check(
        "crash",
        "segfault",
        without_probes={
            "unknown": msg(
                "The answer names the right rank. Without eBPF its signal can be missed."
            )
        },
    ),
    Check("exception", "python_exception", _exception("raised on purpose")),
    Check("stall", "hang_blocked", _stack, ranks=1),
]
ON_GPU = [
    Check(
        "gpu-state",
        None,
        _gpu_state,
        ranks=1,
        on_gpu=True,
        advice=join(
            [
                msg(
                    "In a container NVML may list the host's pids, which match no rank. Share the "
                    "host's pids, as with `docker run --pid=host`."
                ),
                _REPORT_IT,
            ]
        ),
    ),
    Check("cuda-oom", "cuda_oom", ranks=1, on_gpu=True),
    Check(
        "cuda-address",
        "gpu_fault",
        _exception("illegal memory access"),
        ranks=1,
        on_gpu=True,
        without_probes={
            "python_exception": msg(
                "The error is right, but the driver's Xid was not seen. It is in the kernel log, "
                "which only root on the host can read."
            )
        },
        advice=join(
            [
                msg(
                    "`gpu_fault` needs the driver's Xid. If `dmesg` cannot be read here, run the "
                    "selftest on the host."
                ),
                _REPORT_IT,
            ]
        ),
    ),
    Check("nccl-hang", "hang_blocked", on_gpu=True),
    Check("nccl-mismatch", "hang_mismatch", on_gpu=True, needs_probes=True),
]


def judge(check: Check, seen: Seen) -> CheckResult:
    """Compares the answer with what was made to happen."""
    report = seen.report
    read_log = msg("See {name}.log in the folder named below.", name=check.name)
    if seen.obstacle:
        note = msg("The job did not go as planned: {reason}", reason=seen.obstacle)
        return CheckResult(check.name, NOT_MADE, note=note, advice=read_log)
    if not report or not report.tier:
        return CheckResult(
            check.name, MISSED, note=msg("The job was not watched."), advice=read_log
        )

    result = CheckResult(check.name, PASSED, answered=True)
    if told := report.root_cause or report.job.stall:
        result.cause, result.summary = told.cause, told.summary
        if report.root_cause and seen.bundle and seen.bundle.verdict:
            result.summary = seen.bundle.verdict  # which can be translated, unlike a JSON report
    if result.cause and report.tier not in WITH_PROBES:
        result.note = check.without_probes.get(result.cause)
    if result.cause != check.cause and not result.note:
        problem = (
            msg("The answer should be {cause}.", cause=check.cause)
            if check.cause
            else msg("The answer should be that nothing failed.")
        )
    elif not _blames_victim(check, report, seen.victim):
        problem = msg(
            "The answer should name rank {rank} (pid {pid}).", rank=check.ranks - 1, pid=seen.victim
        )
    elif lacking := check.lacks(report):
        problem = msg("The answer lacks {detail}.", detail=lacking)
    elif not seen.bundle:
        problem = msg("The job's evidence was not saved.")
    else:
        return result
    return result.replace(outcome=MISSED, note=problem, advice=check.advice)


def _blames_victim(check: Check, report: Report, victim: int | None) -> bool:
    if report.root_cause:
        return report.root_cause.pid == victim
    stall = report.job.stall
    # Of two ranks that disagree, neither is the odd one.
    return not stall or stall.cause == "hang_mismatch" or stall.ranks == [check.ranks - 1]
