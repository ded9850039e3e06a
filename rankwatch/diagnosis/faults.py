"""Deaths by a hardware trap."""

from signal import SIGBUS, SIGFPE, SIGILL, SIGSEGV

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.model.process import Signal
from rankwatch.model.report import Fault
from rankwatch.model.text import signal_name

_CODES: dict[int, list[str]] = {
    SIGSEGV: ["SEGV_MAPERR", "SEGV_ACCERR", "SEGV_BNDERR", "SEGV_PKUERR"],
    SIGILL: ["ILL_ILLOPC", "ILL_ILLOPN", "ILL_ILLADR", "ILL_ILLTRP", "ILL_PRVOPC"],
    SIGFPE: ["FPE_INTDIV", "FPE_INTOVF", "FPE_FLTDIV", "FPE_FLTOVF", "FPE_FLTUND"],
    SIGBUS: ["BUS_ADRALN", "BUS_ADRERR", "BUS_OBJERR", "BUS_MCEERR_AR", "BUS_MCEERR_AO"],
}
# A general protection fault, for which the processor gives no address.
_SI_KERNEL = 0x80
_NULL_PAGE = 4096
_FIND_THE_LINE = (
    "Run with PYTHONFAULTHANDLER=1 to get the Python line, then check that the native library "
    "it calls was built for your versions of torch, CUDA and Python."
)


def explain_fault(case: Case) -> Verdict | None:
    trap = case.trigger
    if not trap or trap.origin != "fault":
        return None
    fault, signal = _describe(trap), signal_name(trap.number)
    at = "" if fault.address is None else f" at address {fault.address:#x}"
    verdict = Verdict(
        "unknown",
        "unknown",
        f"{case.title} crashed with {signal}{at}.",
        basis=[f"The kernel raised {signal} ({fault.code}) for a fault in the process."],
        ruled_out=["A signal from another process."],
        fault=fault,
    )
    if trap.number == SIGSEGV:
        null = (
            " (a null pointer)" if fault.address is not None and fault.address < _NULL_PAGE else ""
        )
        return verdict.replace(
            cause="segfault",
            confidence="observed",
            summary=f"{case.title} crashed in native code: a segmentation fault{at}{null}.",
            advice=[_FIND_THE_LINE],
        )
    if trap.number == SIGILL:
        return verdict.replace(
            cause="illegal_instruction",
            confidence="observed",
            summary=f"{case.title} crashed in native code: an illegal instruction{at}.",
            advice=["A library may be built for a newer CPU than this node's. " + _FIND_THE_LINE],
        )
    if trap.number == SIGFPE:
        what = "an integer division by zero" if fault.code == "FPE_INTDIV" else "an arithmetic trap"
        return verdict.replace(
            cause="arithmetic_fault",
            confidence="observed",
            summary=f"{case.title} crashed in native code: {what}{at}.",
            advice=["Run with PYTHONFAULTHANDLER=1 to get the Python line; look for a zero size."],
        )
    if trap.number == SIGBUS:
        verdict.missing = ["Which file was mapped at that address."]
        verdict.advice = ["Check whether /dev/shm or a disk is full, or a mapped file was cut."]
    else:
        verdict.missing = ["Which native code raised it."]
        verdict.advice = [_FIND_THE_LINE]
    return verdict


def _describe(trap: Signal) -> Fault:
    if trap.code == _SI_KERNEL:
        return Fault(address=None, code="SI_KERNEL")
    names = _CODES.get(trap.number, [])
    known = trap.code is not None and 0 < trap.code <= len(names)
    return Fault(trap.address, names[trap.code - 1] if trap.code and known else str(trap.code))
